//! Shows the simulated AMD machine to the tracer, which does not load the simulator.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Error, Result};
use gpu_sim::Settings;
use gpu_sim::amd::{Platform, topology};

/// Gives the tracer the path of the tree.
pub const VARIABLE: &str = "UTPX_KFD_TOPOLOGY";

/// Sets [`VARIABLE`] to a tree that fits the settings that `command` will see.
pub fn describe_to(command: &mut Command) -> Result<()> {
    let variables = |name: &str| match command.get_envs().find(|(set, _)| *set == name) {
        Some((_, value)) => value.map(OsStr::to_owned),
        None => env::var_os(name),
    };
    let settings = Settings::read(&variables).map_err(Error::msg)?;
    let platform = Platform::read(&variables).map_err(Error::msg)?;
    let root = topology::directory(&settings, &platform).context("cannot write the topology")?;
    command.env(VARIABLE, root);
    Ok(())
}
