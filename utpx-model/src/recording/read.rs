//! Reads a recording back into a journal.

use std::io::{self, Read};

use super::counters::CounterEstimator;
use super::{MAGIC, MAX_RECORD_LEN, RECORD_HEADER_LEN, VERSION};
use crate::journal::{Journal, Listener};
use crate::recorded::{Entry, TraceHeader};
use crate::report::ReplayStatus;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("it is not a recording; make one with `sudo utpx-trace --record FILE`")]
    NotARecording,
    #[error("its format is version {0}, and this utpx-trace reads {VERSION}; upgrade it")]
    UnknownVersion(u32),
    #[error("it has no whole first record, so nothing was recorded; record again")]
    Empty,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Recording<R> {
    records: Records<R>,
    header: TraceHeader,
}

struct Records<R> {
    input: R,
    buffer: Vec<u8>,
    status: ReplayStatus,
}

impl<R: Read> Recording<R> {
    pub fn open(input: R) -> Result<Self, OpenError> {
        let mut records = Records { input, buffer: Vec::new(), status: ReplayStatus::default() };
        let is_whole = records.fill(MAGIC.len() as u32 + 4)?;
        if !MAGIC.starts_with(&records.buffer[..records.buffer.len().min(MAGIC.len())]) {
            return Err(OpenError::NotARecording);
        }
        if let Some(version) = records.buffer.last_chunk().copied().map(u32::from_le_bytes)
            && is_whole
            && version != VERSION
        {
            return Err(OpenError::UnknownVersion(version));
        }
        match records.next()? {
            Some(Entry::Header(header)) => Ok(Self { records, header }),
            _ => Err(OpenError::Empty),
        }
    }

    pub fn replay<L: Listener>(mut self, listener: L) -> io::Result<(Journal<L>, ReplayStatus)> {
        let mut journal = Journal::begin(self.header, listener);
        let (mut estimator, mut ended) = (CounterEstimator::default(), false);
        while let Some(entry) = self.records.next()? {
            ended = matches!(entry, Entry::End);
            estimator.on_entry(&entry, journal.aggregator());
            journal.append(entry);
            journal.take_alerts();
        }
        if !ended {
            estimator.into_entries().for_each(|entry| journal.append(entry));
        }
        Ok((journal, ReplayStatus { cut_short: !ended, ..self.records.status }))
    }
}

impl<R: Read> Records<R> {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        loop {
            let head =
                self.fill(RECORD_HEADER_LEN)?.then(|| self.buffer.as_chunks().0.iter().copied());
            let head: Vec<_> = head.into_iter().flatten().map(u32::from_le_bytes).collect();
            let [len @ 1..=MAX_RECORD_LEN, checksum] = head[..] else { return self.skip_rest(0) };
            if !self.fill(len)? || crc32fast::hash(&self.buffer) != checksum {
                return self.skip_rest(RECORD_HEADER_LEN.into());
            }
            match rmp_serde::from_slice(&self.buffer) {
                Ok(entry) => return Ok(Some(entry)),
                Err(_) => self.status.skipped_records += 1,
            }
        }
    }

    /// Returns whether there were `len` more bytes.
    fn fill(&mut self, len: u32) -> io::Result<bool> {
        self.buffer.clear();
        Ok((&mut self.input).take(len.into()).read_to_end(&mut self.buffer)? == len as usize)
    }

    /// Counts the rest of the input as unread. `before` bytes of the bad record precede the buffer.
    fn skip_rest(&mut self, before: u64) -> io::Result<Option<Entry>> {
        let rest = io::copy(&mut self.input, &mut io::sink())?;
        self.status.unread_bytes += before + self.buffer.len() as u64 + rest;
        Ok(None)
    }
}
