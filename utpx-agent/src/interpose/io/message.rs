//! Socket calls with more than data: bounce buffers for headers, addresses and control messages.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::{mem, ptr, slice};

use libc::{iovec, mmsghdr, msghdr, sockaddr, sockaddr_storage, socklen_t};

use super::buffers::Buffers;
use super::transfer::{is_done_on_return, needs_contents};
use super::{Direction, bounce, may_be_closed};

const ADDRESS_ROOM: usize = size_of::<sockaddr_storage>();

/// A bounce buffer for a socket address. The kernel accesses no more than this of a longer one.
#[repr(C, align(8))]
pub struct Address([u8; ADDRESS_ROOM]);

impl Address {
    pub const EMPTY: Address = Address([0; ADDRESS_ROOM]);

    /// What to pass in place of `own`.
    pub fn replacing<T>(&mut self, own: *const T) -> *mut sockaddr {
        if own.is_null() { ptr::null_mut() } else { self.0.as_mut_ptr().cast() }
    }

    /// # Safety
    ///
    /// `own` must be null, or readable for `len` bytes.
    pub unsafe fn load<T>(&mut self, own: *const T, len: socklen_t) {
        // SAFETY: the caller's promise.
        unsafe { copy(own.cast(), self.replacing(own).cast(), ADDRESS_ROOM.min(len as usize)) }
    }

    /// # Safety
    ///
    /// `own` must be null, or writable for `len` bytes.
    pub unsafe fn store<T>(&self, own: *mut T, len: socklen_t) {
        // SAFETY: the caller's promise.
        unsafe { copy(self.0.as_ptr().cast(), own.cast(), ADDRESS_ROOM.min(len as usize)) }
    }
}

/// The program's headers for one call: a `msghdr`, or an array of `mmsghdr`.
#[derive(Clone, Copy)]
pub struct Messages<'call> {
    first: *mut mmsghdr,
    count: usize,
    call: PhantomData<&'call ()>,
}

/// In the bounce buffer, this precedes a message's control bytes and data.
#[repr(C)]
struct Parts {
    data: iovec,
    address: Address,
}

impl<'call> Messages<'call> {
    /// `None` if the call can go ahead as it is, or the kernel refuses it.
    ///
    /// # Safety
    ///
    /// Unless `first` is null, the headers and all that they point to must be valid for their call
    /// throughout `'call`. With a `count` of 1 it may be a bare `msghdr`, if `many` is not used.
    pub unsafe fn to_stage(first: *mut mmsghdr, count: u32, always: bool) -> Option<Self> {
        if first.is_null() || !first.is_aligned() {
            return None;
        }
        let count = count.min(libc::UIO_MAXIOV as u32) as usize;
        let messages = Messages { first, count, call: PhantomData };
        let mut needed = always || may_be_closed(first);
        for index in 0..messages.count {
            let (header, buffers) = messages.get(index)?;
            needed |= buffers.may_be_closed()
                || may_be_closed(header.msg_name)
                || may_be_closed(header.msg_control);
        }
        needed.then_some(messages)
    }

