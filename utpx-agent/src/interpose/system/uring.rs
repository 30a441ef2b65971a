//! io_uring, through `syscall` or liburing.
//!
//! A request completes with no call that the agent could see, and a registered buffer stays pinned.
//! So the allocations that a request names are demoted when it is submitted. A ring that takes
//! requests or buffers in any other way is reported to `io_queues` as untracked.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

use memmap2::MmapOptions;

use super::entry::{Call, FAILED};
use super::memory::{self, read};
use crate::boundary;
use crate::pages::io_queues;
use crate::runtime::access;

const SETUP_SQPOLL: u32 = 1 << 1;
const SETUP_SQE128: u32 = 1 << 10;
const SETUP_NO_MMAP: u32 = 1 << 14;
const SETUP_REGISTERED_FD_ONLY: u32 = 1 << 15;
const SETUP_NO_SQARRAY: u32 = 1 << 16;

const ENTER_REGISTERED_RING: u64 = 1 << 4;

const REGISTER_BUFFERS: u8 = 0;
const REGISTER_BUFFERS2: u8 = 15;
const REGISTER_BUFFERS_UPDATE: u8 = 16;
const REGISTER_RING_FDS: u8 = 20;
const REGISTER_PBUF_RING: u8 = 22;
const REGISTER_ZCRX_IFQ: u8 = 32;
const REGISTER_RESIZE_RINGS: u8 = 33;

/// `READV`, `WRITEV` and their fixed forms; `SENDMSG`, `RECVMSG` and `SENDMSG_ZC`.
const VECTORED: [u8; 4] = [1, 2, 60, 61];
const MESSAGES: [u8; 3] = [9, 10, 48];

const OFFSET_OF_ENTRIES: u64 = 0x1000_0000;

/// The offset of the ring's flags in liburing's `struct io_uring`. Its descriptor follows them.
const LIBURING_FLAGS: u64 = 192;

/// A submission queue's layout, as `io_uring_setup` returned it.
#[derive(Clone, Copy)]
struct Layout {
    entries: u32,
    flags: u32,
    /// Offsets in the ring's mapping.
    head: u32,
    tail: u32,
    array: u32,
}

/// By descriptor.
static LAYOUTS: Mutex<BTreeMap<c_int, Layout>> = Mutex::new(BTreeMap::new());

fn layouts() -> MutexGuard<'static, BTreeMap<c_int, Layout>> {
    LAYOUTS.lock().expect("a panic ends the process")
}

fn entry_len(flags: u32) -> u64 {
    if flags & SETUP_SQE128 == 0 { 64 } else { 128 }
}

/// Runs `body` if the call may concern a mirror, and then passes the call on.
fn before(body: impl FnOnce() -> Option<()>) -> Option<u64> {
    if access::has_mirrors() && boundary::is_program() {
        boundary::enter(body);
    }
    None
}

fn mark_untracked(fd: c_int) {
    if boundary::is_program() {
        boundary::enter(|| {
            io_queues::note_ring(fd, false);
            access::demote_for_hidden_queue();
        });
    }
}

/// Demotes what a submission queue entry names.
fn demote_for_entry(entry: u64) -> Option<()> {
    let [first, second_address, address, len, _, _, third_address] = read::<[u64; 7]>(entry)?;
    [address, second_address, third_address].into_iter().for_each(access::demote_for_io);
    let (array, count) = if VECTORED.contains(&(first as u8)) {
        (address, u64::from(len as u32))
    } else if MESSAGES.contains(&(first as u8)) {
        let [name, _, array, count, control] = read::<[u64; 5]>(address)?;
        [name, array, control].into_iter().for_each(access::demote_for_io);
        (array, count)
    } else {
        return None;
    };
    memory::vector(array, count).for_each(|(start, _)| access::demote_for_io(start));
    Some(())
}

/// `io_uring_setup`.
pub fn set_up(call: &Call) -> Option<u64> {
    let result = boundary::is_program().then(|| call.forward())?;
    // `struct io_uring_params`, up to the end of the submission queue's offsets.
    if let Some(params) = read::<[u32; 17]>(call.args()[1]).filter(|_| result != FAILED) {
        let [entries, _, flags, .., head, tail, _, _, _, _, array] = params;
        let fd = result as c_int;
        if flags & (SETUP_SQPOLL | SETUP_NO_MMAP | SETUP_REGISTERED_FD_ONLY) != 0 {
            mark_untracked(fd);
        } else {
            boundary::enter(|| {
                layouts().insert(fd, Layout { entries, flags, head, tail, array });
                io_queues::note_ring(fd, true);
            });
        }
    }
    Some(result)
}

