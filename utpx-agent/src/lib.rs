//! `libutpx.so`: the agent that mirrors a program's managed memory on the GPU.
//!
//! A call flows one way: `hook` catches it, `runtime` decodes it by the API table, and `mirror`
//! keeps the two copies coherent through a `Device` (in `runtime`) and `HostPages` (in `pages`).
//! `cuda` and `hip` hold what is each vendor's own.

mod access;
mod capi;
mod config;
mod cuda;
mod events;
mod fork;
mod hip;
mod hook;
mod injected;
mod interpose;
mod libraries;
mod lifecycle;
mod loader;
mod log;
mod pages;
mod runtime;
mod sanitizers;
mod stats;
mod status;
mod sys;
mod unwinder;
