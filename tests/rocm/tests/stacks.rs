//! Each stack builds a program that runs on its own runtime.

use std::path::Path;
use std::process::Command;

use e2e::Hip;
use rocm::Stack;

e2e::main!();

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn check(stack: Stack, version: &str) {
    let toolchain = e2e::or_skip(stack.find());
    assert_eq!(toolchain.stack(), stack);
    assert!(toolchain.runtime_library().exists());
    assert!(toolchain.hip_include_dir().join("hip/hip_runtime.h").exists());

    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("version");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version.hip");
    stdout(toolchain.compiler(&["gfx90a"]).arg(source).arg("-o").arg(&program));
    let printed = stdout(Command::new(&program).envs(toolchain.runtime_env(&[]).unwrap()));
    assert!(printed.starts_with(version), "{printed}");

    let drm = dir.path().join("libdrm_amdgpu.so.1");
    stdout(Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(&drm));
    let variables = toolchain.runtime_env(&[dir.path()]).unwrap();
    let loaded = stdout(Command::new(&program).envs(variables).env("LD_TRACE_LOADED_OBJECTS", "1"));
    assert!(loaded.contains(drm.to_str().unwrap()), "{loaded}");
}

#[e2e::test]
fn rocm_5_programs_run_on_5_2_with_a_replaceable_libdrm() {
    check(Stack::Rocm5, "5.2");
}

#[e2e::test]
fn rocm_6_programs_run_on_6_3_with_a_replaceable_libdrm() {
    check(Stack::Rocm6, "6.3");
}

#[e2e::test(rocm7)]
fn rocm_7_programs_run_on_7_with_a_replaceable_libdrm(_: &Hip) {
    check(Stack::Rocm7, "7.");
}
