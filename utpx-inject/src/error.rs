//! Why a process did not get the agent.

use std::fmt;

/// Each says the cause and the remedy, as plain text. The process goes on either way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// Nothing in the process has changed.
    Refused(String),
    /// The agent may be loaded, but does nothing.
    Failed(String),
    /// The process has ended, and its pid may be another's.
    Gone,
}

pub type Result<T> = std::result::Result<T, Error>;

pub const RESTART: &str = "start it with `utpx-trace run`";

macro_rules! refused {
    ($($message:tt)+) => { $crate::Error::Refused(format!($($message)+)) };
}

macro_rules! failed {
    ($($message:tt)+) => { $crate::Error::Failed(format!($($message)+)) };
}

pub(crate) use failed;
pub(crate) use refused;

pub fn forbidden() -> Error {
    refused!("tracing it is not permitted; use sudo, or {RESTART}")
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(why) => write!(f, "refused: {why}"),
            Self::Failed(why) => write!(f, "failed: {why}"),
            Self::Gone => write!(f, "the process has ended, and its pid may now be another's"),
        }
    }
}

impl std::error::Error for Error {}
