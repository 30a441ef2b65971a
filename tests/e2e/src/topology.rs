//! The simulated AMD machine, as the kernel driver describes a real one in
//! `/sys/class/kfd/kfd/topology`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Error, Result};
use gpu_sim::Settings;
use gpu_sim::amd::{COMPUTE_UNITS, Platform, SIMDS_PER_UNIT};

/// Gives the tracer the path of the tree.
pub const VARIABLE: &str = "UTPX_KFD_TOPOLOGY";

const CPU_CORES: u64 = 16;
const HOST_BYTES: u64 = 64 << 30;
const AMD: u64 = 0x1002;
const SUPPORTS_SVM: u64 = 1 << 27;

const SYSTEM_HEAP: u64 = 0;
const VISIBLE_HEAP: u64 = 1;
const HIDDEN_HEAP: u64 = 2;

/// Writes a tree under `directory` to fit the settings that `command` will see, and sets [`VARIABLE`].
pub fn describe_to(command: &mut Command, directory: &Path) -> Result<()> {
    let variables = |name: &str| match command.get_envs().find(|(set, _)| *set == name) {
        Some((_, value)) => value.map(OsStr::to_owned),
        None => env::var_os(name),
    };
    let settings = Settings::read(&variables).map_err(Error::msg)?;
    let platform = Platform::read(&variables).map_err(Error::msg)?;
    let Platform { chip, apu, large_bar, .. } = platform;
    let Settings { devices, memory, .. } = settings;
    // Named after what it describes, so that commands with other settings can share `directory`.
    let root =
        directory.join(format!("{devices}x{}-{memory}-{apu}-{large_bar}/topology", chip.name));
    let written = nodes(&settings, &platform).iter().enumerate().try_for_each(|(index, node)| {
        node.write(&root.join(format!("nodes/{index}")), index as u64)
    });
    written.with_context(|| format!("cannot write {}", root.display()))?;
    command.env(VARIABLE, root);
    Ok(())
}

#[derive(Clone, Copy)]
struct Node<'a> {
    cpu_cores: u64,
    gpu: Option<&'a Platform>,
    heap: u64,
    bytes: u64,
}

/// An APU shares a node with the CPU, and has only the system's memory.
fn nodes<'a>(settings: &Settings, platform: &'a Platform) -> Vec<Node<'a>> {
    let cpu = Node { cpu_cores: CPU_CORES, gpu: None, heap: SYSTEM_HEAP, bytes: HOST_BYTES };
    if platform.apu {
        return vec![Node { gpu: Some(platform), ..cpu }; settings.devices];
    }
    let heap = if platform.large_bar { VISIBLE_HEAP } else { HIDDEN_HEAP };
    let card = Node { cpu_cores: 0, gpu: Some(platform), heap, bytes: settings.memory };
    [vec![cpu], vec![card; settings.devices]].concat()
}

impl Node<'_> {
    fn write(&self, directory: &Path, index: u64) -> io::Result<()> {
        let on_gpu = |value: u64| self.gpu.map_or(0, |_| value);
        let chip = self.gpu.map(|platform| platform.chip);
        let bank = directory.join("mem_banks/0");
        fs::create_dir_all(&bank)?;
        write_properties(&bank, &[("heap_type", self.heap), ("size_in_bytes", self.bytes)])?;
        fs::write(directory.join("gpu_id"), format!("{}\n", on_gpu(1000 + index)))?;
        let properties = [
            ("cpu_cores_count", self.cpu_cores),
            ("simd_count", on_gpu((COMPUTE_UNITS * SIMDS_PER_UNIT).into())),
            ("mem_banks_count", 1),
            ("wave_front_size", chip.map_or(0, |chip| chip.wavefront.into())),
            ("simd_per_cu", on_gpu(SIMDS_PER_UNIT.into())),
            ("gfx_target_version", chip.map_or(0, |chip| chip.version.into())),
            ("vendor_id", on_gpu(AMD)),
            ("device_id", chip.map_or(0, |chip| chip.pci_id.into())),
            ("location_id", on_gpu(index << 8)),
            ("capability", on_gpu(SUPPORTS_SVM)),
        ];
        write_properties(directory, &properties)
    }
}

fn write_properties(directory: &Path, properties: &[(&str, u64)]) -> io::Result<()> {
    let lines = properties.iter().map(|(name, value)| format!("{name} {value}\n"));
    fs::write(directory.join("properties"), lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each node has CPU cores, and its GPU's version.
    fn described(variables: &[(&str, &str)]) -> Vec<(bool, u64)> {
        let (directory, mut command) = (tempfile::tempdir().unwrap(), Command::new("true"));
        describe_to(command.envs(variables.iter().copied()), directory.path()).unwrap();
        let (_, root) = command.get_envs().find(|(name, _)| *name == VARIABLE).unwrap();
        let read = |node| {
            fs::read_to_string(Path::new(root?).join(format!("nodes/{node}/properties"))).ok()
        };
        let summary = |text: String| {
            let value =
                |name| text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            (value("cpu_cores_count") > Some(0), value("gfx_target_version").unwrap())
        };
        (0..).map_while(read).map(summary).collect()
    }

    #[test]
    fn each_card_is_a_node_after_the_cpu_s() {
        assert_eq!(described(&[]), [(true, 0), (false, 90010)]);
        let two = [("GPU_SIM_DEVICES", "2"), ("GPU_SIM_CHIP", "gfx1030")];
        assert_eq!(described(&two), [(true, 0), (false, 100300), (false, 100300)]);
    }

    #[test]
    fn an_apu_shares_the_cpu_s_node() {
        assert_eq!(described(&[("GPU_SIM_APU", "1")]), [(true, 90010)]);
    }
}
