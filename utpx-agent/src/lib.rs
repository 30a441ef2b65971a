//! `libutpx.so`: the agent that mirrors a program's managed memory on the GPU.
//!
//! A call flows one way: `hook` catches it, `cuda` decodes it, and `mirror` keeps the two copies
//! coherent through a `Device` (in `cuda`) and `HostPages` (in `pages`).

mod addr;
mod config;
mod cuda;
mod hook;
mod lifecycle;
mod log;
mod mirror;
mod pages;
mod stats;
mod sys;
