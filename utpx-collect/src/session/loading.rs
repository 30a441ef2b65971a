//! Which files are probed: the GPU libraries that the trace's processes map.

use std::time::{Duration, Instant};
use std::{iter, slice};

use anyhow::{Context, Result};
use utpx_common::api::Vendor;
use utpx_linux::procfs;
use utpx_linux::procfs::Region;
use utpx_model::journal::Listener;
use utpx_model::text;

use super::{Reach, Session};
use crate::discover::{self, Gate, Hold, Library, Role, StatusBlock, address_space};
use crate::probe::Probed;

/// How far up the family tree a process that is gone is traced, to tell its cgroup.
const MAX_ANCESTORS: usize = 16;
/// When a process ends, its other threads may outlast the first by this long.
const STRAGGLING: Duration = Duration::from_millis(200);

impl<L: Listener> Session<L> {
    /// Holds the family's root, and its descendants, in each `open` of a GPU library until it is
    /// probed. Where that cannot be done, a library that is probed late is reported as such.
    pub fn hold_loads(&mut self, root: u32) {
        self.gate = Gate::install(root, self.reader.pid(), self.catalog.files()).ok();
    }

    /// Probes the installed libraries, so that no call to them is missed where nothing is held.
    pub fn foresee(&mut self) {
        for library in discover::installed() {
            // If it is ever loaded, the failure is met again and reported.
            self.foreseen.extend(self.attacher.attach(library, &mut self.reader).ok());
        }
    }

    /// Takes in every process that has a GPU library already.
    pub fn join_all(&mut self) {
        for pid in procfs::all_pids() {
            if self.family.get(pid).is_some_and(|member| !member.libraries.is_empty()) {
                continue;
            }
            let regions = procfs::regions(pid).unwrap_or_default();
            if self.may_have_gpu_code(pid, &regions) {
                if !self.family.has(pid) {
                    // It may have ended before the notices began.
                    self.family.add(pid, procfs::name(pid), None, 0).may_have_ended = true;
                }
                self.join_or_note(pid, &regions);
            }
        }
    }

    /// Probes the libraries that a member mapped before it was traced.
    pub fn join(&mut self, pid: u32, regions: &[Region]) -> Result<()> {
        let results: Vec<_> = regions.iter().map(|region| self.mapped(pid, region, 0)).collect();
        if let Some(member) = self.family.get(pid).filter(|member| member.is_known()) {
            for vendor in member.facts().vendors.clone() {
                member.seek_gpus(vendor.0, self.journal.aggregator().header());
            }
            self.describe(pid);
        }
        results.into_iter().collect()
    }

    pub(super) fn join_or_note(&mut self, pid: u32, regions: &[Region]) {
        if let Err(error) = self.join(pid, regions) {
            self.note(format!("{error:#}"));
        }
    }

    pub fn may_have_gpu_code(&mut self, pid: u32, regions: &[Region]) -> bool {
        self.catalog.may_have_gpu_code(pid, regions, &mut self.reader)
    }

    pub fn probed_libraries(&self) -> usize {
        self.attacher.libraries()
    }

    /// Whether the probes in launch functions can come and go quickly enough.
    pub fn can_sample(&self) -> bool {
        self.options.samples && self.attacher.has_multi_links()
    }

    /// Puts the probes into the launch functions, or takes them out.
    pub fn probe_launches(&mut self, is_wanted: bool) {
        for pid in self.family.pids_where(|it| !is_wanted && it.is_known() && !it.facts().sampled) {
            if let Some(member) = self.family.get(pid) {
                member.facts_mut().sampled = true;
            }
            self.describe(pid);
        }
        self.attacher.probe_launches(is_wanted);
    }

    /// A file that is rewritten in place loses its probes, and its processes get new ones if it is
    /// still a library.
    pub(super) fn mind_writes(&mut self) {
        for probed in self.attacher.drop_written() {
            for pid in self.family.pids_where(|it| it.libraries.iter().any(|it| it.is(&probed))) {
                if let Some(member) = self.family.get(pid) {
                    member.libraries.retain(|it| !it.is(&probed));
                }
                self.join_or_note(pid, &procfs::regions(pid).unwrap_or_default());
            }
        }
    }

    /// Perf events that are confined to a process end with its first thread.
    pub(super) fn mind_first_thread(&mut self) {
        if let Some(pid) = self.options.only_pid.filter(|_| !self.attacher.has_multi_links())
            && !super::can_probe_alone(pid)
            && self.leaderless_since.get_or_insert_with(Instant::now).elapsed() > STRAGGLING
            && let Some(member) = self.family.get(pid).filter(|it| !it.facts().unprobed_library)
        {
            member.facts_mut().unprobed_library = true;
            self.describe(pid);
            self.note(format!(
                "the first thread of pid {pid} has ended, and its probes with it; attach again"
            ));
        }
    }

