//! The forks, execs, exits and library loads of a process and its descendants, or of every process.
//!
//! They come from perf's side-band records, which need neither tracepoints nor the kernel's BTF,
//! and number processes as the tracer's pid namespace does.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use crate::perf_ring::PerfRing;
use crate::procfs::Region;

const RECORD_LOST: u32 = 2;
const RECORD_COMM: u32 = 3;
const RECORD_EXIT: u32 = 4;
const RECORD_FORK: u32 = 7;
const RECORD_MMAP2: u32 = 10;
const MISC_COMM_EXEC: u16 = 1 << 13;

#[derive(Debug)]
pub struct Notice {
    pub pid: u32,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub change: Change,
}

#[derive(Debug)]
pub enum Change {
    Forked {
        parent: u32,
    },
    ThreadStarted,
    ThreadEnded {
        thread: u32,
    },
    Executed {
        name: Vec<u8>,
    },
    Renamed {
        name: Vec<u8>,
    },
    /// Only code is told of.
    Mapped(Region),
}

pub struct Lifecycle {
    rings: Vec<PerfRing>,
    lost: u64,
}

impl Lifecycle {
    /// Follows the main thread of `pid`, and every thread and process that descends from it.
    /// Without a pid, follows every process that the tracer's pid namespace numbers.
    pub fn follow(pid: Option<u32>) -> io::Result<Self> {
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
        // A large machine's bursts are spread over its CPUs.
        let len = ((4 << 20) / cpus.len().next_power_of_two()).clamp(64 << 10, 512 << 10);
        let rings = cpus.into_iter().map(|cpu| PerfRing::open(pid, cpu, len));
        Ok(Self { rings: rings.collect::<io::Result<_>>()?, lost: 0 })
    }

    /// Everything that happened before the call, in no order.
    pub fn drain(&mut self) -> Vec<Notice> {
        let mut notices = Vec::new();
        for ring in &mut self.rings {
            let bytes = ring.take();
            let mut rest = bytes.as_slice();
            while let Some(record) = Record::split_off(&mut rest) {
                match record.u32(0) {
                    Some(RECORD_LOST) => self.lost += record.u64(16).unwrap_or(1),
                    _ => notices.extend(record.notice()),
                }
            }
        }
        notices
    }

    /// One of them polls as readable when there is news.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(AsFd::as_fd)
    }

    /// How many records found their ring full.
    pub fn lost(&self) -> u64 {
        self.lost
    }
}

/// One record, with its header. `perf_event_open(2)` gives the layouts.
struct Record<'a>(&'a [u8]);

impl<'a> Record<'a> {
    fn split_off(bytes: &mut &'a [u8]) -> Option<Self> {
        let size = Record(bytes).u16(6).filter(|&size| size != 0)?;
        bytes.split_off(..usize::from(size)).map(Record)
    }

    fn notice(&self) -> Option<Notice> {
        let pid = self.u32(8).filter(|&pid| pid != 0 && pid != u32::MAX)?;
        let change = match self.u32(0)? {
            RECORD_FORK if self.u32(16)? == pid => Change::Forked { parent: self.u32(12)? },
            RECORD_FORK => Change::ThreadStarted,
            RECORD_EXIT => Change::ThreadEnded { thread: self.u32(16)? },
            RECORD_COMM if self.u16(4)? & MISC_COMM_EXEC != 0 => {
                Change::Executed { name: self.string(16)?.to_vec() }
            }
            RECORD_COMM if self.u32(12)? == pid => {
                Change::Renamed { name: self.string(16)?.to_vec() }
            }
            RECORD_MMAP2 => {
                let path = OsStr::from_bytes(self.string(72)?).into();
                let (start, offset, inode) = (self.u64(16)?, self.u64(32)?, self.u64(48)?);
                let range = start..start + self.u64(24)?;
                Change::Mapped(Region { range, executable: true, offset, inode, path })
            }
            _ => return None,
        };
        Some(Notice { pid, time: u64::from_ne_bytes(*self.0.last_chunk()?), change })
    }

    fn u16(&self, offset: usize) -> Option<u16> {
        self.0.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
    }

    fn u32(&self, offset: usize) -> Option<u32> {
        self.0.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    fn u64(&self, offset: usize) -> Option<u64> {
        self.0.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    fn string(&self, offset: usize) -> Option<&'a [u8]> {
        CStr::from_bytes_until_nul(self.0.get(offset..)?).ok().map(CStr::to_bytes)
    }
}
