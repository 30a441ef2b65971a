//! The I/O functions of libc that the agent interposes.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use libc::{FILE, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};

use super::Direction::{self, In, Out};
use super::buffers::Buffers;
use super::message::{self, Address, Messages};
use super::transfer::Transfer;
use super::{may_be_closed, stdio};
use crate::next::next_definition;
use crate::runtime::access;
use crate::sys;

/// Exports functions. A body gives `Some` result if it has served the call, and `None` to pass it
/// on untouched. It calls the next definition by the name between the bars.
macro_rules! exports {
    ($(fn $($name:ident)|+ ($($params:tt)+) -> $result:ty = |$next:pat_param| $body:expr;)+) => {
        $(exports!(@each [$($name)+] ($($params)+) $result, $next, $body);)+

        /// `dlsym` is not async-signal-safe, so only calls that precede this constructor use it.
        #[ctor::ctor(unsafe)]
        fn find_next_definitions() {
            $($($name::NEXT.find();)+)+
        }
    };
    (@each [$($name:ident)+] $params:tt $result:ty, $next:pat_param, $body:expr) => {
        $(exports!(@one $name $params $result, $next, $body);)+
    };
    (@one $name:ident ($($arg:ident: $type:ty),+) $result:ty, $next:pat_param, $body:expr) => {
        mod $name {
            pub static NEXT: super::Next = super::Next::new(concat!(stringify!($name), "\0"));
        }

        /// # Safety
        ///
        /// As for libc's function.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($arg: $type),+) -> $result {
            type Function = unsafe extern "C-unwind" fn($($type),+) -> $result;
            // SAFETY: the next definition has this signature. It gets the program's arguments, or
            // bounce buffers, and a body makes only the accesses that the function would make.
            unsafe {
                let next = mem::transmute::<*mut c_void, Function>($name::NEXT.get());
                let serve = |$next: Function| $body;
                let served = if access::has_mirrors() { serve(next) } else { None };
                served.unwrap_or_else(|| next($($arg),+))
            }
        }
    };
}

type Data = *mut c_void;

