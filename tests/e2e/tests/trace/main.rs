//! The tracer, on the simulator. A test that traces needs root.

mod command;
mod counting;
mod daemon;
mod doctor;
mod events;
mod hip;
mod loading;
mod machine;
mod memory;
mod names;
mod pid;
mod recording;
mod returns;
mod verdict;
mod view;
mod virtual_memory;
mod workdir;
mod xpu;

e2e::main!();
