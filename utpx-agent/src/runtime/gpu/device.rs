//! The mirror's `Device`, on any vendor's library. Its copies go through the agent's own stream.

use std::ptr;

use utpx_mirror::addr::{AliasAddr, DeviceAddr, HostAddr, Span};
use utpx_mirror::{Device, Footprint, GRANULE, MAX_READBACK};

use super::Gpu;
use crate::runtime::driver::Stream;
use crate::runtime::ffi::{NOT_SUPPORTED, Result, SUCCESS, check};

impl Device for &Gpu {
    fn keeps_low_bits(&self) -> bool {
        self.distance.is_some()
    }

    fn footprint(&self, len: u64) -> Footprint {
        let asked = len.max(self.driver.constants().min_uncached_len);
        match self.distance {
            Some(_) => Footprint { len: asked, alignment: self.driver.backend().alignment(asked) },
            None => Footprint { len, alignment: GRANULE },
        }
    }

    fn has_host_atomics(&self) -> bool {
        self.bound().is_none_or(|bound| bound.has_host_atomics)
    }

    fn reserve(&self, span: Span) -> Result<()> {
        self.chosen_address(span).map_or(Ok(()), |at| self.driver.reserve_at(at, span.len()))
    }

    fn allocate(&self, span: Span) -> Result<DeviceAddr> {
        let (driver, chosen, len) = (self.driver, self.chosen_address(span), span.len());
        let mut at = chosen.unwrap_or(DeviceAddr(span.start.0));
        self.binding.run(|bound| {
            let asked = len.max(driver.constants().min_uncached_len);
            at = driver.backend().allocate(chosen, asked, bound.device)?;
            // After a failed wait the pages stay, since the memset may yet reach them.
            (driver.enqueue_zero(at, len, bound.stream))
                .inspect_err(|_| _ = driver.backend().release(at, len, false))
                .and_then(|()| self.wait_for_own(bound.stream))
        })?;
        Ok(at)
    }

    fn release(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.release_pages(at, len, false)
    }

    fn retire(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.release_pages(at, len, true)
    }

    fn zero(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.binding.run(|bound| self.driver.enqueue_zero(at, len, bound.stream))
    }

    fn upload(&self, to: DeviceAddr, from: AliasAddr, len: u64) -> Result<()> {
        self.binding
            .run(|bound| self.driver.backend().enqueue_copy(to.0, from.0, len, bound.stream))
    }

    fn download(&self, to: AliasAddr, from: DeviceAddr, len: u64) -> Result<()> {
        self.binding
            .run(|bound| self.driver.backend().enqueue_copy(to.0, from.0, len, bound.stream))
    }

    fn finish(&self) -> Result<()> {
        self.binding.run(|bound| self.wait_for_own(bound.stream))
    }

    fn queue_readback(&self, ranges: &[(DeviceAddr, u64)]) -> bool {
        assert!(ranges.iter().map(|(_, len)| len).sum::<u64>() <= MAX_READBACK);
        let mut queued = false;
        let result = self.binding.run(|bound| {
            let mut to = self.binding.readback_buffer(bound)?;
            let enqueued = self.pending.with_only_stream(|stream| {
                for (from, len) in ranges {
                    self.driver.backend().enqueue_copy(to.0, from.0, *len, stream)?;
                    to = to + *len;
                }
                Ok(())
            });
            queued = enqueued.transpose()?.is_some();
            Ok(())
        });
        result.is_ok() && queued
    }

    #[allow(unsafe_code)]
    fn copy_readback(&self, to: AliasAddr, offset: u64, len: u64) {
        assert!(len <= MAX_READBACK && offset <= MAX_READBACK - len);
        assert!(self.alias.contains(&to) && to + len <= self.alias.end);
        let buffer = self.bound().and_then(|bound| bound.readback_buffer);
        let from = buffer.expect("a readback was queued first") + offset;
        // SAFETY: the source is within the buffer, whose copies have completed. The destination is
        // in the alias, which no Rust reference points into.
        unsafe { ptr::copy_nonoverlapping(from.0 as *const u8, to.0 as *mut u8, len as usize) };
    }

    fn wait_for_program(&self) -> Result<()> {
        self.binding.run(|_| self.pending.wait())
    }

    fn is_busy(&self) -> bool {
        let mut busy = false;
        let _ = self.binding.run(|_| {
            busy = self.pending.is_busy();
            Ok(())
        });
        busy
    }

    fn may_keep_addresses(&self) -> bool {
        self.has_kept_addresses()
    }

    fn pin(&self, at: AliasAddr, len: u64) -> Result<()> {
        self.binding.run(|_| self.check_can_unregister().and_then(|()| self.driver.pin(at, len)))
    }

    fn unpin(&self, at: AliasAddr) -> Result<()> {
        self.binding.run(|_| self.driver.unregister(at.0))
    }

    fn map_host(&self, span: Span) -> Result<()> {
        self.binding.run(|_| self.driver.map_host(span))
    }

    fn unmap_host(&self, at: HostAddr) -> Result<()> {
        self.binding
            .run(|_| self.check_can_unregister().and_then(|()| self.driver.unregister(at.0)))
    }
}

impl Gpu {
    fn chosen_address(&self, span: Span) -> Option<DeviceAddr> {
        self.distance.map(|distance| DeviceAddr(span.start.0.wrapping_add(distance)))
    }

    fn wait_for_own(&self, stream: Stream) -> Result<()> {
        match self.deadline {
            Some(deadline) => self.driver.wait_for_stream_until(stream, deadline),
            None => self.driver.wait_for_stream(stream),
        }
    }

    fn release_pages(&self, at: DeviceAddr, len: u64, retire: bool) -> Result<()> {
        let release = || self.driver.backend().release(at, len, retire);
        // With no bound context, these pages have outlived theirs.
        self.bound().map_or_else(release, |bound| self.driver.within(bound.context, release))
    }

    /// Fails where host memory cannot be unregistered again.
    fn check_can_unregister(&self) -> Result<()> {
        check(
            "unregistering host memory",
            if self.driver.backend().can_unregister() { SUCCESS } else { NOT_SUPPORTED },
        )
    }
}
