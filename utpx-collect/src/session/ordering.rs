//! Merges the kernel's notices and the probes' records, and applies them in the order of their
//! times. Nothing is applied while something earlier may still be unread.

use anyhow::Result;
use utpx_linux::clock;
use utpx_linux::lifecycle::{Change, Notice};
use utpx_model::journal::Listener;

use super::Session;
use crate::probe::Record;

pub(super) enum Happening {
    Notice(Notice),
    Record(Record),
}

impl Happening {
    fn time(&self) -> u64 {
        match self {
            Self::Notice(Notice { time, .. }) | Self::Record(Record { time, .. }) => *time,
        }
    }
}

impl<L: Listener> Session<L> {
    /// Applies all that has happened until now.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let now = clock::now();
        self.advance(now)?;
        while self.is_behind {
            self.advance(now)?;
        }
        Ok(())
    }

    /// Applies what happened before `time`, or as much of it as one drain takes.
    pub(super) fn advance(&mut self, time: u64) -> Result<()> {
        // Gathered first, so that whatever led to them is among what is applied below.
        let doubts = self.doubts()?;
        let time = if doubts.is_empty() { time } else { clock::now() };
        self.backlog.extend(self.lifecycle.drain().into_iter().map(Happening::Notice));
        let (records, now) = self.ring.drain(time);
        (self.is_behind, self.now) = (now != time, self.now.max(now));
        self.backlog.extend(records.into_iter().map(Happening::Record));
        self.backlog.sort_by_key(Happening::time);
        let later = self.backlog.split_off(self.backlog.partition_point(|it| it.time() <= now));
        let due = std::mem::replace(&mut self.backlog, later);
        self.is_quiet = due.is_empty() && self.backlog.is_empty();
        self.reach_now(!due.is_empty())?;
        self.maps.forget_scan();
        self.last_forks.clear();
        for happening in due.iter().chain(&self.backlog) {
            if let Happening::Notice(Notice { pid, time, change: Change::Forked { .. } }) =
                happening
            {
                self.last_forks.insert(*pid, time.saturating_sub(self.began));
            }
        }
        for happening in due {
            match happening {
                Happening::Notice(notice) => self.apply_notice(notice)?,
                Happening::Record(record) => self.apply_record(record)?,
            }
        }
        if self.is_behind { Ok(()) } else { self.resolve(doubts) }
    }
}
