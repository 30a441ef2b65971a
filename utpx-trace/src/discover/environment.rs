//! The variables that decide which AMD GPUs a process sees, and how it uses them.

use serde::{Deserialize, Serialize};

use super::procfs::Variables;

/// Recordings store it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Environment {
    /// `HSA_XNACK`, if it is 0 or 1. The runtime ignores any other value.
    pub xnack: Option<bool>,
    /// `ROCR_VISIBLE_DEVICES`, then HIP's own list, which picks from what that leaves. `None` is
    /// every GPU, and also stands for a list that is not plain numbers.
    pub visible: [Option<Vec<usize>>; 2],
}

impl Environment {
    pub fn of(variables: &Variables) -> Self {
        let get = |name| variables.get(name);
        let xnack = match get("HSA_XNACK") {
            Some(b"0") => Some(false),
            Some(b"1") => Some(true),
            _ => None,
        };
        let hip = get("HIP_VISIBLE_DEVICES").or_else(|| get("CUDA_VISIBLE_DEVICES"));
        Self { xnack, visible: [get("ROCR_VISIBLE_DEVICES"), hip].map(|list| numbers(list?)) }
    }

    /// Those of the machine's GPUs that the process sees, in its order. A list ends at its first
    /// number that names no GPU.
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
        let xnack = |block: &[u8]| Environment::of(&Variables(block.into())).xnack;
        assert_eq!(xnack(b"MY_HSA_XNACK=0\0HSA_XNACK_X=0\0HSA_XNACK=1\0"), Some(true));
        assert_eq!(xnack(b"HSA_XNACK=0\0HSA_XNACK=1\0"), Some(false));
        assert_eq!(xnack(b"HSA_XNACK=true\0"), None);
    }

    #[test]
    fn hip_takes_cudas_list_when_its_own_is_empty() {
        let block =
            b"ROCR_VISIBLE_DEVICES=GPU-1f\0HIP_VISIBLE_DEVICES=\0CUDA_VISIBLE_DEVICES=2,0\0";
        assert_eq!(Environment::of(&Variables(block.into())).visible, [None, Some(vec![2, 0])]);
    }
}
