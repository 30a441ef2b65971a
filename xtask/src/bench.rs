//! `cargo xtask bench`: the GPU bundle's benchmark, on this machine.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::{bundle, shell, system};

/// `arguments` are those of `bench.py`.
pub fn run(arguments: &[OsString]) -> Result<()> {
    system::PYTHON.require()?;
    system::C_COMPILER.require()?;
    let script = bundle::gather()?.join("bench.py");
    let out = e2e::target_dir().join("bench");
    // The tracer's rows need root. Without it, or without bpftrace, they say that they did not run.
    let mut command = if shell::can_become_root() {
        let _ = system::BPFTRACE.require().inspect_err(|error| eprintln!("xtask: {error:#}"));
        // Made as the user, who can then remove the files in it.
        std::fs::create_dir_all(&out)?;
        shell::as_root("env")
    } else {
        Command::new("env")
    };
    // sudo drops these, and they lead to nvcc, PyTorch and the driver.
    for name in ["PATH", "LD_LIBRARY_PATH", "NVCC"] {
        if let Some(value) = env::var_os(name) {
            command.arg([name.as_ref(), value.as_os_str()].join("=".as_ref()));
        }
    }
    command.args(["python3", "-B"]).arg(script).arg("--out").arg(out).args(arguments);
    shell::run(&mut command)
}
