//! Recordings that are whole, truncated, corrupt, or from a later release.

use super::*;
use crate::aggregate::tests::free;
use crate::recorded::{Event, Kinds, Scope, TraceHeader};
use crate::report::{ReplayStatus, Report};

/// One process that makes one call. Its kernel counters are not recorded.
fn unfinished() -> Vec<u8> {
    let header = TraceHeader {
        unix_nanoseconds: 0,
        scope: Scope::Machine,
        topology: Err(String::new()),
        has_returns: true,
        stacks: Kinds::NONE,
    };
    let (mut file, call) = (file_header(), Event::Call(free(8, 0)));
    for entry in
        [Entry::Header(header), Entry::ProcessInfo(1, Box::default()), Entry::Event(1, call)]
    {
        append_record(&mut file, &entry);
    }
    file
}

fn replay(file: &[u8]) -> (Report, ReplayStatus) {
    let (journal, status) = Recording::open(file).unwrap().replay(()).unwrap();
    (journal.aggregator().report(), status)
}

#[test]
fn a_truncated_or_corrupt_file_is_read_up_to_its_last_good_record() {
    let mut whole = unfinished();
    let good = whole.len();
    append_record(&mut whole, &Entry::End);
    assert_eq!(replay(&whole).1, ReplayStatus::default());

    let mut corrupt = whole.clone();
    *corrupt.last_mut().unwrap() ^= 1;
    for file in (good..whole.len()).map(|len| &whole[..len]).chain([&corrupt[..]]) {
        let (report, status) = replay(file);
        let unread_bytes = (file.len() - good) as u64;
        assert_eq!(status, ReplayStatus { cut_short: true, unread_bytes, skipped_records: 0 });
        assert_eq!(report.processes[0].totals.calls["cuMemFree_v2"].count, 1);
    }
}

#[test]
fn a_record_from_a_later_release_is_skipped_and_counted() {
    let (mut file, payload) = (unfinished(), rmp_serde::to_vec("NewVariant").unwrap());
    file.extend([payload.len() as u32, crc32fast::hash(&payload)].map(u32::to_le_bytes).concat());
    file.extend(payload);
    append_record(&mut file, &Entry::End);
    assert_eq!(replay(&file).1, ReplayStatus { skipped_records: 1, ..ReplayStatus::default() });
}

#[test]
fn another_file_another_version_or_no_record_is_refused() {
    let error = |file: &[u8]| Recording::open(file).err().unwrap();
    assert!(matches!(error(b"\x7fELF"), OpenError::NotARecording));
    assert!(matches!(error(b"UTPXREC\0\x02\0\0\0"), OpenError::UnknownVersion(2)));
    assert!(matches!(error(b"UTPXREC\0\x01\0\0\0"), OpenError::Empty));
}
