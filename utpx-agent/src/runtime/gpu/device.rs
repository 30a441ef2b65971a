//! The mirror's `Device`, on either vendor's library. Its own copies go through the home's stream.

use std::sync::atomic::Ordering;

use utpx_mirror::addr::{AliasAddr, DeviceAddr, HostAddr, Span};
use utpx_mirror::{Device, MAX_READBACK};

use super::{Gpu, Home};
use crate::runtime::ffi::{NOT_SUPPORTED, Result, SUCCESS, check};

impl Device for &Gpu {
    fn keeps_low_bits(&self) -> bool {
        self.driver.constants().reserves_addresses
    }

    fn has_host_atomics(&self) -> bool {
        self.lock().is_none_or(|home| home.has_host_atomics)
    }

    fn reserve(&self, span: Span) -> Result<()> {
        self.driver.reserve_at(DeviceAddr(span.start.0.wrapping_add(self.distance)), span.len())
    }

    fn allocate(&self, span: Span) -> Result<DeviceAddr> {
        let (mut at, len) = (DeviceAddr(span.start.0.wrapping_add(self.distance)), span.len());
        let driver = self.driver;
        self.at_home(|home| {
            let asked = len.max(driver.constants().min_uncached_len);
            at = driver.dialect.allocate(at, asked, home.device)?;
            // After a failed wait the pages stay, since the memset may yet reach them.
            (driver.queue_zero(at, len, home.stream))
                .inspect_err(|_| _ = driver.dialect.release(at, len, false))
                .and_then(|()| driver.wait_for_stream(home.stream))
        })?;
        Ok(at)
    }

    fn release(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.give_back(at, len, false)
    }

    fn retire(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.give_back(at, len, true)
    }

    fn zero(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.queue_zero(at, len, home.stream))
    }

    fn upload(&self, to: DeviceAddr, from: AliasAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.dialect.queue_copy(to.0, from.0, len, home.stream))
    }

    fn download(&self, to: AliasAddr, from: DeviceAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.dialect.queue_copy(to.0, from.0, len, home.stream))
    }

    fn finish(&self) -> Result<()> {
        self.at_home(|home| self.driver.wait_for_stream(home.stream))
    }

    fn queue_readback(&self, ranges: &[(DeviceAddr, u64)]) -> bool {
        assert!(ranges.iter().map(|(_, len)| len).sum::<u64>() <= MAX_READBACK);
        let mut queued = false;
        let result = self.at_home(|home| {
            let mut to = self.readback_buffer(home)?;
            // Locked throughout, so that the stream is neither destroyed nor put to capturing.
            let pending = self.pending();
            let stream = pending.only_stream().filter(|_| !self.captures.load(Ordering::SeqCst));
            let Some(stream) = stream else { return Ok(()) };
            for (from, len) in ranges {
                self.driver.dialect.queue_copy(to.0, from.0, *len, stream)?;
                to = to + *len;
            }
            queued = true;
            Ok(())
        });
        result.is_ok() && queued
    }

    fn copy_readback(&self, to: AliasAddr, offset: u64, len: u64) {
        assert!(offset + len <= MAX_READBACK);
        let buffer = self.lock().and_then(|home| home.readback_buffer).expect("a peek came first");
        self.driver.copy_pinned(to, buffer + offset, len);
    }

    fn wait_for_program(&self) -> Result<()> {
        self.at_home(|_| self.pending().wait(self.driver))
    }

    fn is_busy(&self) -> bool {
        let mut busy = false;
        let _ = self.at_home(|_| {
            busy = self.pending().is_busy(self.driver);
            Ok(())
        });
        busy
    }

    fn may_keep_addresses(&self) -> bool {
        let same = self.keeps_low_bits() && self.distance == 0;
        !same
            && ((self.captures.load(Ordering::Relaxed)
                && self.builds_graphs.load(Ordering::Relaxed))
                || self.describes_work.load(Ordering::Relaxed))
    }

    fn pin(&self, at: AliasAddr, len: u64) -> Result<()> {
        self.at_home(|_| self.unregistering().and_then(|()| self.driver.pin(at, len)))
    }

    fn unpin(&self, at: AliasAddr) -> Result<()> {
        self.at_home(|_| self.driver.unregister(at.0))
    }

    fn map_host(&self, span: Span) -> Result<()> {
        self.at_home(|_| self.driver.map_host(span))
    }

    fn unmap_host(&self, at: HostAddr) -> Result<()> {
        self.at_home(|_| self.unregistering().and_then(|()| self.driver.unregister(at.0)))
    }
}

impl Gpu {
    fn give_back(&self, at: DeviceAddr, len: u64, retire: bool) -> Result<()> {
        let release = || self.driver.dialect.release(at, len, retire);
        // Without a home, these are pages that have outlived it.
        self.describe().map_or_else(release, |(context, ..)| self.driver.within(context, release))
    }

    fn readback_buffer(&self, home: Home) -> Result<HostAddr> {
        let buffer =
            home.readback_buffer.map_or_else(|| self.driver.allocate_pinned(MAX_READBACK), Ok)?;
        if let Some(home) = self.lock().as_mut() {
            home.readback_buffer = Some(buffer);
        }
        Ok(buffer)
    }

    /// Fails where host memory cannot be unregistered again.
    fn unregistering(&self) -> Result<()> {
        check(
            "unregistering host memory",
            if self.driver.dialect.can_unregister() { SUCCESS } else { NOT_SUPPORTED },
        )
    }
}
