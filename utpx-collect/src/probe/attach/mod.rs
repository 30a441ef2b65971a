//! Puts the probes into libraries, once for each file.

mod check;

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use utpx_common::api::SYMBOLS;
use utpx_linux::{clock, procfs};

use super::links::{Link, Linker, Programs};
use super::loaded::Loaded;
use super::{plan, successor};
use crate::discover::Library;
use crate::files::{Reader, Site};

/// Any user can make files with a GPU library's name and exports.
const MAX_LIBRARIES: usize = 256;

/// A probed file. It stays so for at least as long as a clone of this is held.
#[derive(Clone)]
pub struct Probed(Rc<u64>);

impl Probed {
    /// When the last probe was in.
    pub fn since(&self) -> u64 {
        *self.0
    }

    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

struct Attached {
    library: Library,
    sites: Vec<Site>,
    /// Those that have probes, some at their spare instruction.
    linked: Vec<Site>,
    /// The others, each with a process that has other code there.
    blocked: Vec<(Site, u32)>,
    probed: Probed,
    last_needed: Instant,
    watch: Option<WatchDescriptor>,
    links: Vec<Link>,
    /// Those of the launch functions, if they are sampled.
    launch_links: Vec<Link>,
}

pub struct Attacher {
    linker: Linker,
    attached: Vec<Attached>,
    probes_launches: bool,
    /// Tells of writes to the probed files.
    writes: Option<Inotify>,
    /// The threads that are taking probes out.
    leaving: Vec<JoinHandle<()>>,
}

impl Attacher {
    pub(super) fn new(linker: Linker) -> Self {
        Self {
            linker,
            attached: Vec::new(),
            probes_launches: true,
            writes: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok(),
            leaving: Vec::new(),
        }
    }

    pub fn has_multi_links(&self) -> bool {
        !matches!(self.linker.programs, Programs::PerfEvents)
    }

    pub fn has_sessions(&self) -> bool {
        matches!(self.linker.programs, Programs::Session(_))
    }

    pub fn libraries(&self) -> usize {
        self.attached.len()
    }

    pub fn probes_launches(&self) -> bool {
        self.probes_launches
    }

    /// Changes nothing unless the options say that launches are sampled.
    pub fn probe_launches(&mut self, is_wanted: bool) {
        if std::mem::replace(&mut self.probes_launches, is_wanted) == is_wanted {
            return;
        }
        for index in 0..self.attached.len() {
            let Attached { library, linked, launch_links, .. } = &mut self.attached[index];
            let (path, sites) = (library.file.path(), linked.clone());
            let links = std::mem::take(launch_links);
            if is_wanted {
                self.await_leaving();
                // A file that its owner has cut short takes no probes, and runs no code either.
                self.attached[index].launch_links =
                    self.linker.link_all(&path, &sites, true).unwrap_or_default();
            } else {
                self.leave(links);
            }
        }
    }

    /// Probes the library unless that is done.
    pub fn attach(&mut self, library: Library, reader: &mut Reader) -> Result<Probed> {
        let is_it = |known: &Attached| reader.is_same(&library.file, &known.library.file);
        let known = self.attached.iter().position(is_it);
        if let Some(index) = known
            && self.attached[index].library.file.key.version == library.file.key.version
        {
            let mut known = self.attached.swap_remove(index);
            let has_ended = |(_, pid): &mut (Site, u32)| !procfs::is_running(*pid);
            let freed: Vec<_> = known.blocked.extract_if(.., has_ended).map(|it| it.0).collect();
            let outcome = self.link(&mut known, &freed, reader).map(|()| known.probed.clone());
            self.attached.push(Attached { last_needed: Instant::now(), ..known });
            return outcome;
        }
        let options = self.linker.options;
        let spec = |site: &Site| plan::spec(SYMBOLS.get(site.symbol)?, &options);
        let sites = reader.sites(&library.file, library.vendor).map(|mut sites| {
            sites.retain(|site| spec(site).is_some());
            sites
        });
        // A file that was only touched keeps its probes, which processes may be relying on. In one
        // that was rewritten they would lie in the middle of instructions.
        if let Some(known) = known.map(|index| self.attached.swap_remove(index))
            && sites.as_ref().is_ok_and(|sites| *sites == known.sites)
        {
            let probed = known.probed.clone();
            self.attached.push(Attached { library, last_needed: Instant::now(), ..known });
            return Ok(probed);
        }
        let sites = sites?;
        ensure!(
            self.attached.len() < MAX_LIBRARIES,
            "{MAX_LIBRARIES} GPU libraries are probed already; end the programs that use the others"
        );
        let mut new = Attached {
            library,
            sites: sites.clone(),
            linked: Vec::new(),
            blocked: Vec::new(),
            probed: Probed(0.into()),
            last_needed: Instant::now(),
            watch: None,
            links: Vec::new(),
            launch_links: Vec::new(),
        };
        self.link(&mut new, &sites, reader)?;
        let path = new.library.file.path();
        let watch =
            self.writes.as_ref().and_then(|it| it.add_watch(&path, AddWatchFlags::IN_MODIFY).ok());
        let (probed, last_needed) = (Probed(clock::now().into()), Instant::now());
        self.attached.push(Attached { probed: probed.clone(), last_needed, watch, ..new });
        Ok(probed)
    }

