//! Pointer attribute queries.

use gpu_sim::{Kind, Region};

use crate::abi::{In, Out};
use crate::context::Context;
use crate::error::{Error, Result, Status, require};
use crate::process::machine;

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;

const TYPE_HOST: u64 = 1;
const TYPE_DEVICE: u64 = 2;
const NO_DEVICE: i32 = -2;

fn is_pinned(region: &Region) -> bool {
    matches!(region.kind, Kind::Pinned | Kind::Registered)
}

/// `None` where the attribute does not apply to this memory.
fn value(attribute: u32, region: &Region, address: u64) -> Option<u64> {
    match attribute {
        CONTEXT => Some(region.owner.map_or(0, |owner| owner.context)),
        MEMORY_TYPE => Some(if is_pinned(region) { TYPE_HOST } else { TYPE_DEVICE }),
        DEVICE_POINTER => Some(address),
        HOST_POINTER => region.device().is_none().then_some(address),
        SYNC_MEMOPS | IS_MANAGED => Some((region.kind == Kind::Managed).into()),
        BUFFER_ID => Some(region.id),
        DEVICE_ORDINAL => region.device().or(region.owner.map(|o| o.device)).map(|d| d as u64),
        RANGE_START => Some(region.start),
        RANGE_SIZE => Some(region.len),
        MAPPED => Some(1),
        _ => None,
    }
}

fn store(attribute: u32, out: Out<u64>, value: u64) -> Status {
    match attribute {
        CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE => {
            out.set(value)
        }
        MEMORY_TYPE | SYNC_MEMOPS | IS_MANAGED | DEVICE_ORDINAL | MAPPED => {
            out.cast().set(value as u32)
        }
        _ => Err(Error::INVALID_VALUE),
    }
}

fn look_up(attribute: u32, address: u64) -> Result<Option<u64>> {
    Ok(machine()?.space.find(address).and_then(|region| value(attribute, &region, address)))
}

pub extern "C" fn attribute(out: Out<u64>, attribute: u32, address: u64) -> Status {
    store(attribute, out, look_up(attribute, address)?.ok_or(Error::INVALID_VALUE)?)
}

/// Unlike [`attribute`], this gives defaults for memory that the driver does not know.
pub extern "C" fn attributes(
    count: u32,
    attributes: In<u32>,
    outs: In<Out<u64>>,
    address: u64,
) -> Status {
    require(count > 0)?;
    (0..count as usize).try_for_each(|index| {
        let attribute = attributes.element(index)?;
        let default = if attribute == DEVICE_ORDINAL { NO_DEVICE as u64 } else { 0 };
        store(attribute, outs.element(index)?, look_up(attribute, address)?.unwrap_or(default))
    })
}

pub extern "C" fn address_range(start: Out<u64>, size: Out<u64>, address: u64) -> Status {
    let region = Context::current()?.machine.space.find(address).ok_or(Error::NOT_FOUND)?;
    start.set_if_wanted(region.start);
    size.set_if_wanted(region.len);
    Ok(())
}

pub extern "C" fn device_pointer(out: Out<u64>, address: u64, flags: u32) -> Status {
    let region = Context::current()?.machine.space.find(address);
    require(flags == 0 && region.is_some_and(|region| is_pinned(&region)))?;
    out.set(address)
}
