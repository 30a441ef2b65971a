//! Why input could not be read.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not a 64-bit ELF file or a clang offload bundle")]
    Unrecognized,
    #[error("no AMD GPU code: this ELF file has no .hip_fatbin section")]
    NoDeviceCode,
    /// The input ends before the named part does.
    #[error("{0} is cut short")]
    Truncated(&'static str),
    /// The input breaks the rules of its format.
    #[error("{what} is corrupt: {why}")]
    Corrupt { what: &'static str, why: String },
    /// The input exceeds one of the [`limits`](crate::limits).
    #[error("{what} is over the limit of {limit}")]
    TooLarge { what: &'static str, limit: usize },
    /// The input may be valid, but is in a format that this crate does not read.
    #[error("{0} is not supported")]
    Unsupported(String),
}

impl Error {
    pub(crate) fn corrupt(what: &'static str, why: impl ToString) -> Self {
        Self::Corrupt { what, why: why.to_string() }
    }
}
