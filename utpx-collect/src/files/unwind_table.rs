//! Looks up unwind rules in a file's `.eh_frame`.
//!
//! Frame pointers are not enough: vendors' runtimes, PyTorch and Python are built without them.

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindContext, UnwindSection};
use goblin::elf::program_header::{PT_GNU_EH_FRAME, PT_LOAD};

use super::elf::segments;
use crate::arch::UnwindRule;

/// The rule for the instruction at `offset` in the file.
pub fn rule(file: &[u8], offset: u64) -> Option<UnwindRule> {
    let segments = segments(file)?;
    let loaded = || segments.iter().filter(|segment| segment.p_type == PT_LOAD);
    let address = loaded().find_map(|segment| {
        let inside = offset.checked_sub(segment.p_offset).filter(|&at| at < segment.p_filesz)?;
        segment.p_vaddr.checked_add(inside)
    })?;
    let bytes_from = |address: u64| {
        loaded().find_map(|segment| {
            let inside =
                address.checked_sub(segment.p_vaddr).filter(|&at| at < segment.p_filesz)?;
            file.get(segment.p_offset.checked_add(inside)? as usize..)
        })
    };

    let index_at = segments.iter().find(|segment| segment.p_type == PT_GNU_EH_FRAME)?.p_vaddr;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index_at);
    let index = EhFrameHdr::new(bytes_from(index_at)?, LittleEndian).parse(&bases, 8).ok()?;
    let frames_at = index.eh_frame_ptr().direct().ok()?;
    let frames = EhFrame::new(bytes_from(frames_at)?, LittleEndian);
    let (bases, mut context) = (bases.set_eh_frame(frames_at), UnwindContext::new());
    let table = index.table()?;
    let row = table.unwind_info_for_address(
        &frames,
        &bases,
        &mut context,
        address,
        EhFrame::cie_from_offset,
    );
    UnwindRule::from_row(row.ok()?)
}

#[cfg(test)]
mod tests {
    use goblin::elf::Elf;

    use super::*;

    #[test]
    fn the_entry_point_is_outermost_and_a_broken_file_has_no_rules() {
        let program = std::fs::read("/bin/sh").unwrap();
        let entry = Elf::parse_header(&program).unwrap().e_entry;
        assert_eq!(rule(&program, entry + 16), Some(UnwindRule::Outermost));
        assert_eq!(rule(&program, u64::MAX), None);
        for len in [0, 10, 64, 1000] {
            assert_eq!(rule(&program[..len], entry + 16), None, "{len}");
        }
    }
}
