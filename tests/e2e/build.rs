//! Gives the harness the directory of Cargo's outputs.

use std::env;
use std::path::PathBuf;

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // OUT_DIR is PROFILE/build/PACKAGE/out. After copying a target directory, touch this file.
    let profile = out.ancestors().nth(3).expect("OUT_DIR is inside the profile's directory");
    println!("cargo::rustc-env=PROFILE_DIR={}", profile.display());
    println!("cargo::rerun-if-changed=build.rs");
}
