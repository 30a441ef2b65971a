//! `cargo xtask demo`: traces a sample and runs it under the agent, on the simulated GPU,
//! with HIP if that can be installed.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use e2e::{Artifact, Counters, Hip, Program, topology};
use rocm::{Stack, Toolchain};

use crate::{shell, system};

pub fn run() -> Result<()> {
    system::C_COMPILER.require()?;
    let toolchain = any_hip_stack();
    println!("Building utpx, the simulator and the sample...");
    Artifact::Agent.build()?;
    let tracer = Artifact::Tracer.build()?;
    let sample = toolchain.map_or_else(Sample::for_cuda, Sample::for_hip)?;
    let name = sample.program.file_name().context("the sample has no name")?.display();

    println!("\nThis demo runs {}.", sample.setting);
    println!("The simulator's byte counts are exact; its times mean nothing.");

    let before = if e2e::is_root() {
        println!("\n1. The sample, traced: utpx-trace -- {name}\n");
        sample.pcie_bytes(Command::new(&tracer).arg("--").arg(&sample.program))
    } else {
        println!("\n1. The sample alone. The trace is skipped, because eBPF probes need root;");
        println!("   to see it: sudo {} demo\n", std::env::current_exe()?.display());
        sample.pcie_bytes(&mut Command::new(&sample.program))
    }?;

    println!("\n2. The same program under the agent: utpx-trace run --stats -- {name}\n");
    let after = sample
        .pcie_bytes(Command::new(&tracer).args(["run", "--stats", "--"]).arg(&sample.program))?;

    let mib = |bytes| bytes as f64 / f64::from(1 << 20);
    println!("\nBytes that crossed the simulated PCIe link");
    println!("  without the agent {:>9.1} MiB", mib(before));
    println!("  with the agent    {:>9.1} MiB ({}x less)", mib(after), before / after.max(1));
    Ok(())
}

/// The newest stack that is installed, or else the newest that can be.
fn any_hip_stack() -> Option<Toolchain> {
    let mut newest_first = Stack::tested().rev();
    let installed = newest_first.clone().find_map(|stack| stack.find().ok());
    installed.or_else(|| newest_first.find_map(system::install_hip))
}

struct Sample {
    program: PathBuf,
    /// What it runs on, in words.
    setting: String,
    variables: Vec<(&'static str, OsString)>,
    is_hip: bool,
}

impl Sample {
    fn for_cuda() -> Result<Self> {
        Ok(Self {
            program: Program::new("sample.c").build()?,
            setting: "a CUDA program on a SIMULATED GPU that cannot migrate managed memory".into(),
            variables: vec![("LD_LIBRARY_PATH", Artifact::simulator_search_path()?)],
            is_hip: false,
        })
    }

    fn for_hip(toolchain: Toolchain) -> Result<Self> {
        let stack = toolchain.stack();
        let hip = Hip::simulated(toolchain);
        Ok(Self {
            program: hip.program("hip/stream.hip").build()?,
            setting: format!(
                "a HIP program on the real {stack}, over a SIMULATED AMD card without XNACK"
            ),
            variables: hip.variables(&Artifact::KfdSimulator.directory()?)?,
            is_hip: true,
        })
    }

    /// Runs a command on the simulator, and returns how many bytes crossed PCIe.
    fn pcie_bytes(&self, command: &mut Command) -> Result<u64> {
        let directory = tempfile::tempdir()?;
        // Under sudo, the tracer starts the sample as the invoking user.
        fs::set_permissions(&directory, Permissions::from_mode(0o777))?;
        let file = directory.path().join("counters.jsonl");
        command.envs(self.variables.iter().cloned()).env("GPU_SIM_COUNTERS", &file);
        if self.is_hip {
            topology::describe_to(command.env_remove("HSA_XNACK"))?;
        }
        shell::run(command)?;
        let counters = Counters::read(&file)?;
        let bytes = ["link_up", "link_down", "link_kernel"].map(|name| counters.find(name));
        bytes.into_iter().sum::<Option<u64>>().context("the simulator wrote no counters")
    }
}
