//! Demotion: a segment becomes pinned host memory at its own address, slow for kernels but always
//! right. Its protection never changes again.

use std::fmt;

use super::state::{Backing, Place, Segment, State};
use super::{Device, Error, HostPages};
use crate::addr::{HostAddr, Span};
use crate::log::log;
use crate::stats::size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    DeviceFull,
    EarlierGraph,
    /// The program calls the function of this name.
    Unsupported(&'static str),
    OtherContext,
    /// Another copy of the GPU library may be given the memory.
    OtherCopy,
    OtherNamespace,
    Thrashing,
    /// GPU work came while other code was using it on the host.
    Held,
    Rdma,
    /// Under `rewrite`: the GPU gets the address where it cannot be translated.
    AddressInMemory,
    /// Under `rewrite`: a kernel's pointers cannot be found, for this reason.
    UnknownLayout(&'static str),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::DeviceFull => {
                write!(f, "the device's memory is full (use less of it, or a larger device)")
            }
            Reason::EarlierGraph => write!(
                f,
                "the program launches a graph that it built before the agent came (restart it with \
                 `utpx-trace run`)"
            ),
            Reason::Unsupported(name) => write!(
                f,
                "the program calls {name}, which a mirror cannot serve (run it without the agent)"
            ),
            Reason::OtherContext => write!(
                f,
                "the program uses more than one device or context (give each process one device, \
                 or run it without the agent)"
            ),
            Reason::OtherCopy => write!(
                f,
                "the program uses two copies of the GPU library (UTPX_LOG=info names them; have it \
                 load only one)"
            ),
            Reason::OtherNamespace => write!(
                f,
                "the GPU library was loaded by dlmopen, where the agent cannot wrap the C library \
                 (load it with dlopen)"
            ),
            Reason::Thrashing => write!(
                f,
                "one thread uses it on the host while another keeps the GPU busy (keep what the \
                 host uses then in allocations of its own)"
            ),
            Reason::Held => write!(
                f,
                "GPU work was queued while MPI, a library or another thread's call was using it \
                 (communicate from allocations of their own, or finish before the launch)"
            ),
            Reason::Rdma => {
                write!(f, "it is registered for RDMA (communicate from allocations of their own)")
            }
            Reason::AddressInMemory => write!(
                f,
                "its address lies in memory that a kernel can read, where it cannot be rewritten \
                 (pass it in the kernel's arguments instead)"
            ),
            Reason::UnknownLayout(why) => write!(
                f,
                "the layout of a kernel's arguments is unknown, since {why} (see what \
                 `utpx-trace inspect` says of its file)"
            ),
        }
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn demote_at(&mut self, addr: HostAddr, reason: Reason) -> Result<(), Error> {
        self.segment_at(addr).map_or(Ok(()), |segment| self.demote(segment, reason))
    }

    pub fn demote_within(&mut self, span: Span, reason: Reason) -> Result<(), Error> {
        let first = self.segment_at(span.start).map_or(span.start, |segment| segment.span.start);
        let segments: Vec<Segment> =
            self.segments.range(first..span.end).map(|(_, segment)| *segment).collect();
        segments.into_iter().try_for_each(|segment| self.demote(segment, reason))
    }

    pub fn make_room(&mut self, needed: u64) -> Result<bool, Error> {
        let held = |segment: &Segment| match segment.backing {
            Backing::Reserved(pages) | Backing::Device(pages) => pages.len,
            Backing::None | Backing::Host => 0,
        };
        if self.segments.values().map(held).sum::<u64>() < needed.max(1) {
            return Ok(false);
        }
        if !self.drop_a_reservation()?
            && let Some(largest) = self.segments.values().copied().max_by_key(held)
        {
            self.demote(largest, Reason::DeviceFull)?;
        }
        Ok(true)
    }

    pub fn demote(&mut self, segment: Segment, reason: Reason) -> Result<(), Error> {
        if segment.backing == Backing::Host {
            return Ok(());
        }
        if segment.backing != Backing::None {
            self.wait_for_program()?;
        }
        let members: Vec<_> = self.members(segment).collect();
        if let Backing::Reserved(pages) = segment.backing {
            self.device.release(pages.base, pages.len)?;
            self.set_backing(segment, Backing::None);
        }
        if let Backing::Device(pages) = segment.backing {
            let mirrored = members.iter().filter(|member| member.place != Place::Unexposed);
            let closed: Vec<_> =
                mirrored.flat_map(|member| self.open.gaps(member.pages())).collect();
            self.download(&closed)?;
            self.device.retire(pages.base, pages.len)?;
            self.pages.unwatch(segment.span)?;
            // Plain host memory for now, which is how it stays if the next step fails.
            self.forget(segment.span);
            self.set_backing(segment, Backing::None);
            members.iter().for_each(|member| self.set_place(*member, Place::Unexposed));
        }
        self.pages.settle(segment.span)?;
        self.device.map_host(segment.body)?;
        self.set_backing(segment, Backing::Host);
        self.free_in_slabs.withdraw(segment.span);
        members.iter().for_each(|member| self.set_place(*member, Place::Demoted));
        self.unsearched.extend(members.iter().map(|member| member.span.start));

        self.status.demoted.add(members.len() as u64);
        log!(Debug, "demoted {:?}: {reason:?}", segment.span);
        if self.reasons_given.insert(reason) {
            let bytes = size(members.iter().map(|member| member.span.len()).sum());
            log!(
                Warn,
                "{bytes} of managed memory now stays on the host, where kernels reach it slowly, \
                 and more may follow: {reason}"
            );
        }
        Ok(())
    }
}
