//! Prints the probes' aya-log messages to stderr, when `UTPX_PROBE_LOG` asks for them.
//!
//! The level is fixed in a read-only global before the programs load, so the verifier removes the
//! code of every message above it. A thread does the printing, so that neither a flood of messages
//! nor a stalled stderr keeps the session from draining its events.

use std::env;
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use aya::{Ebpf, EbpfLoader};
use aya_log::{EbpfLogger, Level};
use log::{Log, Metadata, Record};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use utpx_common::api::SYMBOLS;
use utpx_common::settings::{Choice, LogLevel};

const VARIABLE: &str = "UTPX_PROBE_LOG";

/// The most verbose level that the probes log, as aya-log encodes it. Zero is off.
pub struct Verbosity(u8);

impl Verbosity {
    pub fn from_environment() -> Result<Self> {
        let value = env::var_os(VARIABLE).filter(|value| !value.is_empty());
        let Some(value) = value else { return Ok(Self(0)) };
        let value = value.to_string_lossy();
        Ok(Self(match LogLevel::parse(&value).map_err(|error| anyhow!("{VARIABLE}: {error}"))? {
            LogLevel::Off => 0,
            LogLevel::Error => Level::Error as u8,
            LogLevel::Warn => Level::Warn as u8,
            LogLevel::Info => Level::Info as u8,
            LogLevel::Debug => Level::Debug as u8,
            LogLevel::Trace => Level::Trace as u8,
        }))
    }

    pub fn configure<'a>(&'a self, loader: &mut EbpfLoader<'a>) {
        loader.override_global(aya_log::LEVEL, &self.0, true);
        if self.0 == 0 {
            // aya rounds this up to one page, the smallest ring buffer.
            loader.map_max_entries("AYA_LOGS", 1);
        }
    }

    /// Starts printing, unless logging is off. This takes the log's map, so load the programs first.
    pub fn start_printer(&self, ebpf: &mut Ebpf) -> Result<Option<Printer>> {
        if self.0 == 0 {
            return Ok(None);
        }
        let mut logger = EbpfLogger::init_with_logger(ebpf, Stderr)?;
        let (stopped, stop) = io::pipe()?;
        let thread = thread::Builder::new().name("utpx-probe-log".into()).spawn(move || {
            // The command handles signals on its other threads.
            let _ = SigSet::all().thread_block();
            let mut is_stopped = false;
            while !is_stopped {
                let mut fds =
                    [stopped.as_fd(), logger.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                let _ = poll(&mut fds, PollTimeout::NONE);
                is_stopped = fds[0].any() != Some(false);
                logger.flush();
            }
        })?;
        Ok(Some(Printer(Some((stop, thread)))))
    }
}

/// The printing thread, and a pipe whose closing stops it. Dropping it prints what is left.
pub struct Printer(Option<(PipeWriter, JoinHandle<()>)>);

impl Drop for Printer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Stderr;

impl Log for Stderr {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let _ = io::stderr().write_all(line(record).as_bytes());
    }

    fn flush(&self) {}
}

/// The probes know a function only by its index, which they put last, as `#N`.
fn line(record: &Record<'_>) -> String {
    let (level, message) = (record.level().as_str().to_lowercase(), record.args().to_string());
    let function = message
        .rsplit_once('#')
        .and_then(|(text, index)| Some((text, SYMBOLS.get(index.parse::<usize>().ok()?)?.name)));
    let (text, name) = function.unwrap_or((&message, ""));
    format!("utpx-trace: probe {level}: {text}{name}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_function_index_is_printed_as_its_name() {
        let print = |text: &str| {
            line(&Record::builder().level(log::Level::Warn).args(format_args!("{text}")).build())
        };
        let name = SYMBOLS[3].name;
        assert_eq!(print("lost #3"), format!("utpx-trace: probe warn: lost {name}\n"));
        assert_eq!(print("lost #4294967295"), "utpx-trace: probe warn: lost #4294967295\n");
    }
}
