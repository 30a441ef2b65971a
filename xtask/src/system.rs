//! Installs missing tools on Debian and Ubuntu.

use std::process::Command;

use anyhow::{Result, ensure};
use rocm::{Stack, Toolchain};

use crate::shell::{as_root, can_become_root, run, succeeds};

pub struct Tool {
    /// Succeeds when the tool is there.
    probe: &'static [&'static str],
    package: &'static str,
}

pub const C_COMPILER: Tool = Tool { probe: &["cc", "--version"], package: "build-essential" };
pub const CXX_COMPILER: Tool = Tool { probe: &["c++", "--version"], package: "build-essential" };
/// What the tests of libc's I/O, of MPI and of the live view use.
pub const TEST_TOOLS: &[Tool] = &[
    Tool { probe: &["tmux", "-V"], package: "tmux" },
    Tool { probe: &["gfortran", "--version"], package: "gfortran" },
    Tool { probe: &["mpirun.openmpi", "--version"], package: "openmpi-bin" },
    Tool {
        probe: &["mpicc.openmpi", "-E", "-include", "mpi.h", "-x", "c", "/dev/null"],
        package: "libopenmpi-dev",
    },
];
pub const BPFTRACE: Tool = Tool { probe: &["bpftrace", "--version"], package: "bpftrace" };
pub const PYTHON: Tool = Tool { probe: &["python3", "--version"], package: "python3" };
pub const PYTHON_VENV: Tool =
    Tool { probe: &["python3", "-c", "import ensurepip, venv"], package: "python3-venv" };

/// Unpacks Prometheus for the daemon's tests. Installing it would start it as a service.
pub fn unpack_prometheus() -> Result<()> {
    if e2e::prometheus_tool("prometheus").is_some() {
        return Ok(());
    }
    let (folder, download) = (e2e::prometheus_folder(), tempfile::tempdir()?);
    let fetch = || {
        run(Command::new("apt-get").args(["-qq", "download", "prometheus"]).current_dir(&download))
    };
    fetch().or_else(|_| apt(&["update"]).and_then(|()| fetch()))?;
    for package in std::fs::read_dir(&download)? {
        std::fs::create_dir_all(&folder)?;
        run(Command::new("dpkg-deb").arg("--extract").arg(package?.path()).arg(&folder))?;
    }
    Ok(())
}

fn apt(args: &[&str]) -> Result<()> {
    run(as_root("env").args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).args(args))
}

/// Says why, if the stack cannot be had.
pub fn install_hip(stack: Stack) -> Option<Toolchain> {
    stack.install().inspect_err(|error| eprintln!("xtask: {error:#}")).ok()
}

impl Tool {
    pub fn require(&self) -> Result<()> {
        let Self { probe, package } = self;
        if succeeds(Command::new(probe[0]).args(&probe[1..])) {
            return Ok(());
        }
        ensure!(
            succeeds(Command::new("apt-get").arg("--version")) && can_become_root(),
            "`{}` fails, and installing it takes apt-get and root; install {package} or its like",
            probe.join(" ")
        );
        eprintln!("xtask: installing {package}");
        apt(&["update"])?;
        apt(&["install", "--yes", "--no-install-recommends", package])
    }
}
