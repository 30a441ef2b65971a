//! Links the two programs to sites, in whichever way the kernel has.

use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use utpx_common::api::SYMBOLS;
use utpx_common::event::Spec;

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

pub(super) struct Linker {
    pub ebpf: Ebpf,
    pub programs: Programs,
    pub options: Options,
}

impl Linker {
    /// Links the sites that are `sampled`, or else the others.
    pub fn link_all(&mut self, path: &Path, sites: &[Site], sampled: bool) -> Result<Vec<Link>> {
        let options = self.options;
        let has = |site: &Site, flag| {
            plan::spec(&SYMBOLS[site.symbol], &options).is_some_and(|it| it.has(flag))
        };
        let mut entries = sites.to_vec();
        entries.retain(|site| (options.samples && has(site, Spec::LAUNCH)) == sampled);
        let returns: Vec<_> =
            entries.iter().copied().filter(|site| has(site, Spec::RETURNS)).collect();
        // Returns first, so that a call whose entry is counted is seen to its end.
        let mut links = self.link(path, &returns, true)?;
        links.extend(self.link(path, &entries, false)?);
        Ok(links)
    }

    fn link(&mut self, path: &Path, sites: &[Site], at_return: bool) -> Result<Vec<Link>> {
        let pid = self.options.only_pid;
        match &self.programs {
            _ if sites.is_empty() => Ok(Vec::new()),
            Programs::Session(_) if at_return => Ok(Vec::new()),
            Programs::Session(on_call) => {
                Ok(vec![Link::Multi(on_call.attach(path, sites, false, pid)?)])
            }
            Programs::Multi { on_entry, on_return } => {
                let program = if at_return { on_return } else { on_entry };
                Ok(vec![Link::Multi(program.attach(path, sites, at_return, pid)?)])
            }
            Programs::PerfEvents => {
                let name = if at_return { RETURN_PROGRAM } else { ENTRY_PROGRAM };
                let program = uprobe(&mut self.ebpf, name)?;
                let pid = pid.and_then(NonZeroU32::new);
                let scope = pid.map_or(UProbeScope::AllProcesses, UProbeScope::OneProcess);
                let link = |site: &Site| {
                    let cookie = Some(site.cookie());
                    let point = UProbeAttachPoint { location: site.offset.into(), cookie };
                    let id = program.attach(point, path, scope)?;
                    Ok(Link::PerfEvent(program.take_link(id)?))
                };
                sites.iter().map(link).collect()
            }
        }
    }
}

fn uprobe<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).context("the object lacks a program")?.try_into()?)
}
