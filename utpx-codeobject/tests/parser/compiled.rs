//! What the real compilers emit.

use std::fs;
use std::process::Command;

use rocm::Stack;
use utpx_codeobject::{ArgumentKind, CodeObject, Error, fatbin_section, units};

use crate::{build, corruption, first_error, measure, outline, parse_all};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parser/sources");
const GFX90A: &str = "gfx90a:xnack-";
const BOTH: [&str; 2] = ["gfx1030", GFX90A];
const BARE: [&str; 3] = ["--cuda-device-only", "--no-gpu-bundle-output", "-c"];

/// Runs a compiler in the directory of the sources, and returns the file that it wrote.
fn output(compiler: &mut Command) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("output");
    let run = compiler.current_dir(SOURCES).arg("-o").arg(&file).output().unwrap();
    assert!(run.status.success(), "{compiler:?}: {}", String::from_utf8_lossy(&run.stderr));
    fs::read(file).unwrap()
}

/// `object` must be `first.hip`.
#[track_caller]
fn assert_first(object: &CodeObject) {
    let [mixed, nothing] = &object.kernels[..] else { panic!("{object:?}") };
    assert_eq!((&*mixed.name, &*mixed.symbol), ("mixed", "mixed.kd"));
    let layout: Vec<_> = mixed.explicit_arguments().map(|a| (a.offset, a.size, &a.kind)).collect();
    let expected = [
        (0, 8, &ArgumentKind::Pointer { read_only: false }),
        (8, 8, &ArgumentKind::Pointer { read_only: true }),
        (16, 8, &ArgumentKind::Pointer { read_only: false }),
        (24, 4, &ArgumentKind::ByValue),
        (32, 16, &ArgumentKind::ByValue),
    ];
    assert_eq!(layout, expected);
    // From version 5, `blockDim` comes from a hidden argument.
    let group_size = ArgumentKind::Hidden("hidden_group_size_x".into());
    assert_eq!(mixed.arguments.iter().any(|a| a.kind == group_size), object.version >= 5);
    assert_eq!((&*nothing.name, nothing.explicit_arguments().count()), ("nothing", 0));
}

fn check_bare_versions(stack: Stack, versions: &[u8]) {
    let toolchain = e2e::or_skip(stack.find());
    for &version in versions {
        let flag = format!("-mcode-object-version={version}");
        let image = output(toolchain.compiler(&["gfx1030"]).args(BARE).args([&flag, "first.hip"]));
        let [object] = &parse_all(&image)[..] else { panic!("one object was built") };
        assert_eq!((object.version, object.target.as_str()), (version, "gfx1030"));
        assert_first(object);
        assert_eq!(measure(&image), Ok(image.len()));
    }
}

#[e2e::test]
fn rocm_5_code_objects_of_versions_3_to_5_give_the_same_layout() {
    check_bare_versions(Stack::Rocm5, &[3, 4, 5]);
}

#[e2e::test]
fn rocm_6_code_objects_of_versions_4_to_6_give_the_same_layout() {
    check_bare_versions(Stack::Rocm6, &[4, 5, 6]);
}

#[e2e::test]
fn genco_output_holds_each_architecture() {
    let toolchain = e2e::or_skip(Stack::Rocm5.find());
    let image = output(toolchain.compiler(&BOTH).args(["--genco", "first.hip"]));
    assert_eq!(outline(&image), ["0 gfx1030", "0 gfx90a:xnack-"]);
    parse_all(&image).iter().for_each(assert_first);
    assert_eq!(measure(&image), Ok(image.len()));
    corruption::check(&image, 1);
}

#[e2e::test]
fn a_compressed_bundle_holds_each_architecture() {
    let toolchain = e2e::or_skip(Stack::Rocm6.find());
    let flags = ["--cuda-device-only", "--offload-compress", "first.hip"];
    let image = output(toolchain.compiler(&BOTH).args(flags));
    assert!(image.starts_with(b"CCOB\x02\0"));
    assert_eq!(outline(&image), ["0 gfx1030", "0 gfx90a:xnack-"]);
    parse_all(&image).iter().for_each(assert_first);
    assert_eq!(measure(&image), Ok(image.len()));
    corruption::check(&image, 2);

    // The same stream under a version 1 header, which lacks the total size.
    let old = [b"CCOB\x01\0\x01\0", &image[12..]].concat();
    assert_eq!(parse_all(&old), parse_all(&image));
    assert_eq!(measure(&old), Ok(old.len()));
}

