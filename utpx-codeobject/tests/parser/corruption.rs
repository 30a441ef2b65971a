//! Truncated and randomly damaged images keep the invariants, in bounded memory.

use std::panic;

use crate::build::{self, Host, Method, compressed, simple_bundle};
use crate::invariants;
use crate::peak::heap_of;

const MUTANTS: usize = 1500;
const MAX_CUTS: usize = 1500;
const MAX_HEAP: usize = 8 << 20;

/// SplitMix64, so that a seed always gives the same mutants.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }
}

/// Damages a few places, each at or just before one of `sites`.
fn mutate(image: &[u8], sites: &[usize], random: &mut Random) -> Vec<u8> {
    const EXTREMES: [u64; 5] = [0, 1 << 31, 1 << 63, u64::MAX - 7, u64::MAX];
    let mut mutant = image.to_vec();
    for _ in 0..=random.below(3) {
        let site = sites[random.below(sites.len())].saturating_sub(random.below(4));
        let rest = &mut mutant[site..];
        match random.below(3) {
            0 => rest[0] ^= 1 << random.below(8),
            1 => rest[0] = random.below(256) as u8,
            _ => {
                let len = rest.len().min(1 << random.below(4));
                let extreme = EXTREMES[random.below(EXTREMES.len())].to_le_bytes();
                rest[..len].copy_from_slice(&extreme[8 - len..]);
            }
        }
    }
    mutant
}

/// How many code objects `input` gave. `case` names it if it fails.
fn accepted(input: &[u8], case: &str) -> usize {
    let (result, peak) = heap_of(|| panic::catch_unwind(|| invariants::check(input)));
    assert!(peak <= MAX_HEAP, "{case}: {peak} bytes were held");
    result.unwrap_or_else(|_| panic!("{case} panicked"))
}

/// Tries mutants of a valid image, and every truncation of it (of a long one, an even sample).
pub fn check(image: &[u8], seed: u64) {
    let whole = accepted(image, "the sound image");
    assert!(whole > 0);
    for len in (0..image.len()).step_by(image.len().div_ceil(MAX_CUTS)) {
        assert!(accepted(&image[..len], &format!("the first {len} bytes")) <= whole);
    }

    // Most of a real image is padding, where damage tests nothing.
    let sites: Vec<_> = (0..image.len()).filter(|&index| image[index] != 0).collect();
    let random = &mut Random(seed);
    let noticed = (0..MUTANTS)
        .map(|n| accepted(&mutate(image, &sites, random), &format!("mutant {n} of seed {seed}")))
        .filter(|&count| count < whole)
        .count();
    assert!(noticed > MUTANTS / 10, "only {noticed} mutants reached anything that is parsed");
}

#[e2e::test]
fn a_damaged_code_object_is_survived() {
    check(&build::simple_object(), 3);
}

#[e2e::test]
fn a_damaged_plain_bundle_is_survived() {
    check(&simple_bundle(), 4);
}

#[e2e::test]
fn damaged_compressed_bundles_are_survived() {
    check(&compressed(1, Method::Zstd, &simple_bundle()), 5);
    check(&compressed(2, Method::Zlib, &simple_bundle()), 6);
    check(&compressed(3, Method::Zstd, &simple_bundle()), 7);
}

#[e2e::test]
fn damaged_host_files_are_survived() {
    let section = build::section(&[compressed(3, Method::Zstd, &simple_bundle()), simple_bundle()]);
    check(&section, 8);
    check(&build::host(Host::Ordinary, &section), 9);
    check(&build::host(Host::ExtendedNumbering, &simple_bundle()), 10);
}
