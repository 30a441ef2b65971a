//! The requests of `linux/kfd_ioctl.h`. Each structure is read as words, by the header's offsets.

#![allow(unsafe_code)]

use std::slice;
use std::time::Duration;

use gpu_sim::amd::topology::gpu_id;
use nix::errno::Errno;

use crate::process::{machine, not_simulated, now};
use crate::queue::{self, Ring};
use crate::{buffer, event, svm};

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// That of Linux 6.12.
const VERSION: [u32; 2] = [1, 17];

const GET_VERSION: u8 = 0x01;
const CREATE_QUEUE: u8 = 0x02;
const DESTROY_QUEUE: u8 = 0x03;
const SET_MEMORY_POLICY: u8 = 0x04;
const GET_CLOCK_COUNTERS: u8 = 0x05;
const UPDATE_QUEUE: u8 = 0x07;
const CREATE_EVENT: u8 = 0x08;
const DESTROY_EVENT: u8 = 0x09;
const SET_EVENT: u8 = 0x0a;
const RESET_EVENT: u8 = 0x0b;
const WAIT_EVENTS: u8 = 0x0c;
const SET_SCRATCH_BACKING_VA: u8 = 0x11;
const GET_TILE_CONFIG: u8 = 0x12;
const SET_TRAP_HANDLER: u8 = 0x13;
const GET_PROCESS_APERTURES: u8 = 0x14;
const ACQUIRE_VM: u8 = 0x15;
const ALLOC_MEMORY: u8 = 0x16;
const FREE_MEMORY: u8 = 0x17;
const MAP_MEMORY: u8 = 0x18;
const UNMAP_MEMORY: u8 = 0x19;
const SET_CU_MASK: u8 = 0x1a;
const ALLOC_QUEUE_GWS: u8 = 0x1e;
const SVM: u8 = 0x20;
const SET_XNACK_MODE: u8 = 0x21;
const AVAILABLE_MEMORY: u8 = 0x23;
const RUNTIME_ENABLE: u8 = 0x25;
/// Only AMD's own build of the driver has these two.
const OLD_DEBUG_TRAP: u8 = 0x82;
const PC_SAMPLE: u8 = 0x85;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attribute {
    pub kind: u32,
    pub value: u32,
}

#[repr(C)]
pub struct EventData {
    /// Of a signal event; 0 if the runtime does not track it.
    pub last_age: u64,
    exception: [u64; 4],
    pub id: u32,
}

/// A request's structure.
struct Arguments(u64);

impl Arguments {
    fn at<T>(&self, offset: u64) -> *mut T {
        (self.0 + offset) as *mut T
    }

    fn word(&self, offset: u64) -> u64 {
        // SAFETY: `handle` uses only the offsets of the request's structure.
        unsafe { self.at::<u64>(offset).read() }
    }

    fn int(&self, offset: u64) -> u32 {
        // SAFETY: as in `word`.
        unsafe { self.at::<u32>(offset).read() }
    }

    fn set<T>(&self, offset: u64, value: T) {
        // SAFETY: as in `word`.
        unsafe { self.at::<T>(offset).write(value) }
    }
}

/// # Safety
///
/// The runtime must have passed `count` elements at `address` to the current request.
unsafe fn array<'a, T>(address: u64, count: u32) -> &'a mut [T] {
    if count == 0 {
        &mut []
    } else {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(address as _, count as usize) }
    }
}

pub fn device_of(id: u32) -> Result<usize> {
    (0..machine().devices.len()).find(|device| gpu_id(*device) == id).ok_or(Errno::EINVAL)
}

