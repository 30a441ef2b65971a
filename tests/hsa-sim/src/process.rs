//! The library's life cycle: `hsa_init`, exit, and aborting on a GPU fault or an unsimulated call.

#![allow(unsafe_code)]

use std::fmt::Display;
use std::process;
use std::sync::OnceLock;

use gpu_sim::amd::Platform;
use gpu_sim::{Engine, Fault, Machine, Settings, Work};

use crate::agent::Agent;
use crate::status::{Error, Status};

struct State {
    machine: Machine,
    platform: Platform,
    /// A forked child has a copy of the counters, and must not report them again.
    pid: u32,
}

static STATE: OnceLock<State> = OnceLock::new();

fn state() -> &'static State {
    STATE.get().expect("HIP calls hsa_init first")
}

pub fn machine() -> &'static Machine {
    &state().machine
}

pub fn platform() -> &'static Platform {
    &state().platform
}

pub extern "C" fn init() -> Status {
    let both = Settings::from_env().and_then(|settings| Ok((settings, Platform::from_env()?)));
    let (settings, platform) = both.map_err(|message| {
        eprintln!("gpu-sim: {message}");
        Error::INVALID_ARGUMENT
    })?;
    STATE.get_or_init(|| {
        let machine = Machine::new(settings);
        if platform.reaches_pageable_memory() {
            machine.space.allow_pageable_memory();
        }
        State { machine, platform, pid: process::id() }
    });
    Ok(())
}

/// Runs `work` synchronously on a device. A fault ends the process, as it does under ROCr.
pub fn perform(device: usize, work: &Work) {
    let engine = Engine::new(machine(), device);
    engine.run(work);
    if let Some(Fault { address }) = engine.fault() {
        let node = Agent::gpu(device).node();
        die(format_args!("Memory access fault by GPU node-{node} on address {address:#x}"));
    }
}

pub fn not_simulated(what: impl Display) -> ! {
    die(format_args!("{what} is not simulated; add it to tests/hsa-sim"))
}

pub fn die(message: impl Display) -> ! {
    eprintln!("gpu-sim: {message}");
    report();
    process::abort()
}

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = report;

extern "C" fn report() {
    if let Some(state) = STATE.get().filter(|state| state.pid == process::id()) {
        state.machine.report();
    }
}
