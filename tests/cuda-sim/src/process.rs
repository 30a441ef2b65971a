//! The driver's life cycle: `cuInit`, fork and exit.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use gpu_sim::{Machine, Settings};

use crate::error::{Error, Result, Status, require};
use crate::failure;

/// The value of [`STATE`] once the library's destructor has run.
pub const SHUT_DOWN: u32 = 0x321c_ba00;

/// Every thunk compares this with [`SHUT_DOWN`].
pub static STATE: AtomicU32 = AtomicU32::new(0);

static MACHINE: OnceLock<Machine> = OnceLock::new();

/// The child of a fork has none of the driver's threads, so it cannot use the driver.
static FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// The machine, if this thread may use the driver now.
pub fn machine() -> Result<&'static Machine> {
    if IN_HOST_FUNCTION.get() {
        return Err(Error::NOT_PERMITTED);
    }
    MACHINE.get().filter(|_| !FORKED.load(Relaxed)).ok_or(Error::NOT_INITIALIZED)
}

/// Runs a host function, which is not allowed to call the driver.
pub fn run_host_function(function: impl FnOnce()) {
    IN_HOST_FUNCTION.set(true);
    function();
    IN_HOST_FUNCTION.set(false);
}

pub extern "C" fn init(flags: u32) -> Status {
    require(flags == 0)?;
    let settings = Settings::from_env().map_err(|message| {
        eprintln!("gpu-sim: {message}");
        Error::INVALID_VALUE
    })?;
    MACHINE.get_or_init(|| {
        let stay_loaded = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the name is this library's, so no code runs; the handler only stores a flag.
        unsafe {
            // From now on the library has threads, which `dlclose` must not unmap.
            libc::dlopen(c"libcuda.so.1".as_ptr(), stay_loaded);
            libc::pthread_atfork(None, None, Some(note_fork));
        }
        failure::COUNTDOWN.store(settings.failing_call, Relaxed);
        Machine::new(settings)
    });
    machine().map(drop)
}

extern "C" fn note_fork() {
    FORKED.store(true, Relaxed);
}

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = shut_down;

extern "C" fn shut_down() {
    STATE.store(SHUT_DOWN, Relaxed);
    if let Ok(machine) = machine() {
        machine.report();
    }
}
