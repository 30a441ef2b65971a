//! Whether the probes work in a process, where other tools patch the same code.
//!
//! Such a tool makes the code writable for a moment, so the kernel tells of that region again.

use std::collections::BTreeSet;
use std::slice;

use anyhow::{Result, ensure};
use utpx_common::api::SYMBOLS;
use utpx_linux::procfs::Region;
use utpx_model::text;

use super::{Attacher, Probed};
use crate::files::{Reader, Site};
use crate::probe::loaded::Loaded;

impl Attacher {
    /// Sets the probes that this region of the process lacks. Fails if a function is left without.
    pub fn check(
        &mut self,
        probed: &Probed,
        (pid, region): (u32, &Region),
        reader: &mut Reader,
    ) -> Result<()> {
        let Some(index) = self.attached.iter().position(|it| it.probed.is(probed)) else {
            return Ok(());
        };
        let (changed, lacking) = self.faults(index, pid, region, reader);
        let known = &mut self.attached[index];
        // These would be probed anew with the next sample.
        let is_unsafe = |site: &mut Site| self.linker.is_sampled(site) && changed.contains(site);
        known.blocked.extend(known.linked.extract_if(.., is_unsafe).map(|site| (site, pid)));

        let lost = changed.iter().map(|site| (site, pid));
        let lost = lost.chain(known.blocked.iter().map(|(site, pid)| (site, *pid)));
        let (lost, pids): (Vec<&Site>, BTreeSet<_>) =
            lost.map(|(site, pid)| (site, pid.to_string())).unzip();
        let path = || text::plain(region.path.as_os_str().as_encoded_bytes());
        ensure!(
            lost.is_empty(),
            "cannot probe {} in {}: another tool has changed that code in pid {}; turn off its \
             hooks to see those calls",
            names(lost),
            path(),
            Vec::from_iter(pids).join(", ")
        );
        ensure!(
            lacking.is_empty(),
            "cannot probe {} in {} for as long as pid {pid} keeps that code writable; attach after \
             the tool that patches it has finished",
            names(&lacking),
            path()
        );
        Ok(())
    }

    /// The region's sites that have other code, and those that take no probe.
    fn faults(
        &mut self,
        index: usize,
        pid: u32,
        region: &Region,
        reader: &mut Reader,
    ) -> (Vec<Site>, Vec<Site>) {
        let known = &self.attached[index];
        let Some(told) = Loaded::new(pid, slice::from_ref(region)) else {
            return Default::default();
        };
        let is_due = |site: &Site| self.probes_launches || !self.linker.is_sampled(site);
        let mut suspects = known.linked.clone();
        suspects.retain(|site| told.is_changed(site) || (is_due(site) && told.lacks_probe(site)));
        // The region may have been unmapped since, so a finding needs a second look.
        let Some(loaded) = suspects.first().and_then(|_| Loaded::find(pid, &known.library, reader))
        else {
            return Default::default();
        };
        let (changed, mut lacking): (Vec<_>, Vec<_>) =
            suspects.into_iter().partition(|site| loaded.is_changed(site));
        lacking.retain(|site| loaded.lacks_probe(site));

        // The kernel passes over writable code, and does not come back to it. One site shows whether
        // it is still writable.
        let path = known.library.file.path();
        let (first, rest) = lacking.split_at(lacking.len().min(1));
        for sites in [first, rest].into_iter().filter(|it| !it.is_empty()) {
            let links = self.linker.set_again(&path, sites).unwrap_or_default();
            self.leave(links);
            if loaded.lacks_probe(&sites[0]) {
                break;
            }
        }
        lacking.retain(|site| loaded.lacks_probe(site));
        (changed, lacking)
    }

    /// What to tell the user, if the region is UCX's and the probes keep its hooks out.
    pub fn ucx_warning(&self, pid: u32, region: &Region, reader: &mut Reader) -> Option<String> {
        region.path.file_name()?.as_encoded_bytes().strip_prefix(b"libucm_cuda")?;
        let is_hindered = self.attached.iter().any(|known| {
            Loaded::find(pid, &known.library, reader).is_some_and(|loaded| {
                known.linked.iter().any(|site| loaded.hinders_ucx(site, region.range.start))
            })
        });
        is_hindered.then(|| {
            format!(
                "UCX cannot hook this driver in pid {pid} while it is probed; attach with --pid \
                 once UCX has started, or run the job with UCX_MEM_CUDA_HOOK_MODE=reloc"
            )
        })
    }
}

fn names<'a>(sites: impl IntoIterator<Item = &'a Site>) -> String {
    let names: BTreeSet<_> = sites.into_iter().map(|site| SYMBOLS[site.symbol].name).collect();
    Vec::from_iter(names).join(", ")
}
