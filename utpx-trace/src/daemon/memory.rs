//! The programs that have been judged, or have crashed under the agent.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utpx_model::verdict::{Assessment, Verdict};

use super::program::{Key, Program};

const MAX_PROGRAMS: usize = 10_000;
/// So that one user's rebuilds cannot push out everyone else's programs.
const MAX_OF_A_USER: usize = 1000;
const DAY: u64 = 24 * 3600;

/// The state file stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub program: Program,
    pub verdict: Verdict,
    pub evidence: Vec<String>,
    /// When it was last recalled, to within a day.
    pub used_unix_seconds: u64,
    /// How many of its runs in a row have failed under the agent.
    pub failures: u32,
    /// How it ended under the agent.
    pub crash: Option<String>,
}

#[derive(Default)]
pub struct Memory {
    records: BTreeMap<Key, Record>,
    has_changed: bool,
}

impl Memory {
    pub fn of(records: Vec<Record>) -> Self {
        let records = records.into_iter().map(|record| (record.program.key.clone(), record));
        Self { records: records.collect(), has_changed: false }
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// All records, if any has changed since the last call.
    pub fn take_changed(&mut self) -> Option<Vec<Record>> {
        std::mem::take(&mut self.has_changed).then(|| self.records().cloned().collect())
    }

    pub fn recall(&mut self, key: &Key) -> Option<Record> {
        let record = self.records.get_mut(key)?;
        if now().saturating_sub(record.used_unix_seconds) > DAY {
            (record.used_unix_seconds, self.has_changed) = (now(), true);
        }
        Some(record.clone())
    }

    /// A crash stays on record.
    pub fn remember(&mut self, program: &Program, assessment: &Assessment) {
        let known = self.recall(&program.key);
        if known
            .as_ref()
            .is_some_and(|it| (it.verdict, &it.program) == (assessment.verdict, program))
        {
            return;
        }
        let (verdict, evidence) = (assessment.verdict, assessment.evidence.clone());
        let (failures, crash) = known.map(|it| (it.failures, it.crash)).unwrap_or_default();
        let record = Record {
            program: program.clone(),
            verdict,
            evidence,
            used_unix_seconds: now(),
            failures,
            crash,
        };
        self.insert(record);
    }

    pub fn set_failures(&mut self, key: &Key, failures: u32) {
        if let Some(record) = self.records.get_mut(key).filter(|it| it.failures != failures) {
            (record.failures, self.has_changed) = (failures, true);
        }
    }

    /// Returns whether this is news.
    pub fn note_crash(&mut self, program: &Program, how: &str) -> bool {
        let record = self.recall(&program.key).unwrap_or_else(|| Record {
            program: program.clone(),
            verdict: Verdict::Unknown,
            evidence: Vec::new(),
            used_unix_seconds: now(),
            failures: 0,
            crash: None,
        });
        let is_news = record.crash.is_none();
        if is_news {
            self.insert(Record { crash: Some(how.into()), ..record });
        }
        is_news
    }

    /// What goes to make room is the least recently used, and a crash last of all.
    fn insert(&mut self, record: Record) {
        let key = record.program.key.clone();
        self.records.remove(&key);
        let is_crowding =
            self.records.keys().filter(|it| it.uid == key.uid).count() >= MAX_OF_A_USER;
        if is_crowding || self.records.len() >= MAX_PROGRAMS {
            let others =
                self.records.values().filter(|it| !is_crowding || it.program.key.uid == key.uid);
            let oldest = others.min_by_key(|it| (it.crash.is_some(), it.used_unix_seconds));
            oldest.map(|it| it.program.key.clone()).and_then(|key| self.records.remove(&key));
        }
        self.records.insert(key, record);
        self.has_changed = true;
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(uid: u32, build: usize) -> Program {
        Program {
            key: Key { uid, build_id: build.to_string(), script: None },
            executable: "/a".into(),
        }
    }

    #[test]
    fn a_users_many_builds_push_out_neither_a_crash_nor_another_users_program() {
        let assessment =
            Assessment { verdict: Verdict::Mirror, evidence: Vec::new(), command: None };
        let mut memory = Memory::default();
        memory.remember(&program(1, 0), &assessment);
        assert!(memory.note_crash(&program(2, 0), "SIGSEGV"));
        (0..MAX_OF_A_USER + 50).for_each(|build| memory.remember(&program(2, build), &assessment));
        assert_eq!(memory.take_changed().unwrap().len(), 1 + MAX_OF_A_USER);
        assert_eq!(memory.recall(&program(2, 0).key).unwrap().crash.unwrap(), "SIGSEGV");
        memory.remember(&program(1, 0), &assessment);
        assert_eq!(memory.take_changed(), None);
    }
}
