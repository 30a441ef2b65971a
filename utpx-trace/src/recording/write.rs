//! Writes a recording as the trace goes.

use std::fs::File;
use std::io::{self, Write};

use super::{MAGIC, VERSION};
use crate::journal::{Entry, Ledger, Listener};

const BUFFER_LEN: usize = 1 << 20;

/// After an error it writes nothing more, so that the file has no hole.
pub struct Recorder {
    file: Option<File>,
    buffer: Vec<u8>,
    error: Option<io::Error>,
}

impl Recorder {
    /// The file must be empty.
    pub fn new(file: File) -> Self {
        Self {
            file: Some(file),
            buffer: [&MAGIC[..], &VERSION.to_le_bytes()].concat(),
            error: None,
        }
    }

    /// Hands all that was heard to the kernel. An error is returned once.
    pub fn flush(&mut self) -> io::Result<()> {
        self.write();
        self.error.take().map_or(Ok(()), Err)
    }

    fn write(&mut self) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&self.buffer)) {
            (self.file, self.error) = (None, Some(error));
        }
        self.buffer.clear();
    }
}

impl Listener for Recorder {
    fn hear(&mut self, entry: &Entry, _: &Ledger) {
        let start = self.buffer.len();
        self.buffer.extend([0; 8]);
        rmp_serde::encode::write(&mut self.buffer, entry).expect("an entry can be serialised");
        let (head, payload) = self.buffer[start..].split_at_mut(8);
        let numbers = [payload.len() as u32, crc32fast::hash(payload)];
        head.copy_from_slice(numbers.map(u32::to_le_bytes).as_flattened());
        if self.buffer.len() >= BUFFER_LEN {
            self.write();
        }
    }
}
