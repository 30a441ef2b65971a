//! Collects a trace. [`discover`] finds GPU libraries, [`files`] parses them in a worker process,
//! [`probe`] records their calls, and a [`session`] posts all of it to the journal in time order.

pub mod discover;
pub mod files;
pub mod probe;
pub mod session;
