//! What the probes, the agent and the command must agree on.

#![no_std]
#![forbid(unsafe_code)]

pub mod api;
pub mod event;
pub mod injection;
pub mod settings;
pub mod sites;
pub mod status;
