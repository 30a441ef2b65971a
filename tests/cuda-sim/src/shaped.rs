//! 2D and 3D copies: their parameter structures, turned into the two ends of a copy.

use gpu_sim::Extent;

use crate::abi::{In, Pointer};
use crate::copy::{End, copy};
use crate::error::{Error, Result, Status};
use crate::handles::Handle;

const HOST: u32 = 1;
const DEVICE: u32 = 2;
const ARRAY: u32 = 3;
const UNIFIED: u32 = 4;

/// The fields that say where an end's memory is.
#[derive(Clone, Copy)]
#[repr(C)]
struct Memory {
    kind: u32,
    host: Pointer,
    device: Pointer,
    array: Handle,
}

impl Memory {
    fn end(self, [x, y, z]: [u64; 3], pitch: u64, rows: u64) -> Result<End> {
        let base = match self.kind {
            HOST => self.host,
            DEVICE | UNIFIED => self.device,
            ARRAY => return Err(Error::NOT_SUPPORTED),
            _ => return Err(Error::INVALID_VALUE),
        };
        let slice_pitch = pitch.saturating_mul(rows);
        let start =
            base.offset(x).offset(y.wrapping_mul(pitch)).offset(z.wrapping_mul(slice_pitch));
        Ok(End { start, pitch, slice_pitch, on_gpu: self.kind == DEVICE })
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PlaneEnd {
    x: u64,
    y: u64,
    memory: Memory,
    pitch: u64,
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Plane {
    src: PlaneEnd,
    dst: PlaneEnd,
    width: u64,
    height: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct VolumeEnd {
    origin: [u64; 3],
    level: u64,
    memory: Memory,
    reserved: u64,
    pitch: u64,
    rows: u64,
}

/// `CUDA_MEMCPY3D`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Volume {
    src: VolumeEnd,
    dst: VolumeEnd,
    width: u64,
    height: u64,
    depth: u64,
}

fn copy_plane<const PT: bool>(plane: In<Plane>, stream: Option<Handle>) -> Status {
    let Plane { src, dst, width, height } = plane.get()?;
    let end = |end: PlaneEnd| end.memory.end([end.x, end.y, 0], end.pitch, 0);
    copy::<PT>(end(dst)?, end(src)?, Extent { width, height, depth: 1 }, stream)
}

fn copy_volume<const PT: bool>(volume: In<Volume>, stream: Option<Handle>) -> Status {
    let Volume { src, dst, width, height, depth } = volume.get()?;
    let end = |end: VolumeEnd| end.memory.end(end.origin, end.pitch, end.rows);
    copy::<PT>(end(dst)?, end(src)?, Extent { width, height, depth }, stream)
}

pub extern "C" fn plane<const PT: bool>(plane: In<Plane>) -> Status {
    copy_plane::<PT>(plane, None)
}

pub extern "C" fn plane_async<const PT: bool>(plane: In<Plane>, stream: Handle) -> Status {
    copy_plane::<PT>(plane, Some(stream))
}

pub extern "C" fn volume<const PT: bool>(volume: In<Volume>) -> Status {
    copy_volume::<PT>(volume, None)
}

pub extern "C" fn volume_async<const PT: bool>(volume: In<Volume>, stream: Handle) -> Status {
    copy_volume::<PT>(volume, Some(stream))
}
