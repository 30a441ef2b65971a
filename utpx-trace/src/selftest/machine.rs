//! What the report says about the machine. It is meant to be published, so it names no host or user.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use serde::Serialize;
use utpx_collect::discover::{self, kfd};
use utpx_linux::procfs::Variables;
use utpx_model::text;
use utpx_model::verdict::Platform;

use super::process;
use super::setup::Vendor;
use crate::agent::AgentFile;

const MAX_CHARS: usize = 600;
const SYSTEM_DIRECTORIES: [&str; 7] =
    ["/dev/", "/etc/", "/lib/", "/opt/rocm", "/proc/", "/sys/", "/usr/lib"];
/// The starts of the names of variables that change what a GPU library does.
const RELEVANT_VARIABLES: [&str; 14] = [
    "AMD_DIRECT_DISPATCH",
    "AMD_SERIALIZE_",
    "CUDA_DEVICE_",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "GPU_MAX_HW_QUEUES",
    "HIP_",
    "HSA_",
    "LD_PRELOAD",
    "ROCR_",
    "UTPX_AGENT",
];

#[derive(Serialize)]
pub struct Machine {
    pub utpx: &'static str,
    pub agent: &'static str,
    pub kernel: String,
    pub glibc: String,
    pub distribution: Option<String>,
    pub variables: BTreeMap<String, String>,
    /// The agent's settings that are in the environment, and that the test does not follow.
    pub ignored: Vec<&'static str>,
}

impl Machine {
    pub fn describe(agent: &AgentFile) -> Self {
        let system = nix::sys::utsname::uname();
        let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
        let distribution = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
        let variables = env::vars_os()
            .map(|(name, value)| (publishable(name.as_bytes()), publishable(value.as_bytes())))
            .filter(|(name, _)| RELEVANT_VARIABLES.iter().any(|start| name.starts_with(start)));
        let mut ignored = process::setting_variables();
        ignored.retain(|name| env::var_os(name).is_some_and(|value| !value.is_empty()));
        Self {
            utpx: env!("CARGO_PKG_VERSION"),
            agent: if agent.is_embedded() { "built in" } else { "a separate file" },
            kernel: system.map(|it| publishable(it.release().as_bytes())).unwrap_or_default(),
            glibc: super::gpu::glibc_version(),
            distribution: distribution.map(|name| publishable(name.trim_matches('"').as_bytes())),
            variables: variables.collect(),
            ignored,
        }
    }
}

/// What the kernel's driver says of itself.
#[derive(Default, Serialize)]
pub struct KernelDriver {
    /// The amdgpu that comes with Linux has none.
    pub version: Option<String>,
    /// On AMD: whether each GPU has SVM, in the driver's order.
    pub svm: Vec<bool>,
    /// On AMD: the XNACK state, and where that leaves managed memory.
    pub xnack: Option<String>,
}

impl KernelDriver {
    pub fn describe(vendor: Vendor) -> Self {
        let module = if vendor == Vendor::Amd { "amdgpu" } else { "nvidia" };
        let version = fs::read(format!("/sys/module/{module}/version")).ok();
        let version = version.map(|text| publishable(text.trim_ascii()));
        let Some((topology, details)) =
            (vendor == Vendor::Amd).then(kfd::machine).and_then(Result::ok)
        else {
            return Self { version, ..Self::default() };
        };
        let variables = Variables::of(std::process::id());
        let environment = variables.as_ref().map(discover::environment);
        let platform = Platform {
            topology: Ok(&topology),
            details: Some(&details),
            environment: environment.as_ref(),
            svm_disabled: variables.as_ref().is_some_and(discover::disables_svm),
        };
        let xnack = match platform.placement() {
            Ok((_, why)) => publishable(why.as_bytes()),
            Err(why) => publishable(why.as_bytes()),
        };
        Self {
            version,
            svm: topology.gpus.iter().map(|it| it.has_svm).collect(),
            xnack: Some(xnack),
        }
    }
}

/// One printable line, in which a path outside the system's directories is cut to its file's name.
pub fn publishable(bytes: &[u8]) -> String {
    let is_boundary = |it: char| it.is_whitespace() || "\"'`()[]<>=:,;".contains(it);
    let shorten = |word: &str| match word.rsplit_once('/') {
        Some((directory, name))
            if (word.starts_with('/') || directory.contains('/'))
                && !SYSTEM_DIRECTORIES.iter().any(|start| word.starts_with(start)) =>
        {
            // The last part of a directory's path may be the user's name.
            let end = name.trim_start_matches(|it| !is_boundary(it));
            let is_file = [".so", ".h", ".cpp", ".rs"].iter().any(|it| name.contains(it));
            if is_file { format!(".../{name}") } else { format!("...{end}") }
        }
        _ => word.to_owned(),
    };
    let text = String::from_utf8_lossy(bytes);
    let shortened: String = text.split_inclusive(is_boundary).map(shorten).collect();
    text::cut(&text::one_line(&shortened), MAX_CHARS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_paths_and_control_characters_are_not_published() {
        for (text, expected) in [
            ("cannot load /home/ann/rocm/libhip.so.6: no", "cannot load .../libhip.so.6: no"),
            ("/home/ann:/opt/rocm/lib", "...:/opt/rocm/lib"),
            ("open \"/dev/kfd\" at 5 GB/s", "open \"/dev/kfd\" at 5 GB/s"),
            ("a\x1b[2J\nb", r"a\x1b[2J\x0ab"),
        ] {
            assert_eq!(publishable(text.as_bytes()), expected);
        }
    }
}
