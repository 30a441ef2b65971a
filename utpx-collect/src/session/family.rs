//! The processes that a trace follows.

use std::collections::HashMap;

use utpx_linux::procfs;
use utpx_model::text::Raw;

use super::member::Member;

/// More generations than any real family has; `/proc` can show a cycle while pids are reused.
const MAX_ANCESTORS: usize = 1000;

#[derive(Default)]
pub struct Family {
    members: HashMap<u32, Member>,
    started: u64,
}

impl Family {
    /// The pid must be free. `threads` is `None` unless notices tell of them all.
    pub fn add(
        &mut self,
        pid: u32,
        name: Vec<u8>,
        threads: Option<u32>,
        started: u64,
    ) -> &mut Member {
        self.started += 1;
        let member = Member::new(self.started, pid, Raw::new(name), threads, started);
        self.members.entry(pid).insert_entry(member).into_mut()
    }

    /// `started` is on the trace's clock, and `time` is the same moment on the kernel's.
    pub fn fork(&mut self, pid: u32, parent: u32, started: u64, time: u64) {
        self.started += 1;
        let mut child = Member::new(self.started, pid, Raw::default(), Some(1), started);
        child.parent = Some(parent);
        if let Some(parent) = self.members.get(&parent) {
            child.inherit(parent, time);
        }
        self.members.insert(pid, child);
    }

    pub fn get(&mut self, pid: u32) -> Option<&mut Member> {
        self.members.get_mut(&pid)
    }

    pub fn has(&self, pid: u32) -> bool {
        self.members.contains_key(&pid)
    }

    /// After notices were lost, no count of threads can be trusted.
    pub fn forget_threads(&mut self) {
        for member in self.members.values_mut() {
            (member.threads, member.may_have_ended) = (None, true);
        }
    }

    pub fn remove(&mut self, pid: u32) -> Option<Member> {
        self.members.remove(&pid)
    }

    pub fn members(&self) -> impl Iterator<Item = (u32, &Member)> {
        self.members.iter().map(|(pid, member)| (*pid, member))
    }

    pub fn pids(&self) -> Vec<u32> {
        self.members.keys().copied().collect()
    }

    pub fn pids_where(&self, is_wanted: impl Fn(&Member) -> bool) -> Vec<u32> {
        self.members().filter(|(_, member)| is_wanted(member)).map(|(pid, _)| pid).collect()
    }

    /// Whether `/proc` shows a member, or the tracer, among the process's ancestors.
    pub fn is_ancestor_of(&self, pid: u32) -> bool {
        let ancestors = std::iter::successors(procfs::parent(pid), |&pid| procfs::parent(pid));
        let is_ours = |pid| pid == std::process::id() || self.members.contains_key(&pid);
        ancestors.take(MAX_ANCESTORS).any(is_ours)
    }
}
