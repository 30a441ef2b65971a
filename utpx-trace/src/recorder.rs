//! `--record`: writes each entry of a trace to a file.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;

use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::Entry;
use utpx_model::recording;

const BUFFER_LEN: usize = 1 << 20;

/// After an error it writes nothing more, so that the file has no hole.
pub struct Recorder {
    file: Option<File>,
    /// The file keeps its old contents until the recording is committed.
    is_committed: bool,
    buffer: Vec<u8>,
    error: Option<io::Error>,
}

impl Recorder {
    pub fn new(file: File) -> Self {
        Self {
            file: Some(file),
            is_committed: false,
            buffer: recording::file_header(),
            error: None,
        }
    }

    /// Truncates the file, since there will be a recording. The first traced process also commits
    /// it.
    pub fn commit(&mut self) {
        let file = self.file.as_ref().filter(|_| !std::mem::replace(&mut self.is_committed, true));
        if let Some(file) = file.filter(|file| file.metadata().is_ok_and(|it| it.is_file())) {
            // Some filesystems have no permissions.
            let _ = file.set_permissions(Permissions::from_mode(0o600));
            if let Err(error) = file.set_len(0) {
                (self.file, self.error) = (None, Some(error));
            }
        }
    }

    /// Writes the buffered records, if the recording is committed. An error is returned once.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.is_committed {
            self.write();
        }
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
    fn on_entry(&mut self, entry: &Entry, _: &Aggregator) {
        recording::append_record(&mut self.buffer, entry);
        if matches!(entry, Entry::ProcessInfo(..)) || self.buffer.len() >= BUFFER_LEN {
            self.commit();
            self.write();
        }
    }
}
