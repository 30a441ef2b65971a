//! `cargo xtask demo`: the whole story on the simulated GPU.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use e2e::{Artifact, Counters, Program};

use crate::{shell, system};

pub fn run() -> Result<()> {
    system::C_COMPILER.require()?;
    println!("Building utpx, the simulator and the sample...");
    Artifact::Agent.build()?;
    let tracer = Artifact::Tracer.build()?;
    let sample = Program::new("sample.c").build()?;

    println!("\nThis demo runs on a SIMULATED GPU that cannot migrate managed memory.");
    println!("Its byte counts are exact; its times mean nothing.");

    let before = if e2e::is_root() {
        println!("\n1. The sample, traced: utpx-trace -- sample\n");
        link_bytes(Command::new(&tracer).arg("--").arg(&sample))
    } else {
        println!("\n1. The sample alone. The trace is skipped, because eBPF probes need root;");
        println!("   to see it: sudo {} demo\n", std::env::current_exe()?.display());
        link_bytes(&mut Command::new(&sample))
    }?;

    println!("\n2. The same program under the agent: utpx-trace run --stats -- sample\n");
    let after = link_bytes(Command::new(&tracer).args(["run", "--stats", "--"]).arg(&sample))?;

    let mib = |bytes| bytes as f64 / f64::from(1 << 20);
    println!("\nBytes that crossed the simulated link");
    println!("  without the agent {:>9.1} MiB", mib(before));
    println!("  with the agent    {:>9.1} MiB ({}x less)", mib(after), before / after.max(1));
    Ok(())
}

/// Runs a command on the simulator, and returns how many bytes crossed the link.
fn link_bytes(command: &mut Command) -> Result<u64> {
    let folder = tempfile::tempdir()?;
    // Under sudo, the tracer starts the sample as the invoking user.
    fs::set_permissions(&folder, Permissions::from_mode(0o777))?;
    let file = folder.path().join("counters.jsonl");
    command.env("LD_LIBRARY_PATH", Artifact::simulator_search_path()?);
    shell::run(command.env("GPU_SIM_COUNTERS", &file))?;
    let counters = Counters::read(&file)?;
    let bytes = ["link_up", "link_down", "link_kernel"].map(|name| counters.find(name));
    bytes.into_iter().sum::<Option<u64>>().context("the simulator wrote no counters")
}