#[e2e::test]
fn a_program_holds_each_translation_unit_for_each_architecture() {
    let toolchain = e2e::or_skip(Stack::Rocm5.find());
    let program = output(toolchain.compiler(&BOTH).args(["first.hip", "second.hip"]));
    assert_eq!(outline(&program), ["0 gfx1030", "0 gfx90a:xnack-", "1 gfx1030", "1 gfx90a:xnack-"]);
    let objects = parse_all(&program);
    assert_first(&objects[1]);
    assert_eq!(objects[3].kernels[0].name, "_Z4fillIdEvT_PS0_");
    for unit in units(&program).unwrap() {
        assert_eq!(measure(&program[unit.offset..]), Ok(unit.bytes.len()));
    }
}

#[e2e::test]
fn a_shared_library_mixes_compressed_and_plain_units() {
    let toolchain = e2e::or_skip(Stack::Rocm6.find());
    let dir = tempfile::tempdir().unwrap();
    let object = |name, flags: &[&str]| {
        let path = dir.path().join(name);
        let bytes = output(toolchain.compiler(&[GFX90A]).args(["-c", "-fPIC"]).args(flags));
        fs::write(&path, bytes).unwrap();
        path
    };
    let first = object("first.o", &["--offload-compress", "first.hip"]);
    let second = object("second.o", &["second.hip"]);
    let link = ["-shared", "-Wl,--section-start=.hip_fatbin=0x7000000"];
    let library = output(Command::new("cc").args(link).args([&first, &second]));

    let compressed: Vec<_> = units(&library).unwrap().map(|unit| unit.is_compressed()).collect();
    assert_eq!(compressed, [true, false]);
    assert_eq!(outline(&library), ["0 gfx90a:xnack-", "1 gfx90a:xnack-"]);
    assert_first(&parse_all(&library)[0]);
    assert_eq!(parse_all(&fs::read(first).unwrap()), parse_all(&library)[..1]);

    let mut bytes_read = 0;
    let section = fatbin_section(|offset, len| {
        bytes_read += len;
        library.get(offset..offset + len)
    })
    .unwrap();
    assert!(bytes_read < 4096, "{bytes_read} bytes were read");
    assert_eq!(section.address, 0x700_0000);
    assert_eq!(parse_all(&library[section.offset..][..section.len]), parse_all(&library));
}

#[e2e::test]
fn a_bundle_of_bitcode_is_unsupported() {
    let toolchain = e2e::or_skip(Stack::Rocm6.find());
    let flags = ["--cuda-device-only", "--gpu-bundle-output", "-emit-llvm", "-c", "first.hip"];
    let image = output(toolchain.compiler(&[GFX90A]).args(flags));
    assert_eq!(first_error(&image), Error::Unsupported("LLVM bitcode".into()));
}

#[e2e::test]
fn the_elf_flags_name_the_target_that_the_compiler_was_given() {
    let toolchain = e2e::or_skip(Stack::Rocm6.find());
    let targets = "gfx803 gfx900:xnack+ gfx902 gfx904 gfx906:sramecc-:xnack+ gfx908 gfx909 \
        gfx90a:sramecc+:xnack- gfx90c gfx940 gfx941 gfx942 gfx1010 gfx1011 gfx1012 gfx1013 gfx1030 \
        gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 \
        gfx1151 gfx1152 gfx1200 gfx1201 gfx9-generic gfx10-1-generic gfx10-3-generic \
        gfx11-generic gfx12-generic";
    for target in targets.split(' ') {
        let clang = toolchain.compiler(&[]).get_program().to_owned();
        let flags = ["--target=amdgcn-amd-amdhsa", "-mcode-object-version=6", "-nogpulib", "-c"];
        let cpu = format!("-mcpu={target}");
        let unlinked = output(Command::new(clang).args(flags).args([&cpu, "-xc", "/dev/null"]));
        assert_eq!(outline(&unlinked), [format!("0 {target}")]);

        // The same flags, over metadata that does not name the target.
        let mut unnamed = build::simple_object();
        unnamed[build::ELF_FLAGS].copy_from_slice(&unlinked[build::ELF_FLAGS]);
        assert_eq!(outline(&unnamed), [format!("0 {target}")]);
    }
}

#[e2e::test]
fn a_program_without_gpu_code_says_so() {
    assert_eq!(first_error(&fs::read("/bin/sh").unwrap()), Error::NoDeviceCode);
}