exports! {
    fn read(fd: c_int, data: Data, len: usize) -> isize = |next| {
        plain(file(fd, In), data, len, |to, _| next(fd, to.iov_base, to.iov_len))
    };
    fn write(fd: c_int, data: Data, len: usize) -> isize = |next| {
        plain(file(fd, Out), data, len, |from, _| next(fd, from.iov_base, from.iov_len))
    };
    fn pread | pread64(fd: c_int, data: Data, len: usize, at: off_t) -> isize = |next| {
        plain(file(fd, In), data, len, |to, done| next(fd, to.iov_base, to.iov_len, at + done))
    };
    fn pwrite | pwrite64(fd: c_int, data: Data, len: usize, at: off_t) -> isize = |next| {
        let call = |from: &iovec, done| next(fd, from.iov_base, from.iov_len, at + done);
        plain(file(fd, Out), data, len, call)
    };

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize = |next| {
        vectored(file(fd, In), parts, count, |to, _| next(fd, to, 1))
    };
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize = |next| {
        vectored(file(fd, Out), parts, count, |from, _| next(fd, from, 1))
    };
    fn preadv | preadv64(fd: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize = |next| {
        vectored(file(fd, In), parts, count, |to, done| next(fd, to, 1, at + done))
    };
    fn pwritev | pwritev64(
        fd: c_int, parts: *const iovec, count: c_int, at: off_t
    ) -> isize = |next| {
        vectored(file(fd, Out), parts, count, |from, done| next(fd, from, 1, at + done))
    };
    fn preadv2 | preadv64v2(
        fd: c_int, parts: *const iovec, count: c_int, at: off_t, flags: c_int
    ) -> isize = |next| {
        vectored(file(fd, In), parts, count, |to, done| next(fd, to, 1, advance(at, done), flags))
    };
    fn pwritev2 | pwritev64v2(
        fd: c_int, parts: *const iovec, count: c_int, at: off_t, flags: c_int
    ) -> isize = |next| {
        let call = |from: &iovec, done| next(fd, from, 1, advance(at, done), flags);
        vectored(file(fd, Out), parts, count, call)
    };

    fn recv(fd: c_int, data: Data, len: usize, flags: c_int) -> isize = |next| {
        plain(socket(fd, In, flags), data, len, |to, _| next(fd, to.iov_base, to.iov_len, flags))
    };
    fn send(fd: c_int, data: Data, len: usize, flags: c_int) -> isize = |next| {
        let call = |from: &iovec, _| next(fd, from.iov_base, from.iov_len, flags);
        plain(socket(fd, Out, flags), data, len, call)
    };
    fn recvfrom(
        fd: c_int, data: Data, len: usize, flags: c_int, peer: *mut sockaddr, room: *mut socklen_t
    ) -> isize = |next| {
        let part = iovec { iov_base: data, iov_len: len };
        let buffers = Buffers::new(&part, 1)?;
        let needed = buffers.may_be_closed() || may_be_closed(peer) || may_be_closed(room);
        (needed && (peer.is_null() || !room.is_null())).then(|| {
            let offered = if peer.is_null() { 0 } else { *room };
            let (mut address, mut used) = (Address::EMPTY, offered);
            let result = socket(fd, In, flags).run(buffers, |to, _| {
                next(fd, to.iov_base, to.iov_len, flags, address.replacing(peer), &mut used)
            });
            if result >= 0 && !peer.is_null() {
                address.store(peer, offered.min(used));
                *room = used;
            }
            result
        })
    };
    fn sendto(
        fd: c_int, data: Data, len: usize, flags: c_int, peer: *const sockaddr, peer_len: socklen_t
    ) -> isize = |next| {
        let part = iovec { iov_base: data, iov_len: len };
        let buffers = Buffers::new(&part, 1)?;
        (buffers.may_be_closed() || may_be_closed(peer)).then(|| {
            let mut address = Address::EMPTY;
            address.load(peer, peer_len);
            socket(fd, Out, flags).run(buffers, |from, _| {
                next(fd, from.iov_base, from.iov_len, flags, address.replacing(peer), peer_len)
            })
        })
    };
    fn recvmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> isize = |next| {
        let messages = Messages::to_stage(header.cast(), 1, false)?;
        Some(messages.one(In, flags, |header| next(fd, header, flags)))
    };
    fn sendmsg(fd: c_int, header: *mut msghdr, flags: c_int) -> isize = |next| {
        let messages = Messages::to_stage(header.cast(), 1, false)?;
        Some(match messages.bare_data() {
            Some(buffers) => socket(fd, Out, flags)
                .run(buffers, |from, _| next(fd, &mut message::bare_header(from), flags)),
            None => messages.one(Out, flags, |header| next(fd, header, flags)),
        })
    };
    fn recvmmsg(
        fd: c_int, headers: *mut mmsghdr, count: c_uint, flags: c_int, limit: *mut timespec
    ) -> c_int = |next| {
        let messages = Messages::to_stage(headers, count, may_be_closed(limit))?;
        let mut left = limit.as_ref().copied();
        let bounce = left.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        let result = messages.many(In, flags, |headers| next(fd, headers, count, flags, bounce));
        if let Some(left) = left.filter(|_| result > 0) {
            *limit = left;
        }
        Some(result)
    };
    fn sendmmsg(fd: c_int, headers: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = |next| {
        let messages = Messages::to_stage(headers, count, false)?;
        Some(messages.many(Out, flags, |headers| next(fd, headers, count, flags)))
    };

    fn fread(data: Data, size: usize, count: usize, stream: *mut FILE) -> usize = |next| {
        let items = items_to_copy(In, data, size, count)?;
        let call = |to, len| next(to, 1, len, stream);
        Some(stdio::locked(stream, || stdio::transfer(In, data, items, call)))
    };
    fn fwrite(data: Data, size: usize, count: usize, stream: *mut FILE) -> usize = |next| {
        let items = items_to_copy(Out, data, size, count)?;
        let call = |from, len| next(from, 1, len, stream);
        Some(stdio::locked(stream, || stdio::transfer(Out, data, items, call)))
    };
    fn fread_unlocked(data: Data, size: usize, count: usize, stream: *mut FILE) -> usize = |next| {
        let items = items_to_copy(In, data, size, count)?;
        Some(stdio::transfer(In, data, items, |to, len| next(to, 1, len, stream)))
    };
    fn fwrite_unlocked(data: Data, size: usize, count: usize, stream: *mut FILE) -> usize = |next| {
        let items = items_to_copy(Out, data, size, count)?;
        Some(stdio::transfer(Out, data, items, |from, len| next(from, 1, len, stream)))
    };

    // What `_FORTIFY_SOURCE` calls. A length beyond `room` is passed on, for libc to abort.
    fn __read_chk(fd: c_int, data: Data, len: usize, room: usize) -> isize = |_| {
        (In.needs_copy(data) && len <= room).then(|| read(fd, data, len))
    };
    fn __pread_chk | __pread64_chk(
        fd: c_int, data: Data, len: usize, at: off_t, room: usize
    ) -> isize = |_| {
        (In.needs_copy(data) && len <= room).then(|| pread(fd, data, len, at))
    };
    fn __recv_chk(fd: c_int, data: Data, len: usize, room: usize, flags: c_int) -> isize = |_| {
        (may_be_closed(data) && len <= room).then(|| recv(fd, data, len, flags))
    };
    fn __recvfrom_chk(
        fd: c_int, data: Data, len: usize, room: usize, flags: c_int,
        peer: *mut sockaddr, peer_room: *mut socklen_t
    ) -> isize = |_| {
        let needed = may_be_closed(data) || may_be_closed(peer) || may_be_closed(peer_room);
        (needed && len <= room).then(|| recvfrom(fd, data, len, flags, peer, peer_room))
    };
    fn __fread_chk(
        data: Data, room: usize, size: usize, count: usize, stream: *mut FILE
    ) -> usize = |_| {
        items_to_copy(In, data, size, count)?;
        (size * count <= room).then(|| fread(data, size, count, stream))
    };
    fn __fread_unlocked_chk(
        data: Data, room: usize, size: usize, count: usize, stream: *mut FILE
    ) -> usize = |_| {
        items_to_copy(In, data, size, count)?;
        (size * count <= room).then(|| fread_unlocked(data, size, count, stream))
    };
}

fn file(fd: c_int, direction: Direction) -> Transfer {
    socket(fd, direction, 0)
}

fn socket(fd: c_int, direction: Direction, flags: c_int) -> Transfer {
    Transfer { fd, direction, flags }
}

/// An offset of -1 stands for the file's own position.
fn advance(at: off_t, done: i64) -> off_t {
    if at == -1 { at } else { at + done }
}

fn items_to_copy(
    direction: Direction,
    data: Data,
    size: usize,
    count: usize,
) -> Option<(usize, usize)> {
    (direction.needs_copy(data) && size.checked_mul(count).is_some()).then_some((size, count))
}

/// # Safety
///
/// As for [`Buffers::new`].
unsafe fn plain(
    transfer: Transfer,
    data: Data,
    len: usize,
    call: impl FnMut(&iovec, i64) -> isize,
) -> Option<isize> {
    // SAFETY: the caller's promise.
    unsafe { vectored(transfer, &iovec { iov_base: data, iov_len: len }, 1, call) }
}

/// # Safety
///
/// As for [`Buffers::new`].
unsafe fn vectored(
    transfer: Transfer,
    parts: *const iovec,
    count: c_int,
    call: impl FnMut(&iovec, i64) -> isize,
) -> Option<isize> {
    // SAFETY: the caller's promise.
    let buffers = unsafe { Buffers::new(parts, count.try_into().ok()?) }?;
    buffers.need_copy(transfer.direction).then(|| transfer.run(buffers, call))
}

/// The definition of a function that follows the agent's.
struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Next {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no final NUL") };
        Next { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    fn get(&self) -> *mut c_void {
        let known = self.address.load(Ordering::Relaxed);
        let address = if known.is_null() { self.find() } else { known };
        if address.is_null() {
            // No program that calls the function could have started on this libc.
            sys::abort();
        }
        address
    }

    #[cold]
    fn find(&self) -> *mut c_void {
        let address = next_definition(self.name) as *mut c_void;
        self.address.store(address, Ordering::Relaxed);
        address
    }
}
