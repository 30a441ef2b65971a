//! Checks the parser's invariants on arbitrary input. In `utpx-codeobject`, on stable Rust:
//!
//! ```sh
//! cargo fuzz run --sanitizer none parse -- -rss_limit_mb=6144
//! ```
//!
//! Seed `fuzz/corpus/parse` with compiler output first, such as that of `hipcc --genco`. The
//! memory limit leaves room for a bundle of `MAX_DECOMPRESSED_LEN` and its window.

#![no_main]

#[path = "../../tests/parser/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    invariants::check(input);
});