    /// The GPU libraries that are being opened. Any other open goes on.
    pub(super) fn take_held(&mut self) -> Vec<(Library, Hold)> {
        let held: Vec<_> = iter::from_fn(|| self.gate.as_ref()?.next_held()).collect();
        let libraries = held.into_iter().filter_map(|(file, path, hold)| {
            let vendor = self.catalog.of_file(&file, &path, &mut self.reader)?;
            Some((Library { file, vendor, path }, hold))
        });
        libraries.collect()
    }

    /// Each open goes on once its library is probed.
    pub(super) fn admit(&mut self, held: Vec<(Library, Hold)>) {
        for (library, hold) in held {
            if let Some(member) = self.family.get(hold.pid()) {
                member.identify();
            }
            // Not every open is a load. If this one is, the failure is met again and reported.
            let _ = self.attacher.attach(library, &mut self.reader);
        }
    }

    /// A member could run the region's code from `time` on.
    pub(super) fn mapped(&mut self, pid: u32, region: &Region, time: u64) -> Result<()> {
        if let Some(warning) = self.attacher.ucx_warning(pid, region, &mut self.reader) {
            self.note(warning);
        }
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        member.map(region);
        if Role::of_region(region) == Some(Role::Agent) {
            member.facts_mut().has_agent = true;
        }
        if StatusBlock::is_named(&region.path) {
            member.status_block =
                StatusBlock::open(procfs::live_thread(pid)).or(member.status_block.take());
            // Whatever its file is called.
            let has_status = member.status_block.is_some();
            member.facts_mut().has_agent |= has_status;
        }
        if !self.may_have_gpu_code(pid, slice::from_ref(region)) {
            return Ok(());
        }
        let is_inside = self.is_inside(pid);
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        member.is_outside = !is_inside;
        let vendor = is_inside.then(|| self.catalog.of_region(pid, region, &mut self.reader));
        let Some(vendor) = vendor.flatten() else { return Ok(()) };
        member.note_vendor(vendor);
        member.facts_mut().sampled |= !self.attacher.probes_launches();
        if member.libraries.is_empty() {
            member.identify();
        }
        let probed = self.probe(pid, region, vendor);
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        member.note_probing(
            time,
            member.renewed.max(probed.as_ref().map_or(u64::MAX, Probed::since)),
        );
        let path = || text::plain(region.path.as_os_str().as_encoded_bytes());
        let probed = probed.with_context(|| format!("cannot probe {}", path()))?;
        let checked = self.attacher.check(&probed, (pid, region), &mut self.reader);
        if !member.libraries.iter().any(|known| known.is(&probed)) {
            member.libraries.push(probed);
        }
        member.libraries_seen = Some(Instant::now());
        if let Err(error) = checked {
            member.facts_mut().unprobed_library = true;
            self.note(error.to_string());
        }
        Ok(())
    }

    /// Takes in processes that have moved into the cgroup, and lets go of libraries that are no
    /// longer mapped. `has_gap` says that notices of loads may have been lost.
    pub(super) fn review_libraries(&mut self, keep: Duration, has_gap: bool) {
        if has_gap {
            self.join_all();
        }
        for pid in self.family.pids_where(|member| member.is_outside) {
            if self.is_inside(pid) {
                self.join_or_note(pid, &procfs::regions(pid).unwrap_or_default());
            }
        }
        // No notice tells of a `dlclose`.
        let is_due = |seen: Option<Instant>| seen.is_none_or(|seen| seen.elapsed() > keep);
        for pid in
            self.family.pids_where(|it| !it.libraries.is_empty() && is_due(it.libraries_seen))
        {
            let regions = procfs::regions(pid).unwrap_or_default();
            let has_gpu_code = self.may_have_gpu_code(pid, &regions);
            let Some(member) = self.family.get(pid) else { continue };
            member.libraries_seen = Some(Instant::now());
            // One that is ending shows no regions at all.
            if !regions.is_empty() && !has_gpu_code {
                member.libraries.clear();
            }
        }
        self.attacher.let_go(keep);
    }

    /// For a process that is gone, its nearest ancestor answers.
    fn is_inside(&mut self, pid: u32) -> bool {
        let Reach::Machine { cgroup: Some(cgroup), .. } = &self.reach else { return true };
        if self.maps.is_recording(pid).unwrap_or(false) {
            return true;
        }
        let line = iter::successors(Some(pid), |&pid| self.family.get(pid)?.parent);
        line.take(MAX_ANCESTORS).find_map(|pid| cgroup.holds(pid)).unwrap_or(false)
    }

    fn probe(&mut self, pid: u32, region: &Region, vendor: Vendor) -> Result<Probed> {
        match address_space::locate(pid, &region.range, &region.path, region.inode) {
            Some(file) => {
                let library = Library { file, vendor, path: region.path.clone() };
                self.attacher.attach(library, &mut self.reader)
            }
            // The mapping is gone, and so is the file's name.
            None => self.attacher.find(region.inode).context("it is gone, with its process"),
        }
    }
}
