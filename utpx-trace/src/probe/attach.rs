//! Puts the probes into libraries, once for each file.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use utpx_common::api::SYMBOLS;
use utpx_common::event::Spec;

use super::{ENTRY_PROGRAM, Options, RETURN_PROGRAM, multi, plan, successor};
use crate::discover::{FileId, Library, Site};

pub(super) enum Programs {
    Multi {
        on_entry: multi::Program,
        on_return: multi::Program,
    },
    /// The programs are aya's.
    PerfEvents,
}

impl Programs {
    pub(super) fn load(ebpf: &mut Ebpf, perf_events: bool) -> Result<Self> {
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
enum Link {
    Multi(OwnedFd),
    PerfEvent(UProbeLink),
}

struct Attached {
    library: Library,
    sites: Vec<Site>,
    /// When the last probe was in.
    since: u64,
    _links: Vec<Link>,
}

pub struct Attacher {
    ebpf: Ebpf,
    programs: Programs,
    options: Options,
    attached: HashMap<FileId, Attached>,
}

impl Attacher {
    pub(super) fn new(ebpf: Ebpf, programs: Programs, options: Options) -> Self {
        Self { ebpf, programs, options, attached: HashMap::new() }
    }

    /// Probes the library unless that is done. Returns the time from which it has been probed.
    pub fn attach(&mut self, library: Library) -> Result<u64> {
        if let Some(known) = self.attached.get(&library.id)
            && known.library.version == library.version
        {
            return Ok(known.since);
        }
        let spec = |site: &Site| plan::spec(&SYMBOLS[site.symbol], self.options.returns);
        let sites = library.sites().map(|mut sites| {
            sites.retain(|site| spec(site).is_some());
            sites
        });
        // A file that was only touched keeps its probes, which processes may be relying on. In one
        // that was rewritten they would lie in the middle of instructions.
        if let Some(known) = self.attached.remove(&library.id)
            && sites.as_ref().is_ok_and(|sites| *sites == known.sites)
        {
            let since = known.since;
            self.attached.insert(library.id, Attached { library, ..known });
            return Ok(since);
        }

        let sites = sites?;
        let mut returns = sites.clone();
        returns.retain(|site| spec(site).is_some_and(|spec| spec.has(Spec::RETURNS)));

        // Returns first, so that a call whose entry is counted is seen to its end.
        let mut links = self.link(&library.path(), &returns, true)?;
        links.extend(self.link(&library.path(), &sites, false)?);
        let since = super::now();
        self.attached.insert(library.id, Attached { library, sites, since, _links: links });
        Ok(since)
    }

    /// The time from which a file with this inode number has been probed.
    pub fn since(&self, inode: u64) -> Option<u64> {
        self.attached.iter().find(|(id, _)| id.inode == inode).map(|(_, known)| known.since)
    }

    fn link(&mut self, path: &Path, sites: &[Site], at_return: bool) -> Result<Vec<Link>> {
        let pid = self.options.only_pid;
        match &self.programs {
            _ if sites.is_empty() => Ok(Vec::new()),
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
                    let cookie = Some(site.symbol as u64);
                    let point = UProbeAttachPoint { location: site.offset.into(), cookie };
                    let id = program.attach(point, path, scope)?;
                    Ok(Link::PerfEvent(program.take_link(id)?))
                };
                sites.iter().map(link).collect()
            }
        }
    }
}

impl Drop for Attacher {
    fn drop(&mut self) {
        if matches!(self.programs, Programs::PerfEvents) && !self.attached.is_empty() {
            successor::close_in_background(|| self.attached.clear());
        }
    }
}

fn uprobe<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).context("the object lacks a program")?.try_into()?)
}
