//! The machine's AMD GPUs, as the kernel's compute driver (KFD) lists them in sysfs.

use std::path::Path;
use std::{env, io};

use utpx_linux::regular_file;
use utpx_model::recorded::{AmdGpu, Topology};
use utpx_model::text;

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology";
/// Names a directory to read instead.
const TOPOLOGY_VARIABLE: &str = "UTPX_KFD_TOPOLOGY";
const NORETRY: &str = "/sys/module/amdgpu/parameters/noretry";

const MAX_NODES: usize = 1024;
/// A file in sysfs has one page at most.
const MAX_FILE_BYTES: u64 = 4 << 10;

/// `HSA_CAP_SVMAPI_SUPPORTED`, a bit of `capability`.
const SVM: u64 = 1 << 27;

/// The error is a sentence for the report.
pub fn topology() -> Result<Topology, String> {
    if let Some(directory) =
        env::var_os(TOPOLOGY_VARIABLE).filter(|directory| !directory.is_empty())
    {
        return Ok(Topology { gpus: gpus(directory.as_ref())?, retries: false });
    }
    let noretry = regular_file::read(NORETRY.as_ref(), MAX_FILE_BYTES).unwrap_or_default();
    Ok(Topology { gpus: gpus(TOPOLOGY.as_ref())?, retries: noretry.trim_ascii() == b"0" })
}

fn gpus(directory: &Path) -> Result<Vec<AmdGpu>, String> {
    let shown = |path: &Path| text::plain(path.as_os_str().as_encoded_bytes());
    let mut gpus = Vec::new();
    for node in 0..MAX_NODES {
        let path = directory.join(format!("nodes/{node}/properties"));
        match regular_file::read(&path, MAX_FILE_BYTES) {
            Ok(properties) => gpus.extend(gpu(&String::from_utf8_lossy(&properties))),
            Err(error) if error.kind() == io::ErrorKind::NotFound && node != 0 => break,
            // The cgroup denies this GPU, and the runtime does not count it either.
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
            Err(error) => return Err(format!("cannot read {}: {error}", shown(&path))),
        }
    }
    if gpus.is_empty() { Err(format!("{} lists no GPU", shown(directory))) } else { Ok(gpus) }
}

/// `None` for a node that has only a CPU. Each line is a name and a decimal number.
fn gpu(properties: &str) -> Option<AmdGpu> {
    let get = |name: &str| {
        let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
        properties.lines().find_map(value).unwrap_or(0)
    };
    (get("simd_count") != 0).then(|| AmdGpu {
        version: get("gfx_target_version"),
        pci_id: get("device_id"),
        shares_node: get("cpu_cores_count") != 0,
        has_svm: get("capability") & SVM != 0,
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const CPU: &str = "cpu_cores_count 16\nsimd_count 0\ngfx_target_version 0\n";

    fn read(nodes: &[&str]) -> Result<Vec<AmdGpu>, String> {
        let directory = tempfile::tempdir().unwrap();
        for (index, properties) in nodes.iter().enumerate() {
            let node = directory.path().join(format!("nodes/{index}"));
            fs::create_dir_all(&node).unwrap();
            fs::write(node.join("properties"), properties).unwrap();
        }
        gpus(directory.path())
    }

    #[test]
    fn gpus_are_in_numeric_node_order() {
        let apu = "cpu_cores_count 8\nsimd_count 44\ngfx_target_version 90002\ndevice_id 5597\n";
        let card = "cpu_cores_count 0\nsimd_count 416\ngfx_target_version 90010\n\
                    device_id 29711\ncapability2 0\ncapability 746037888\n";
        let expected = vec![
            AmdGpu { version: 90002, pci_id: 0x15dd, shares_node: true, has_svm: false },
            AmdGpu { version: 90010, pci_id: 0x740f, shares_node: false, has_svm: true },
        ];
        assert_eq!(read(&[&[CPU, CPU, apu][..], &[CPU; 7], &[card]].concat()), Ok(expected));
    }

    #[test]
    fn a_topology_that_is_absent_oversized_or_without_a_gpu_is_an_error() {
        assert!(read(&[]).unwrap_err().contains("nodes/0/properties: No such file"));
        assert!(read(&[&CPU.repeat(100)]).unwrap_err().contains("over the limit"));
        assert!(read(&[CPU, "simd_count many\n"]).unwrap_err().ends_with("lists no GPU"));
    }
}
