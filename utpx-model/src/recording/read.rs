//! Reads a recording back into a journal.

use std::io::{self, Read};

use anyhow::{Result, bail, ensure};

use super::recount::Recount;
use super::{MAGIC, MAX_RECORD_LEN, VERSION};
use crate::journal::{Journal, Listener};
use crate::recorded::{Entry, TraceHeader};
use crate::report::Condition;

pub struct Recording<R> {
    records: Records<R>,
    header: TraceHeader,
}

struct Records<R> {
    input: R,
    buffer: Vec<u8>,
    condition: Condition,
}

impl<R: Read> Recording<R> {
    pub fn open(input: R) -> Result<Self> {
        let mut records = Records { input, buffer: Vec::new(), condition: Condition::default() };
        let is_whole = records.fill(MAGIC.len() as u32 + 4)?;
        ensure!(
            MAGIC.starts_with(&records.buffer[..records.buffer.len().min(MAGIC.len())]),
            "it is not a recording; make one with `sudo utpx-trace --record FILE`"
        );
        if let Some(version) = records.buffer.last_chunk().copied().map(u32::from_le_bytes)
            && is_whole
            && version != VERSION
        {
            bail!(
                "its format is version {version}, and this utpx-trace reads {VERSION}; upgrade it"
            );
        }
        match records.next()? {
            Some(Entry::Header(header)) => Ok(Self { records, header }),
            _ => bail!("it has no whole first record, so nothing was recorded; record again"),
        }
    }

    pub fn replay<L: Listener>(mut self, listener: L) -> io::Result<(Journal<L>, Condition)> {
        let mut journal = Journal::begin(self.header, listener);
        let (mut recount, mut ended) = (Recount::default(), false);
        while let Some(entry) = self.records.next()? {
            ended = matches!(entry, Entry::End);
            recount.on_entry(&entry, journal.aggregator());
            journal.append(entry);
            journal.take_alerts();
        }
        if !ended {
            recount.into_entries().for_each(|entry| journal.append(entry));
        }
        Ok((journal, Condition { cut_short: !ended, ..self.records.condition }))
    }
}

impl<R: Read> Records<R> {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        loop {
            let head = self.fill(8)?.then(|| self.buffer.as_chunks().0.iter().copied());
            let head: Vec<_> = head.into_iter().flatten().map(u32::from_le_bytes).collect();
            let [len @ 1..=MAX_RECORD_LEN, checksum] = head[..] else { return self.give_up(0) };
            if !self.fill(len)? || crc32fast::hash(&self.buffer) != checksum {
                return self.give_up(8);
            }
            match rmp_serde::from_slice(&self.buffer) {
                Ok(entry) => return Ok(Some(entry)),
                Err(_) => self.condition.skipped_records += 1,
            }
        }
    }

    /// Returns whether there were `len` more bytes.
    fn fill(&mut self, len: u32) -> io::Result<bool> {
        self.buffer.clear();
        Ok((&mut self.input).take(len.into()).read_to_end(&mut self.buffer)? == len as usize)
    }

    /// `before` bytes of the broken record came before those in the buffer.
    fn give_up(&mut self, before: u64) -> io::Result<Option<Entry>> {
        let rest = io::copy(&mut self.input, &mut io::sink())?;
        self.condition.unread_bytes += before + self.buffer.len() as u64 + rest;
        Ok(None)
    }
}
