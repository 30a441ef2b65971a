//! The environment variables that decide which AMD GPUs a process sees, and whether XNACK is on.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// `HSA_XNACK`, if it is 0 or 1. The runtime ignores any other value.
    pub xnack: Option<bool>,
    /// `ROCR_VISIBLE_DEVICES`, then HIP's own list, which picks from what that leaves. `None` is
    /// every GPU, and also stands for a list that is not plain numbers.
    pub visible: [Option<Vec<usize>>; 2],
}

impl Environment {
    /// `get` gives a variable's value, unless it is unset or empty.
    pub fn of<'a>(get: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        let xnack = match get("HSA_XNACK") {
            Some(b"0") => Some(false),
            Some(b"1") => Some(true),
            _ => None,
        };
        let hip = get("HIP_VISIBLE_DEVICES").or_else(|| get("CUDA_VISIBLE_DEVICES"));
        Self { xnack, visible: [get("ROCR_VISIBLE_DEVICES"), hip].map(|list| numbers(list?)) }
    }

    /// From `NAME=VALUE` strings that each end in a zero.
    #[cfg(test)]
    pub(crate) fn of_block(block: &[u8]) -> Self {
        Self::of(|name| {
            let mut entries = block.split(|&byte| byte == 0);
            let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.filter(|value| !value.is_empty())
        })
    }

    /// The GPUs that are visible to the process, in its order. A list ends at the first number that
    /// is out of range.
    pub fn visible_of<G: Clone>(&self, gpus: &[G]) -> Vec<G> {
        self.visible.iter().flatten().fold(gpus.to_vec(), |gpus, list| {
            list.iter().take(gpus.len()).map_while(|&index| gpus.get(index).cloned()).collect()
        })
    }
}

fn numbers(list: &[u8]) -> Option<Vec<usize>> {
    str::from_utf8(list).ok()?.split(',').map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_values_that_the_runtime_knows_count() {
        let xnack = |block: &[u8]| Environment::of_block(block).xnack;
        assert_eq!(xnack(b"MY_HSA_XNACK=0\0HSA_XNACK_X=0\0HSA_XNACK=1\0"), Some(true));
        assert_eq!(xnack(b"HSA_XNACK=0\0HSA_XNACK=1\0"), Some(false));
        assert_eq!(xnack(b"HSA_XNACK=true\0"), None);
    }

    #[test]
    fn hip_takes_cudas_list_when_its_own_is_empty() {
        let block =
            b"ROCR_VISIBLE_DEVICES=GPU-1f\0HIP_VISIBLE_DEVICES=\0CUDA_VISIBLE_DEVICES=2,0\0";
        assert_eq!(Environment::of_block(block).visible, [None, Some(vec![2, 0])]);
    }
}
