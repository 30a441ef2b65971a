//! What the runtime reports for a pointer to managed memory.

#![forbid(unsafe_code)]

use crate::hook::Output;
use crate::runtime::allocations::ManagedAllocation;
use crate::runtime::ffi::Code;

/// `hipMemoryTypeHost` in ROCm 5, which is what it calls managed memory, and
/// `hipMemoryTypeManaged` since.
const ROCM_5_HOST: u32 = 0;
const ROCM_6_MANAGED: u32 = 3;

/// Fills a `hipPointerAttribute_t`.
pub fn store_summary(managed: &ManagedAllocation, pointer: u64, is_rocm_6: bool, out: Output) {
    out.write(if is_rocm_6 { ROCM_6_MANAGED } else { ROCM_5_HOST });
    out.write_at(4, managed.device.cast_unsigned());
    // The device's and the host's pointer; is managed; the allocation's flags.
    out.write_at(8, pointer);
    out.write_at(16, pointer);
    out.write_at(24, 1u32);
    out.write_at(28, 0u32);
}

/// Stores one `hipPointer_attribute`.
///
/// Versions differ in which they support, and in how many bytes they store. To the runtime, managed
/// memory is pinned memory with a flag, so it is asked about a pinned page twice, with the output
/// prefilled differently: the bytes on which the answers agree are the ones that it stores.
pub fn store(
    managed: &ManagedAllocation,
    pointer: u64,
    attribute: u32,
    query: impl Fn(u64) -> Result<u64, Code>,
    out: Output,
) -> Result<(), Code> {
    let answer = query(0)?;
    let width = (answer ^ query(u64::MAX)?).trailing_zeros() as usize / 8;
    let value = match attribute {
        // The device's and the host's pointer.
        3 | 4 => pointer,
        // The buffer's id, clear of the runtime's own in 32 bits too.
        7 => 1 << 31 | managed.id,
        // Is managed.
        8 => 1,
        9 => managed.device.cast_unsigned().into(),
        11 => managed.span.start.0,
        12 => managed.span.len(),
        _ => answer,
    };
    for (offset, byte) in value.to_le_bytes().into_iter().take(width).enumerate() {
        out.write_at(offset, byte);
    }
    Ok(())
}