/// `io_uring_enter`.
pub fn enter(call: &Call) -> Option<u64> {
    if call.int(1) == 0 || call.args()[3] & ENTER_REGISTERED_RING != 0 {
        return None;
    }
    before(|| {
        let fd = call.int(0);
        let layout = layouts().get(&fd).copied();
        // The descriptor may be a duplicate, or may predate the agent.
        if layout.and_then(|layout| demote_for_queue(fd, layout)).is_none() {
            io_queues::note_ring(fd, false);
            access::demote_for_hidden_queue();
        }
        None
    })
}

/// The agent maps the queue only for this call, since a mapping keeps a ring alive.
fn demote_for_queue(fd: c_int, layout: Layout) -> Option<()> {
    let Layout { entries, flags, head, tail, array } = layout;
    let map = |offset, len: u64| {
        MmapOptions::new().offset(offset).len(len as usize).map_raw_read_only(fd).ok()
    };
    let ring = map(0, u64::from(array.max(tail)) + 4 * u64::from(entries))?;
    let all = map(OFFSET_OF_ENTRIES, u64::from(entries) * entry_len(flags))?;
    let word = |offset: u32| read::<u32>(ring.as_ptr() as u64 + u64::from(offset));
    let (head, tail) = (word(head)?, word(tail)?);
    for position in
        (0..tail.wrapping_sub(head).min(entries)).map(|n| head.wrapping_add(n) % entries)
    {
        let index =
            if flags & SETUP_NO_SQARRAY == 0 { word(array + 4 * position)? } else { position };
        demote_for_entry(all.as_ptr() as u64 + u64::from(index % entries) * entry_len(flags));
    }
    Some(())
}

/// `io_uring_register`.
pub fn register(call: &Call) -> Option<u64> {
    let argument = call.args()[2];
    match call.args()[1] as u8 {
        REGISTER_BUFFERS => register_buffers(argument, call.int(3)),
        REGISTER_BUFFERS2 => read(argument)
            .and_then(|[count, _, array]: [u64; 3]| register_buffers(array, count as c_int)),
        REGISTER_BUFFERS_UPDATE => read(argument)
            .and_then(|[_, array, _, count]: [u64; 4]| register_buffers(array, count as c_int)),
        REGISTER_RING_FDS | REGISTER_PBUF_RING | REGISTER_ZCRX_IFQ | REGISTER_RESIZE_RINGS => {
            mark_untracked(call.int(0));
            None
        }
        _ => None,
    }
}

/// `array` holds `count` of `iovec`.
pub fn register_buffers(array: u64, count: c_int) -> Option<u64> {
    before(|| {
        access::demote_for_io(array);
        let buffers = memory::elements(array, count.try_into().ok()?);
        buffers.for_each(|(start, _)| access::demote_for_io(start));
        None
    })
}

/// The flags and the descriptor of a `struct io_uring`.
fn describe(ring: u64) -> Option<(u32, c_int)> {
    read(ring.wrapping_add(LIBURING_FLAGS)).map(|[flags, fd]: [u32; 2]| (flags, fd.cast_signed()))
}

/// liburing's functions that create a ring, which is their second argument.
pub fn init(call: &Call) -> Option<u64> {
    let result = boundary::is_program().then(|| call.forward())?;
    if let Some((_, fd)) = describe(call.args()[1]).filter(|_| result as i32 >= 0) {
        boundary::enter(|| io_queues::note_ring(fd, true));
    }
    Some(result)
}

/// liburing's functions that may submit. It publishes its entries only then, even with `SQPOLL`.
pub fn submit(call: &Call) -> Option<u64> {
    before(|| {
        let [_, _, mask, _, _, _, _, all, positions] = read::<[u64; 9]>(call.args()[0])?;
        let (head, tail, mask) = (positions as u32, (positions >> 32) as u32, read::<u32>(mask)?);
        let len = entry_len(describe(call.args()[0])?.0);
        for index in (0..tail.wrapping_sub(head).min(mask + 1)).map(|n| head.wrapping_add(n) & mask)
        {
            demote_for_entry(all + u64::from(index) * len);
        }
        None
    })
}

/// The program adds buffers to such a ring with no call that the agent could see.
pub fn add_buffer_ring(call: &Call) -> Option<u64> {
    mark_untracked(describe(call.args()[0])?.1);
    None
}
