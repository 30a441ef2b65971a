//! The tracer, on the simulator. Every test here needs root.

mod bench;
mod command;
mod counting;
mod hip;
mod loading;
mod pid;
