//! What the driver reports for a pointer to managed memory, by `CUpointer_attribute`.

#![forbid(unsafe_code)]

use crate::hook::Output;
use crate::runtime::allocations::ManagedAllocation;
use crate::runtime::ffi::{Code, INVALID_VALUE, SUCCESS};

const MEMORY_TYPE_DEVICE: u32 = 2;
const READ_WRITE: u32 = 3;

pub fn store(managed: &ManagedAllocation, pointer: u64, attribute: u32, out: Output) -> Code {
    match attribute {
        1 => out.write(managed.context.0),
        // Managed memory has this type too, and is told apart by attribute 8.
        2 => out.write(MEMORY_TYPE_DEVICE),
        // The device's and the host's pointer.
        3 | 4 => out.write(pointer),
        // Has synchronous copies, is managed, is mapped.
        6 | 8 | 13 => out.write(1u32),
        // The buffer's and the block's id, clear of the driver's own.
        7 | 20 => out.write(1 << 62 | managed.id),
        9 => out.write(managed.device.cast_unsigned()),
        // Can be used for IPC, for RDMA, for hardware decompression.
        10 | 15 | 21 => out.write(0u32),
        // The start and size of the range, and of the mapping.
        11 | 19 => out.write(managed.span.start.0),
        12 | 18 => out.write(managed.span.len()),
        // Shareable handle types; the pool.
        14 | 17 => out.write(0u64),
        16 => out.write(READ_WRITE),
        _ => return INVALID_VALUE,
    }
    SUCCESS
}