    /// The data of a lone message that has nothing else.
    pub fn bare_data(self) -> Option<Buffers<'call>> {
        let (header, buffers) = self.get(0)?;
        (self.count == 1 && header.msg_name.is_null() && header.msg_controllen == 0)
            .then_some(buffers)
    }

    /// For `sendmsg` and `recvmsg`. `call` is the real function, and gets a copy of the header.
    pub fn one(
        self,
        direction: Direction,
        flags: c_int,
        call: impl FnOnce(*mut msghdr) -> isize,
    ) -> isize {
        self.staged(direction, flags, |bounce| {
            let result = call(&raw mut bounce[0].msg_hdr);
            if let (Direction::In, Ok(len)) = (direction, usize::try_from(result)) {
                self.deliver(0, &bounce[0].msg_hdr, len);
            }
            result
        })
        .unwrap_or(-1)
    }

    /// For `sendmmsg` and `recvmmsg`.
    pub fn many(
        self,
        direction: Direction,
        flags: c_int,
        call: impl FnOnce(*mut mmsghdr) -> c_int,
    ) -> c_int {
        self.staged(direction, flags, |bounce| {
            let result = call(bounce.as_mut_ptr());
            for (index, message) in bounce.iter().enumerate().take(result.max(0) as usize) {
                if direction == Direction::In {
                    self.deliver(index, &message.msg_hdr, message.msg_len as usize);
                }
                // SAFETY: for these calls, `to_stage` was promised whole `mmsghdr`s.
                unsafe { (*self.first.add(index)).msg_len = message.msg_len };
            }
            result
        })
        .unwrap_or(-1)
    }

    fn header(self, index: usize) -> *mut msghdr {
        self.first.wrapping_add(index).cast()
    }

    fn get(self, index: usize) -> Option<(msghdr, Buffers<'call>)> {
        // SAFETY: `to_stage` was promised the header.
        let header = unsafe { *self.header(index) };
        let control = c_int::try_from(header.msg_controllen).ok()?;
        // SAFETY: and its buffers.
        let buffers = unsafe { Buffers::new(header.msg_iov, header.msg_iovlen) }?;
        (control == 0 || !header.msg_control.is_null()).then_some((header, buffers))
    }

    fn staged<T>(
        self,
        direction: Direction,
        flags: c_int,
        body: impl FnOnce(&mut [mmsghdr]) -> T,
    ) -> Option<T> {
        let all = || (0..self.count).map_while(|index| self.get(index));
        let room = |(header, buffers): (msghdr, Buffers<'_>)| {
            (size_of::<Parts>() + header.msg_controllen + buffers.len())
                .next_multiple_of(align_of::<Parts>())
        };
        let headers_len = self.count * size_of::<mmsghdr>();
        let len = headers_len + all().map(room).sum::<usize>();
        bounce::with(len, is_done_on_return(flags), |bounce| {
            let start = bounce.as_mut_ptr();
            // SAFETY: the bounce buffer is this call's and is aligned, and any bytes are a header.
            let bounce = unsafe { slice::from_raw_parts_mut(start.cast::<mmsghdr>(), self.count) };
            let mut at = start.wrapping_add(headers_len);
            for (bounce, (header, buffers)) in bounce.iter_mut().zip(all()) {
                // SAFETY: `len` counts this message's room, and `to_stage` was promised the rest.
                bounce.msg_hdr = unsafe { stage(header, buffers, direction, flags, at) };
                at = at.wrapping_add(room((header, buffers)));
            }
            body(bounce)
        })
    }

    /// Copies to the program a message of `len` bytes that was received through `bounce`.
    fn deliver(self, index: usize, bounce: &msghdr, len: usize) {
        let Some((header, buffers)) = self.get(index) else { return };
        // SAFETY: `stage` pointed `bounce` to its parts, whose sizes the kernel has kept to, and
        // `to_stage` was promised that the program's can be written.
        unsafe {
            let Parts { data, address } = &*bounce.msg_iov.cast::<Parts>();
            buffers.scatter(0, slice::from_raw_parts(data.iov_base.cast(), len.min(data.iov_len)));
            address.store(header.msg_name, header.msg_namelen.min(bounce.msg_namelen));
            copy(bounce.msg_control, header.msg_control, bounce.msg_controllen);
            let own = self.header(index);
            (*own).msg_namelen = bounce.msg_namelen;
            (*own).msg_controllen = bounce.msg_controllen;
            (*own).msg_flags = bounce.msg_flags;
        }
    }
}

/// A header for `data` alone.
pub fn bare_header(data: &iovec) -> msghdr {
    // SAFETY: zeros are a header with nothing in it.
    let empty = unsafe { mem::zeroed() };
    msghdr { msg_iov: ptr::from_ref(data).cast_mut(), msg_iovlen: 1, ..empty }
}

/// Lays a message out at `at`, and returns the header to pass in its place.
///
/// # Safety
///
/// `at` must be an aligned bounce buffer with room for the parts, the control bytes and the data,
/// and `header` must be valid for a call in this direction.
unsafe fn stage(
    header: msghdr,
    buffers: Buffers<'_>,
    direction: Direction,
    flags: c_int,
    at: *mut u8,
) -> msghdr {
    let control = at.wrapping_add(size_of::<Parts>());
    let data = control.wrapping_add(header.msg_controllen);
    // SAFETY: the caller's promises; any bytes are `Parts`.
    unsafe {
        let parts = &mut *at.cast::<Parts>();
        parts.data = iovec { iov_base: data.cast(), iov_len: buffers.len() };
        if needs_contents(direction, flags) {
            buffers.gather(0, slice::from_raw_parts_mut(data, buffers.len()));
        }
        if direction == Direction::Out {
            parts.address.load(header.msg_name, header.msg_namelen);
            copy(header.msg_control, control.cast(), header.msg_controllen);
        }
        msghdr {
            msg_name: parts.address.replacing(header.msg_name).cast(),
            msg_iov: at.cast(),
            msg_iovlen: 1,
            msg_control: if header.msg_control.is_null() {
                ptr::null_mut()
            } else {
                control.cast()
            },
            ..header
        }
    }
}

/// # Safety
///
/// Unless one is null, each must be valid for `len` bytes, and they must not overlap.
unsafe fn copy(from: *const c_void, to: *mut c_void, len: usize) {
    if !from.is_null() && !to.is_null() {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), len) }
    }
}
