//! The variables that decide which AMD GPUs a process sees, and how it uses them.
//!
//! `/proc` has those that the process started with, and none that it set itself.

use super::{procfs, regular_file};

/// More than the kernel lets a program start with.
const MAX_BYTES: u64 = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment {
    /// `HSA_XNACK`, if it is 0 or 1. The runtime ignores any other value.
    pub xnack: Option<bool>,
    /// `ROCR_VISIBLE_DEVICES`, then HIP's own list, which picks from what that leaves. `None` is
    /// every GPU, and also stands for a list that is not plain numbers.
    pub visible: [Option<Vec<usize>>; 2],
}

impl Environment {
    /// `None` when the process is gone.
    pub fn of(pid: u32) -> Option<Self> {
        let block = regular_file::read(&procfs::path(pid, "environ"), MAX_BYTES).ok()?;
        // That of a process which has let go of its memory reads as empty.
        (!block.is_empty() || procfs::path(pid, "exe").exists()).then(|| Self::parse(&block))
    }

    /// `block` is `NAME=VALUE` strings, each ended by a zero.
    pub fn parse(block: &[u8]) -> Self {
        let get = |name: &str| {
            let mut entries = block.split(|&byte| byte == 0);
            let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.filter(|value| !value.is_empty())
        };
        let xnack = match get("HSA_XNACK") {
            Some(b"0") => Some(false),
            Some(b"1") => Some(true),
            _ => None,
        };
        let hip = get("HIP_VISIBLE_DEVICES").or_else(|| get("CUDA_VISIBLE_DEVICES"));
        Self { xnack, visible: [get("ROCR_VISIBLE_DEVICES"), hip].map(|list| numbers(list?)) }
    }
}

fn numbers(list: &[u8]) -> Option<Vec<usize>> {
    str::from_utf8(list).ok()?.split(',').map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn only_the_values_that_the_runtime_knows_count() {
        let xnack = |block| Environment::parse(block).xnack;
        assert_eq!(xnack(b"MY_HSA_XNACK=0\0HSA_XNACK_X=0\0HSA_XNACK=1\0"), Some(true));
        assert_eq!(xnack(b"HSA_XNACK=0\0HSA_XNACK=1\0"), Some(false));
        assert_eq!(xnack(b"HSA_XNACK=true\0"), None);
    }

    #[test]
    fn hip_takes_cudas_list_when_its_own_is_empty() {
        let block =
            b"ROCR_VISIBLE_DEVICES=GPU-1f\0HIP_VISIBLE_DEVICES=\0CUDA_VISIBLE_DEVICES=2,0\0";
        assert_eq!(Environment::parse(block).visible, [None, Some(vec![2, 0])]);
    }

    #[test]
    fn an_empty_environment_is_told_from_a_process_that_has_ended() {
        let mut cat = Command::new("/bin/cat").env_clear().stdin(Stdio::piped()).spawn().unwrap();
        assert_eq!(Environment::of(cat.id()), Some(Environment::default()));
        drop(cat.stdin.take());
        while procfs::is_running(cat.id()) {
            std::thread::yield_now();
        }
        assert_eq!(Environment::of(cat.id()), None);
        cat.wait().unwrap();
    }
}
