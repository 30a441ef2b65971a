//! What a trace records, and what follows from it. This crate does no I/O.
//!
//! The [`journal`] takes the entries of [`recorded`]. [`aggregate`] adds them up for each process,
//! [`verdict`] and [`findings`] assess the totals, and [`report`] holds the result.

#![forbid(unsafe_code)]

pub mod aggregate;
pub mod demangle;
pub mod findings;
pub mod journal;
pub mod recorded;
pub mod recording;
pub mod report;
pub mod text;
pub mod units;
pub mod verdict;

pub const AGENT_FILE_NAME: &str = "libutpx.so";
