//! The kernels with which HIP and the HSA runtime copy and fill memory, as work for a copy engine.
//!
//! Their bytes count as a copy's do, and they are not counted as kernels. ROCm 6 and 7 changed two of
//! them, and the number of parameters tells the versions apart.

use gpu_sim::{Base, Extent, Fill, Param, Side, Transfer, Work};

use crate::code_object;
use crate::memory::{self, bytes as read};
use crate::process::{machine, not_simulated};

pub const PREFIX: &str = "__amd_rocclr_";

/// The work of one of the HSA runtime's three kernels, which have no names.
pub fn of_hsa(arguments: u64, work_items: u32) -> Option<Work> {
    let [first, second, fill_end, last] = memory::read::<[u64; 4]>(arguments);
    // A fill ends with its pattern and its number of work-items, where a copy has an address.
    if last >> 32 == work_items.into() {
        return Some(fill(first, fill_end - first, (last as u32).to_le_bytes().into()));
    }
    // A copy has a source and a destination for the start of each phase, and then for the end.
    let phases = if first % 4 == second % 4 { 4 } else { 2 };
    copy(second, first, memory::read::<u64>(arguments + 16 * phases) - first)
}

/// The work of HIP's kernel of this name, if it changes memory that twins can see.
pub fn of_hip(name: &str, params: &[Param], args: &[u8]) -> Option<Work> {
    let words: Vec<u64> = params.iter().flat_map(|param| words(param, args)).collect();
    Some(match (name, words.as_slice()) {
        // ROCm 5 counts bytes, or else whole words and then one item for the bytes that remain.
        ("copyBuffer", &[src, dst, src_offset, dst_offset, items, remainder]) => {
            let len = if remainder == 8 { items } else { (items - 1) * 4 + remainder };
            copy(dst + dst_offset, src + src_offset, len)?
        }
        ("copyBuffer", &[src, dst, len, _, _, _, _] | &[src, dst, len, _, _, _, _, _]) => {
            copy(dst, src, len)?
        }
        ("copyBufferAligned", &[src, dst, src_offset, dst_offset, items, unit]) => {
            copy(dst + dst_offset * unit, src + src_offset * unit, items * unit)?
        }
        ("copyBufferRect", &[src, dst, ref shape @ ..]) => copy_box(dst, src, shape, 1),
        ("copyBufferRectAligned", &[src, dst, ref shape @ .., unit]) => {
            copy_box(dst, src, shape, unit)
        }

        ("fillBufferAligned", &[p8, p16, p32, p64, pattern, pattern_units, offset, repeats]) => {
            let (dst, unit) = typed([p8, p16, p32, p64]);
            let pattern = read(pattern, pattern_units * unit);
            fill(dst + offset * unit, repeats * pattern_units * unit, pattern)
        }
        ("fillBufferAligned", &[dst, pattern, pattern_units, unit, end, ..]) => {
            fill(dst, end - dst, read(pattern, pattern_units * unit))
        }
        ("fillBufferAligned2D", &[p8, p16, p32, p64, pattern, 1, offset, width, height, pitch]) => {
            let (dst, unit) = typed([p8, p16, p32, p64]);
            Work::Fill(Fill {
                dst: Side {
                    base: Base::Gpu(dst + offset * unit),
                    pitch: pitch * unit,
                    slice_pitch: 0,
                },
                pattern: read(pattern, unit),
                extent: Extent { width: width * unit, height, depth: 1 },
            })
        }
        ("streamOpsWrite", &[p32, p64, value, ..]) => {
            let (dst, unit) = typed([0, 0, p32, p64]);
            fill(dst, unit, value.to_le_bytes()[..unit as usize].to_vec())
        }

        // These prepare the device's heap and its grid-wide barrier.
        ("initHeap" | "gwsInit", _) => return None,
        _ => not_simulated(format_args!("HIP's kernel {name} with the arguments {words:x?}")),
    })
}

/// A scalar argument as one word, and a vector of 64-bit values as several.
fn words(param: &Param, args: &[u8]) -> impl Iterator<Item = u64> {
    let chunks = args[param.offset..][..param.size].chunks(8);
    chunks.map(|bytes| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)))
}

/// Of pointers to units of 1, 2, 4 and 8 bytes, the one that is not null, and its unit.
fn typed(pointers: [u64; 4]) -> (u64, u64) {
    let index = pointers.iter().rposition(|pointer| *pointer != 0).unwrap_or(0);
    (pointers[index], 1 << index)
}

/// The runtime's upload of a code object is done at once, so that only the program's bytes count.
pub fn copy(dst: u64, src: u64, len: u64) -> Option<Work> {
    if code_object::starts_at(src) && machine().space.write(dst, &read(src, len)).is_ok() {
        return None;
    }
    Some(Work::Copy(Transfer::linear(Base::Gpu(dst), Base::Gpu(src), len)))
}

/// `shape` is four words for each side (pitch, slice pitch, offset, unused), then the size.
fn copy_box(dst: u64, src: u64, shape: &[u64], unit: u64) -> Work {
    let side = |start: u64, words: &[u64]| Side {
        base: Base::Gpu(start + words[2] * unit),
        pitch: words[0] * unit,
        slice_pitch: words[1] * unit,
    };
    Work::Copy(Transfer {
        src: side(src, shape),
        dst: side(dst, &shape[4..]),
        extent: Extent { width: shape[8] * unit, height: shape[9], depth: shape[10] },
    })
}

fn fill(dst: u64, len: u64, pattern: Vec<u8>) -> Work {
    Work::Fill(Fill { dst: Side::linear(Base::Gpu(dst)), pattern, extent: Extent::linear(len) })
}
