//! A perf event that counts nothing, and the ring in which the kernel describes the life of a task
//! and its descendants, or of every task, on one CPU.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use aya_obj::generated::{
    PERF_FLAG_FD_CLOEXEC, perf_event_attr, perf_event_mmap_page, perf_event_sample_format,
    perf_sw_ids, perf_type_id,
};
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// The control page, which the data follows.
const PAGE: usize = 4 << 10;

pub struct PerfRing {
    fd: OwnedFd,
    mapping: NonNull<c_void>,
    data_len: usize,
}

impl PerfRing {
    /// Each record will end with its time on `CLOCK_MONOTONIC`. `data_len` is a power of two, and at
    /// least a page.
    pub fn open(pid: Option<u32>, cpu: u32, data_len: usize) -> io::Result<Self> {
        // SAFETY: the structure is made of integers, and zero is each one's default.
        let mut attr: perf_event_attr = unsafe { std::mem::zeroed() };
        attr.size = size_of::<perf_event_attr>() as u32;
        attr.type_ = perf_type_id::PERF_TYPE_SOFTWARE as u32;
        attr.config = perf_sw_ids::PERF_COUNT_SW_DUMMY as u64;
        attr.sample_type = perf_event_sample_format::PERF_SAMPLE_TIME as u64;
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.set_use_clockid(1);
        attr.set_sample_id_all(1);
        attr.set_inherit(pid.is_some().into());
        attr.set_task(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_watermark(1);
        attr.__bindgen_anon_2.wakeup_watermark = 1;

        let pid = pid.map_or(-1, |pid| pid as i32);
        let (no_group, flags) = (-1, u64::from(PERF_FLAG_FD_CLOEXEC));
        // SAFETY: `attr` is as large as it says, and outlives the call.
        let fd = Errno::result(unsafe {
            libc::syscall(libc::SYS_perf_event_open, &raw mut attr, pid, cpu, no_group, flags)
        })?;
        // SAFETY: the call returned a new descriptor.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let len = NonZeroUsize::new(PAGE + data_len).expect("a page is not empty");
        // SAFETY: the kernel chooses the address, so no memory is replaced.
        let mapping = unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, &fd, 0) }?;
        Ok(Self { fd, mapping, data_len })
    }

    /// Takes the records written so far, whole and in order.
    pub fn take(&mut self) -> Vec<u8> {
        let head = self.position(offset_of!(perf_event_mmap_page, data_head));
        let tail = self.position(offset_of!(perf_event_mmap_page, data_tail));
        let (from, to) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let (start, len) =
            (from as usize % self.data_len, ((to - from) as usize).min(self.data_len));
        let before_wrap = len.min(self.data_len - start);
        let mut records = Vec::with_capacity(len);
        for (start, len) in [(start, before_wrap), (0, len - before_wrap)] {
            // SAFETY: the range is inside the data, and between the tail and the head, where the
            // kernel does not write.
            records.extend_from_slice(unsafe {
                std::slice::from_raw_parts(self.mapping.byte_add(PAGE + start).cast().as_ptr(), len)
            });
        }
        tail.store(to, Ordering::Release);
        records
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is that of an aligned word of the control page, which lives as long
        // as `self`, and which the kernel accesses atomically.
        unsafe { self.mapping.byte_add(offset).cast().as_ref() }
    }
}

/// It polls as readable once after records have come.
impl AsFd for PerfRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for PerfRing {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.mapping, PAGE + self.data_len) };
    }
}
