//! How the device, the host's page tables and the mirror itself fail.

use std::{fmt, io};

use crate::addr::Span;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing is lost: the host's data stays where it is.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The pages' protection is now unknown, so the program must not go on.
    #[error(transparent)]
    Pages(#[from] PagesError),
    #[error("{0:?} is not within a managed allocation")]
    NotAllocated(Span),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    OutOfMemory,
    /// The library has put the pages at other addresses than the agent chose.
    WrongAddress,
    /// The program's own GPU work failed. Device memory is gone, and every later call says so.
    Crashed,
    /// The driver has shut down, as it does while the process exits.
    ShutDown,
    Other,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub struct DeviceError {
    pub failure: Failure,
    pub call: &'static str,
    /// The vendor's code.
    pub code: u32,
    pub meaning: &'static str,
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { failure, call, code, meaning } = self;
        match failure {
            Failure::WrongAddress => write!(f, "{call} succeeded, but {meaning}"),
            _ => write!(f, "{call} returned error {code} ({meaning})"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct PagesError {
    pub call: &'static str,
    pub cause: io::Error,
}
