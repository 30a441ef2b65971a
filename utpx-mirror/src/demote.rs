//! Demotion: a segment becomes pinned host memory at its own address, which is slow for kernels and
//! never closes. It is right for all but atomics from both sides at once; see `atomics`.

use std::fmt;

use super::state::{Backing, Place, Segment, State};
use super::{Device, Error, HostPages};
use crate::Event;
use crate::addr::{HostAddr, Span};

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
    /// The kernel may use it at any time, for a request whose end the agent does not see.
    Io,
    /// The same, and the agent does not see the requests either.
    UnseenIo,
    Stack,
    /// It holds a lock that the kernel may use at any time.
    Lock,
    /// The program has changed its mapping in a way that a mirror cannot follow.
    Remapped,
    /// Watching it would take too many mappings.
    Scattered,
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
                "GPU work was queued while MPI, I/O, a library or another thread's call was using \
                 it (give those allocations of their own, or finish before the launch)"
            ),
            Reason::Rdma => {
                write!(f, "it is registered for RDMA (communicate from allocations of their own)")
            }
            Reason::Io => write!(
                f,
                "it is a buffer for io_uring, asynchronous I/O or stdio (give that allocations of \
                 its own)"
            ),
            Reason::UnseenIo => write!(
                f,
                "the program has an io_uring or AIO queue whose requests the agent cannot see (use \
                 liburing or libaio as a shared library, without SQPOLL or buffer rings, or guard \
                 the buffers with `utpx_hold`)"
            ),
            Reason::Stack => write!(f, "it is used as a stack (allocate stacks with `malloc`)"),
            Reason::Lock => write!(
                f,
                "it holds a robust mutex, or a once flag that a thread waits for (keep those in \
                 other memory)"
            ),
            Reason::Remapped => write!(
                f,
                "the program has mapped a file over it, made it executable or given it a \
                 protection key or guard pages (do that to memory that is not managed)"
            ),
            Reason::Scattered => write!(
                f,
                "the allocations that kernels use are too scattered for `vm.max_map_count` (make \
                 fewer and larger ones)"
            ),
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
        self.segments_in(span).into_iter().try_for_each(|segment| self.demote(segment, reason))
    }

    pub fn evict(&mut self, needed: u64) -> Result<bool, Error> {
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
        self.unmirror(segment)?;
        self.map_host(segment, reason)
    }

    /// Makes a segment that is not demoted plain host memory, which is how it stays if `map_host`
    /// fails.
    pub fn unmirror(&mut self, segment: Segment) -> Result<(), Error> {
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
            self.forget(segment.span);
            self.set_backing(segment, Backing::None);
            members.iter().for_each(|member| self.set_place(*member, Place::Unexposed));
        }
        Ok(self.pages.stop_prefault(segment.span)?)
    }

    /// Demotes a segment that is plain host memory.
    pub fn map_host(&mut self, segment: Segment, reason: Reason) -> Result<(), Error> {
        let members: Vec<_> = self.members(segment).collect();
        self.register(segment)?;
        self.set_backing(segment, Backing::Host);
        self.drop_holds(segment.span);
        self.free_in_slabs.withdraw(segment.span);
        members.iter().for_each(|member| self.set_place(*member, Place::Demoted));
        self.unsearched.extend(members.iter().map(|member| member.span.start));

        self.status.demoted.add(members.len() as u64);
        self.environment.report(Event::Demoted(segment.span, reason));
        if self.reasons_given.insert(reason) {
            let bytes = members.iter().map(|member| member.span.len()).sum();
            let has_host_atomics = self.device.has_host_atomics();
            self.environment.report(Event::FirstDemotion { bytes, reason, has_host_atomics });
        }
        Ok(())
    }

    /// The GPU's driver pins pages only where they are writable.
    pub fn register(&self, segment: Segment) -> Result<(), Error> {
        Ok(self.pages.while_writable(segment.body, || self.device.map_host(segment.body))??)
    }
}