    /// Probes these sites, but for those where a process that the probes reach has other code.
    fn link(&mut self, to: &mut Attached, sites: &[Site], reader: &mut Reader) -> Result<()> {
        if sites.is_empty() {
            return Ok(());
        }
        self.await_leaving();
        let only_pid = self.linker.options.only_pid;
        let pids = only_pid.map_or_else(procfs::all_pids, |pid| vec![pid]);
        let users: Vec<_> =
            pids.into_iter().filter_map(|pid| Loaded::find(pid, &to.library, reader)).collect();
        let blocker = |site: &Site| users.iter().find(|it| it.is_changed(site));
        let mut clear = Vec::new();
        for site in sites {
            let Some(user) = blocker(site) else {
                clear.push(*site);
                continue;
            };
            // One after the first would keep the agent out of every process that starts later.
            let spare = site.spare.filter(|it| only_pid.is_some() || it.offset < site.entry.offset);
            match spare.map(|entry| Site { entry, ..*site }).filter(|it| blocker(it).is_none()) {
                Some(moved) => clear.push(moved),
                None => to.blocked.push((*site, user.pid)),
            }
        }
        let path = to.library.file.path();
        to.links.extend(self.linker.link_all(&path, &clear, false)?);
        if self.probes_launches {
            to.launch_links.extend(self.linker.link_all(&path, &clear, true)?);
        }
        to.linked.extend(clear);
        Ok(())
    }

    /// A probed file with this inode number.
    pub fn find(&mut self, inode: u64) -> Option<Probed> {
        let known = self.attached.iter_mut().find(|known| known.library.file.inode() == inode)?;
        known.last_needed = Instant::now();
        Some(known.probed.clone())
    }

    /// Takes the probes out of the files that nobody has held for `grace`, and closes the files.
    pub fn let_go(&mut self, grace: Duration) {
        self.leaving.retain(|thread| !thread.is_finished());
        let is_unused = |known: &mut Attached| {
            if Rc::strong_count(&known.probed.0) > 1 {
                known.last_needed = Instant::now();
            }
            known.last_needed.elapsed() > grace
        };
        for known in self.attached.extract_if(.., is_unused).collect::<Vec<_>>() {
            self.close(known);
        }
    }

    /// It can be read when [`Self::drop_written`] has work.
    pub fn writes(&self) -> Option<BorrowedFd<'_>> {
        self.writes.as_ref().map(AsFd::as_fd)
    }

    /// Takes the probes out of the files that have been written to. They would lie in the middle of
    /// the new code, in any process that loaded it.
    pub fn drop_written(&mut self) -> Vec<Probed> {
        let events = self.writes.as_ref().and_then(|it| it.read_events().ok()).unwrap_or_default();
        let is_written =
            |known: &mut Attached| events.iter().any(|event| Some(event.wd) == known.watch);
        let written: Vec<_> = self.attached.extract_if(.., is_written).collect();
        written.into_iter().map(|known| self.close(known)).collect()
    }

    fn close(&mut self, mut known: Attached) -> Probed {
        if let Some((writes, watch)) = self.writes.as_ref().zip(known.watch) {
            let _ = writes.rm_watch(watch);
        }
        known.links.append(&mut known.launch_links);
        // Each waits for the kernel, and all must come out at once.
        match self.has_multi_links() {
            true => known.links.into_iter().for_each(|link| self.leave(vec![link])),
            false => self.leave(known.links),
        }
        known.probed
    }

    /// Closing takes long. If there can be no thread, it happens here.
    fn leave(&mut self, links: Vec<Link>) {
        let thread = thread::Builder::new().spawn(move || drop(links));
        self.leaving.extend(thread.ok());
    }

    /// A file's old probes would count each call a second time, or keep its old instructions.
    fn await_leaving(&mut self) {
        self.leaving.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Drop for Attacher {
    fn drop(&mut self) {
        let links: usize =
            self.attached.iter().map(|known| known.links.len() + known.launch_links.len()).sum();
        if links > 2 || !self.leaving.is_empty() {
            successor::close_in_background(|| self.attached.clear());
        }
    }
}
