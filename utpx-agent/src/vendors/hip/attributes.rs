//! What the runtime says of a pointer to managed memory.

#![forbid(unsafe_code)]

use crate::hook::Pointer;
use crate::runtime::ffi::Code;
use crate::runtime::unmirrored::Managed;

/// `hipMemoryTypeHost` in ROCm 5, which is what it calls managed memory, and
/// `hipMemoryTypeManaged` since.
const ROCM_5_HOST: u32 = 0;
const ROCM_6_MANAGED: u32 = 3;

/// Fills a `hipPointerAttribute_t`.
pub fn store_summary(managed: &Managed, pointer: u64, is_rocm_6: bool, out: Pointer) {
    out.write(if is_rocm_6 { ROCM_6_MANAGED } else { ROCM_5_HOST });
    out.offset(4).write(managed.device.cast_unsigned());
    // The device's and the host's pointer; is managed; the allocation's flags.
    out.offset(8).write(pointer);
    out.offset(16).write(pointer);
    out.offset(24).write(1u32);
    out.offset(28).write(0u32);
}

/// Stores one `hipPointer_attribute`.
///
/// Versions differ in which they support, and in how many bytes they store. To the runtime, managed
/// memory is pinned memory with a flag, so it is asked about a pinned page, over two different
/// fillers: the bytes on which the answers agree are the ones that it stores.
pub fn store(
    managed: &Managed,
    pointer: u64,
    attribute: u32,
    ask: impl Fn(u64) -> Result<u64, Code>,
    out: Pointer,
) -> Result<(), Code> {
    let answer = ask(0)?;
    let width = (answer ^ ask(u64::MAX)?).trailing_zeros() as usize / 8;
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
        out.offset(offset).write(byte);
    }
    Ok(())
}