/// # Safety
///
/// `address` must be that of the structure which the request with this number takes.
pub unsafe fn handle(number: u8, address: u64) -> Result {
    let it = Arguments(address);
    match number {
        GET_VERSION => it.set(0, VERSION),
        GET_CLOCK_COUNTERS => it.set(0, [now(), now(), now(), 1_000_000_000]),
        GET_PROCESS_APERTURES => {
            let count = machine().devices.len() as u32;
            // SAFETY: the structure has the array and its length.
            let list = unsafe { array::<[u64; 7]>(it.word(0), it.int(8).min(count)) };
            for (device, apertures) in list.iter_mut().enumerate() {
                // Local and scratch memory have 4 GiB each, and then comes all of user space.
                let (local, scratch, last) = (1 << 48, 2 << 48, u64::from(u32::MAX));
                let id = gpu_id(device).into();
                *apertures =
                    [local, local + last, scratch, scratch + last, 1 << 16, (1 << 47) - 1, id];
            }
            it.set(8, count);
        }
        SET_XNACK_MODE => {
            let wanted = it.int(0).cast_signed();
            it.set(0, u32::from(svm::xnack_mode((wanted >= 0).then_some(wanted > 0))?));
        }
        AVAILABLE_MEMORY => it.set(0, machine().devices[device_of(it.int(8))?].free_bytes()),

        ALLOC_MEMORY => {
            let (device, flags) = (device_of(it.int(32))?, it.int(36));
            let (handle, offset) =
                buffer::allocate(device, it.word(0), it.word(8), flags, it.word(24))?;
            it.set(16, [handle, offset]);
        }
        FREE_MEMORY => buffer::free(it.word(0))?,
        MAP_MEMORY | UNMAP_MEMORY => {
            // SAFETY: the structure has the array and its length.
            let ids = unsafe { array::<u32>(it.word(8), it.int(16)) };
            let devices = ids.iter().map(|id| device_of(*id)).collect::<Result<Vec<_>>>()?;
            buffer::set_mapped(it.word(0), &devices, number == MAP_MEMORY)?;
            it.set(20, it.int(16));
        }
        SVM => {
            let range = it.word(0)..it.word(0).saturating_add(it.word(8));
            // SAFETY: the attributes follow the structure, which has their number.
            let list = unsafe { array(address + 24, it.int(20)) };
            if it.int(16) == 0 { svm::set(range, list) } else { svm::get(range, list) }?;
        }

        CREATE_EVENT => {
            let id = event::create(it.int(12), it.int(16) != 0)?;
            // The offset of the events' page, which the runtime has allocated itself. It must not be 0.
            it.set(0, 1u64 << 63);
            it.set(8, id);
            it.set(24, [id, id]);
        }
        DESTROY_EVENT => event::destroy(it.int(0))?,
        SET_EVENT => event::set(it.int(0))?,
        RESET_EVENT => event::reset(it.int(0))?,
        WAIT_EVENTS => {
            // SAFETY: the structure has the array and its length.
            let list = unsafe { array(it.word(0), it.int(8)) };
            let was_set =
                event::wait(list, it.int(12) != 0, Duration::from_millis(it.int(16).into()))?;
            it.set(20, u32::from(!was_set));
        }

        CREATE_QUEUE => {
            let (start, len) = (it.word(0), it.int(32).into());
            let ring = Ring { start, len, written: it.word(8), read: it.word(16) };
            it.set(24, buffer::doorbells()?);
            it.set(52, queue::create(device_of(it.int(36))?, it.int(40), ring));
        }
        UPDATE_QUEUE => queue::set_priority(it.int(8), it.int(20))?,
        DESTROY_QUEUE => queue::destroy(it.int(0))?,

        // For images.
        GET_TILE_CONFIG => it.set(16, [0u32; 2]),
        OLD_DEBUG_TRAP | PC_SAMPLE => return Err(Errno::ENOTTY),
        // These concern the execution of real kernels, or a debugger.
        SET_MEMORY_POLICY
        | SET_SCRATCH_BACKING_VA
        | SET_TRAP_HANDLER
        | ACQUIRE_VM
        | SET_CU_MASK
        | ALLOC_QUEUE_GWS
        | RUNTIME_ENABLE => {}
        _ => not_simulated(format_args!("the driver's request {number:#x}")),
    }
    Ok(())
}
