//! The files that a trace writes. They are opened first, so that a bad path starts nothing.

use std::fs::File;

use anyhow::Result;

use super::TraceArgs;
use crate::destination::{self, Destination};
use crate::failure;
use crate::user::User;

pub struct OutputFiles {
    /// `None` without `--output`.
    pub report: Option<Destination>,
    pub recording: Option<File>,
}

impl OutputFiles {
    pub fn open(args: &TraceArgs, user: Option<&User>) -> Result<Self> {
        if args.record.as_ref().is_some_and(|path| path.as_os_str() == "-") {
            return Err(failure::usage("--record needs a file or a named pipe, not -".into()));
        }
        // Private, because a recording holds other users' command lines and addresses.
        let create = |path| destination::create(path, "--record", 0o600, user);
        let recording = args.record.as_deref().map(create).transpose()?;
        let report = args.output.as_deref().map(|path| Destination::at(path, user)).transpose()?;
        Ok(Self { report, recording })
    }
}
