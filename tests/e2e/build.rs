//! Tells the harness where Cargo's outputs are, and turns the list of cases into tests.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

#[path = "src/case.rs"]
#[allow(dead_code, reason = "only names and legs matter here")]
mod case;
#[path = "src/matrix.rs"]
mod matrix;

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    // OUT_DIR is PROFILE/build/PACKAGE/out. After copying a target directory, touch this file.
    let profile = out.ancestors().nth(3).expect("OUT_DIR is inside the profile's directory");
    println!("cargo::rustc-env=PROFILE_DIR={}", profile.display());
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=E2E_MATRIX");
    let all = matrix::is_whole_matrix();

    let mut tests = String::new();
    for case in case::Case::all() {
        let name = case.name;
        writeln!(tests, "mod {name} {{").unwrap();
        for runtime in case::Runtime::ALL {
            for (leg, setup) in matrix::Setup::runs(&case, runtime, all) {
                let function = format!("{}_{}{}", runtime.name(), leg.name(), setup.suffix());
                let how = format!("e2e::Runtime::{runtime:?}, e2e::Leg::{leg:?}, e2e::{setup:?}");
                writeln!(tests, "#[test] fn {function}() {{ crate::check({name:?}, {how}) }}")
                    .unwrap();
            }
        }
        tests.push_str("}\n");
    }
    fs::write(out.join("cases.rs"), tests).expect("OUT_DIR is writable");
}
