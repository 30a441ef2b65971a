//! POSIX AIO and Linux AIO. A request's buffers are held until it completes: DMA that wrote to a
//! page after a launch had uploaded it would be lost.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::{ManuallyDrop, offset_of};
use std::sync::{Mutex, MutexGuard};

use nix::errno::Errno;

use super::buffers::{Buffer, hold_all, holding, with_holds};
use super::entry::Call;
use super::memory;
use crate::interpose::cleanup::finally;
use crate::pages::io_queues;
use crate::runtime::access::{self, Access, Hold, Reason};
use crate::{boundary, sys};

/// The offset in glibc's `struct aiocb` of the value that `aio_error` returns.
const ERROR_CODE: u64 = 112;

/// `struct iocb` in words: one whose lowest 16 bits are the command, then the buffer and its size.
const IOCB_COMMAND: usize = 2;
const IOCB_LEN: u64 = 64;
const COMMAND_READ: u16 = 0;
const COMMAND_WRITE: u16 = 1;
const COMMAND_READV: u16 = 7;
const COMMAND_WRITEV: u16 = 8;
/// `struct io_event`, whose second word is its `iocb`.
const EVENT_LEN: u64 = 32;

/// By context and `iocb`. One `iocb` can be submitted again before it completes, and its events do
/// not say which request has ended, so it keeps all their holds until the last.
static REQUESTS: Mutex<BTreeMap<(u64, u64), Requests>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Requests {
    count: usize,
    holds: Vec<Hold>,
}

fn requests() -> MutexGuard<'static, BTreeMap<(u64, u64), Requests>> {
    REQUESTS.lock().expect("a panic ends the process")
}

fn is_watching() -> bool {
    access::has_mirrors() && boundary::is_program()
}

/// `aio_read` and `aio_write`.
pub fn queue(call: &Call) -> Option<u64> {
    is_watching().then(|| queue_all(call, std::iter::once(call.args()[0])))
}

/// `lio_listio`.
pub fn queue_list(call: &Call) -> Option<u64> {
    let count = call.int(2).try_into().ok()?;
    is_watching().then(|| queue_all(call, memory::pointers(call.args()[1], count)))
}

/// Completion is polled in the control block when GPU work needs the buffer, since the program may
/// check for it in a signal handler, or never.
fn queue_all(call: &Call, blocks: impl Iterator<Item = u64>) -> u64 {
    let hold = |block: u64| {
        let buffer = block.wrapping_add(offset_of!(libc::aiocb, aio_buf) as u64);
        let [start, len] = memory::read::<[u64; 2]>(buffer)?;
        // glibc's worker thread writes to the control block with every signal blocked, and the
        // mirror must not poll a control block whose page it may close later.
        if access::is_mirrored(block) {
            access::demote(block, 1, Reason::Io).ok()?;
            access::demote(start, len, Reason::Io).ok()?;
        }
        Some((access::hold(start, Some(len), Access::Write).ok()?, block))
    };
    let holds = ManuallyDrop::new(Cell::new(boundary::enter(|| blocks.filter_map(hold).collect())));
    let hand_over = || {
        let holds: Vec<(Hold, u64)> = holds.take();
        for (hold, block) in holds {
            hold.release_when(Box::new(move || is_finished(block)));
        }
    };
    finally(|| boundary::enter(hand_over), || call.forward())
}

/// A control block must not change while in use, so one that was freed or reused is finished.
fn is_finished(block: u64) -> bool {
    let mut code = [0; 4];
    match sys::read_own(block + ERROR_CODE, &mut code) {
        Ok(()) => i32::from_ne_bytes(code) != libc::EINPROGRESS,
        Err(errno) => errno == Errno::EFAULT,
    }
}

/// `io_setup`.
pub fn set_up(call: &Call) -> Option<u64> {
    let result = with_holds(call, &[Buffer::Value(1)]).unwrap_or_else(|| call.forward());
    if let Some(context) =
        memory::read(call.args()[1]).filter(|_| result == 0 && boundary::is_program())
    {
        boundary::enter(|| io_queues::note_context(context));
    }
    Some(result)
}

/// `io_submit`.
pub fn submit(call: &Call) -> Option<u64> {
    let [context, count, list, ..] = call.args();
    if !is_watching() {
        return None;
    }
    let blocks: Vec<u64> = boundary::enter(|| {
        let blocks: Vec<_> = memory::pointers(list, count).collect();
        // Before the call, since another thread may take the event before it returns.
        for &block in &blocks {
            let mut holds = hold_buffers(block).unwrap_or_default();
            holds.retain(Hold::is_needed);
            let mut all = requests();
            if !holds.is_empty() || all.contains_key(&(context, block)) {
                let requests = all.entry((context, block)).or_default();
                requests.count += 1;
                requests.holds.append(&mut holds);
            }
        }
        blocks
    });
    let described = || {
        let blocks = blocks.iter().map(|block| (*block, IOCB_LEN));
        blocks.chain([(list, count.saturating_mul(8))])
    };
    let result = holding(described, || call.forward());
    let accepted = usize::try_from(result.cast_signed()).unwrap_or(0);
    boundary::enter(|| blocks.into_iter().skip(accepted).for_each(|block| finish(context, block)));
    Some(result)
}

fn hold_buffers(block: u64) -> Option<Vec<Hold>> {
    let words = memory::read::<[u64; 5]>(block)?;
    let (command, start, len) = (words[IOCB_COMMAND] as u16, words[3], words[4]);
    let access = match command {
        COMMAND_READ | COMMAND_READV => Access::Write,
        COMMAND_WRITE | COMMAND_WRITEV => Access::Read,
        _ => return None,
    };
    Some(if command < COMMAND_READV {
        hold_all([(start, len)].into_iter(), access)
    } else {
        hold_all(memory::vector(start, len).chain([(start, len.saturating_mul(16))]), access)
    })
}

fn finish(context: u64, block: u64) {
    let mut all = requests();
    let Some(requests) = all.get_mut(&(context, block)) else { return };
    requests.count -= 1;
    let finished = (requests.count == 0).then(|| all.remove(&(context, block)));
    drop(all);
    drop(finished);
}

/// `io_getevents` and `io_pgetevents`.
pub fn get_events(call: &Call) -> Option<u64> {
    let [context, _, _, events, ..] = call.args();
    if !is_watching() {
        return None;
    }
    let result =
        with_holds(call, &[Buffer::Items(3, 2, EVENT_LEN)]).unwrap_or_else(|| call.forward());
    boundary::enter(|| {
        let indices = 0..u64::try_from(result.cast_signed()).unwrap_or(0);
        let blocks = indices.filter_map(|index| memory::read(events + index * EVENT_LEN + 8));
        blocks.for_each(|block| finish(context, block));
    });
    Some(result)
}

/// `io_destroy`, which waits for the context's requests.
pub fn destroy(call: &Call) -> Option<u64> {
    let context = call.args()[0];
    let result = is_watching().then(|| call.forward())?;
    if result == 0 {
        boundary::enter(|| {
            let own = (context, 0)..=(context, u64::MAX);
            let finished: Vec<_> = requests().extract_if(own, |_, _| true).collect();
            drop(finished);
        });
    }
    Some(result)
}
