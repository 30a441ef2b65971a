//! Demotion: a segment becomes pinned host memory at its own address, slow for kernels but always
//! right. Its protection never changes again.

use std::fmt;

use super::state::{Backing, Place, Segment, State};
use super::{Device, Error, HostPages};
use crate::addr::HostAddr;
use crate::log::log;
use crate::stats::size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    DeviceFull,
    /// The program calls the function of this name.
    Unsupported(&'static str),
    OtherContext,
    /// Under `rewrite`: the GPU gets the address where it cannot be translated.
    Untranslatable,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::DeviceFull => {
                write!(f, "the device's memory is full (use less of it, or a larger device)")
            }
            Reason::Unsupported(name) => write!(
                f,
                "the program calls {name}, which a mirror cannot serve (run it without the agent)"
            ),
            Reason::OtherContext => write!(
                f,
                "the program uses more than one device or context (give each process one device, \
                 or run it without the agent)"
            ),
            Reason::Untranslatable => write!(
                f,
                "the GPU is given its address in a form that cannot be rewritten (use \
                 UTPX_ADDRESSING=same)"
            ),
        }
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn demote_at(&mut self, addr: HostAddr, reason: Reason) -> Result<(), Error> {
        match self.allocation_at(addr) {
            Some(allocation) => self.demote(self.segment_of(&allocation), reason),
            None => Ok(()),
        }
    }

    pub fn demote_all(&mut self, reason: Reason) -> Result<(), Error> {
        let segments: Vec<Segment> = self.segments.values().copied().collect();
        segments.into_iter().try_for_each(|segment| self.demote(segment, reason))
    }

    pub fn make_room(&mut self, needed: u64) -> Result<bool, Error> {
        let resident = || {
            self.segments.values().filter(|segment| matches!(segment.backing, Backing::Device(_)))
        };
        let total: u64 = resident().map(|segment| segment.body.len()).sum();
        match resident().max_by_key(|segment| segment.body.len()).copied() {
            Some(largest) if total >= needed => self.demote(largest, Reason::DeviceFull)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn demote(&mut self, segment: Segment, reason: Reason) -> Result<(), Error> {
        if segment.backing == Backing::Host {
            return Ok(());
        }
        let members: Vec<_> = self.members(segment).collect();
        if let Backing::Device(device) = segment.backing {
            let mirrored = members.iter().filter(|member| member.place != Place::Unexposed);
            let closed: Vec<_> =
                mirrored.flat_map(|member| self.open.gaps(member.pages())).collect();
            self.device.wait_for_program()?;
            self.download(&closed)?;
            self.device.release(device, segment.body.len())?;
            self.pages.unwatch(segment.span)?;
            // Plain host memory for now, which is how it stays if the next step fails.
            self.forget(segment.span);
            self.set_backing(segment, Backing::None);
            members.iter().for_each(|member| self.set_place(*member, Place::Unexposed));
        }
        self.device.map_host(segment.body)?;
        self.set_backing(segment, Backing::Host);
        self.free_in_slabs.withdraw(segment.span);
        members.iter().for_each(|member| self.set_place(*member, Place::Demoted));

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
