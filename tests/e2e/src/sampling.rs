//! The seed that chooses which part of an expensive test runs.
//!
//! Every sample is a function of the seed alone, and consecutive seeds cover the whole test.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// Sets the seed, which is otherwise random.
pub const SEED: &str = "E2E_SEED";

pub fn seed() -> u32 {
    static CHOSEN: LazyLock<u32> = LazyLock::new(|| match env::var(SEED) {
        Ok(text) => text.parse().unwrap_or_else(|error| panic!("{SEED}={text}: {error}")),
        Err(_) => (RandomState::new().hash_one(()) % 1_000_000) as u32,
    });
    *CHOSEN
}

/// Whether `E2E_MATRIX=all` asks for every combination, in place of a sample.
pub fn is_whole_matrix() -> bool {
    env::var_os("E2E_MATRIX").is_some_and(|value| value == "all")
}

/// One in `stride` of the numbers from 1, chosen by the seed; with `E2E_MATRIX=all`, all of them.
pub fn sampled_steps(stride: usize) -> impl Iterator<Item = usize> {
    steps(seed(), if is_whole_matrix() { 1 } else { stride })
}

fn steps(seed: u32, stride: usize) -> impl Iterator<Item = usize> {
    (1 + seed as usize % stride..).step_by(stride)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn as_many_consecutive_seeds_as_the_stride_take_each_step_once() {
        let mut taken: Vec<_> = (500..507).flat_map(|seed| steps(seed, 7).take(10)).collect();
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter(1..=70));
    }
}
