//! Links the two programs to sites, in whichever way the kernel has.

#![allow(unsafe_code)]

use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use aya::programs::{ProbeKind, UProbe};
use utpx_common::api::SYMBOLS;
use utpx_common::event::{DEPTH_SHIFT, EXIT, FORWARDER, Spec};

use super::{ENTRY_PROGRAM, Options, RETURN_PROGRAM, SESSION_PROGRAM, multi, plan};
use crate::files::Site;

pub(super) enum Programs {
    /// One program runs at both ends, and decides for each call whether it gets a return probe.
    Session(multi::Program),
    Multi {
        on_entry: multi::Program,
        on_return: multi::Program,
    },
    /// The programs are aya's.
    PerfEvents,
}

impl Programs {
    pub(super) fn load(ebpf: &mut Ebpf, perf_events: bool) -> Result<Self> {
        if !perf_events
            && let Ok(on_call) = multi::Program::load(ebpf, SESSION_PROGRAM)
            && on_call.is_usable()
        {
            return Ok(Self::Session(on_call));
        }
        // A failure that is not for want of multi-uprobe links is met again below.
        if !perf_events
            && let Ok(on_entry) = multi::Program::load(ebpf, ENTRY_PROGRAM)
            && on_entry.is_usable()
            && let Ok(on_return) = multi::Program::load(ebpf, RETURN_PROGRAM)
        {
            return Ok(Self::Multi { on_entry, on_return });
        }
        for name in [ENTRY_PROGRAM, RETURN_PROGRAM] {
            uprobe(ebpf, name)?.load()?;
        }
        Ok(Self::PerfEvents)
    }
}

/// Keeps probes attached.
#[expect(dead_code, reason = "held for what dropping them does")]
pub(super) enum Link {
    Multi(OwnedFd),
    PerfEvent(UProbeLink),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Moment {
    Entry,
    /// The kernel's return probe.
    Return,
    /// An ordinary probe inside a frame, which runs the program for returns.
    Exit,
}

pub(super) struct Linker {
    pub ebpf: Ebpf,
    pub programs: Programs,
    pub options: Options,
}

impl Linker {
    /// Links the sites that are `sampled`, or else the others.
    pub fn link_all(&mut self, path: &Path, sites: &[Site], sampled: bool) -> Result<Vec<Link>> {
        let (mut entries, mut returns, mut exits) = (Vec::new(), Vec::new(), Vec::new());
        for site in sites.iter().filter(|site| self.is_sampled(site) == sampled) {
            let cookie = site.symbol as u64 | if site.may_forward { FORWARDER } else { 0 };
            let size = site.frame.map_or(0, |(size, _)| u64::from(size));
            entries.push((site.entry.offset, cookie | size << DEPTH_SHIFT));
            match site.frame {
                _ if !self.has(site, Spec::RETURNS) => {}
                Some((_, exit)) => {
                    exits.push((exit.offset, cookie | EXIT | (size + 8) << DEPTH_SHIFT));
                }
                None => returns.push((site.entry.offset, cookie)),
            }
        }
        // Returns first, so that a call whose entry is counted is seen to its end.
        if let Programs::Session(_) = self.programs {
            return self.link(path, &[exits, entries].concat(), Moment::Entry);
        }
        let mut links = self.link(path, &returns, Moment::Return)?;
        links.extend(self.link(path, &exits, Moment::Exit)?);
        links.extend(self.link(path, &entries, Moment::Entry)?);
        Ok(links)
    }

    /// Makes the kernel put these sites' probes into the mappings that lack them. They stay when the
    /// new links, which record nothing, are closed.
    pub fn set_again(&mut self, path: &Path, sites: &[Site]) -> Result<Vec<Link>> {
        const NO_SYMBOL: u64 = u32::MAX as u64;
        let instructions = sites.iter().flat_map(Site::instructions);
        let probes: Vec<_> = instructions.map(|it| (it.offset, NO_SYMBOL)).collect();
        self.link(path, &probes, Moment::Entry)
    }

    pub fn is_sampled(&self, site: &Site) -> bool {
        self.options.samples && self.has(site, Spec::LAUNCH)
    }

    fn has(&self, site: &Site, flag: u32) -> bool {
        plan::spec(&SYMBOLS[site.symbol], &self.options).is_some_and(|it| it.has(flag))
    }

    /// Each probe is an offset and a cookie.
    fn link(&mut self, path: &Path, probes: &[(u64, u64)], moment: Moment) -> Result<Vec<Link>> {
        let pid = self.options.only_pid;
        match &self.programs {
            _ if probes.is_empty() => Ok(Vec::new()),
            Programs::Session(on_call) => {
                Ok(vec![Link::Multi(on_call.attach(path, probes, false, pid)?)])
            }
            Programs::Multi { on_entry, on_return } => {
                let program = if moment == Moment::Entry { on_entry } else { on_return };
                Ok(vec![Link::Multi(program.attach(
                    path,
                    probes,
                    moment == Moment::Return,
                    pid,
                )?)])
            }
            Programs::PerfEvents => {
                let name = if moment == Moment::Entry { ENTRY_PROGRAM } else { RETURN_PROGRAM };
                let mut program = uprobe(&mut self.ebpf, name)?;
                let mut at_exit;
                if moment == Moment::Exit {
                    let info = program.info()?;
                    // SAFETY: the program is a uprobe's, and the kernel has one type for both kinds.
                    at_exit =
                        unsafe { UProbe::from_program_info(info, name.into(), ProbeKind::Entry) }?;
                    program = &mut at_exit;
                }
                let pid = pid.and_then(NonZeroU32::new);
                let scope = pid.map_or(UProbeScope::AllProcesses, UProbeScope::OneProcess);
                let link = |&(offset, cookie): &(u64, u64)| {
                    let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) };
                    let id = program.attach(point, path, scope)?;
                    Ok(Link::PerfEvent(program.take_link(id)?))
                };
                probes.iter().map(link).collect()
            }
        }
    }
}

fn uprobe<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).context("the object lacks a program")?.try_into()?)
}
