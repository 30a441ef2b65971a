//! Bundles, sections and wrappers that no compiler here emits.

use utpx_codeobject::{Error, WRAPPER_LEN, code_objects, units, wrapped_image};

use crate::build::{self, Host, Method, compressed, simple_bundle, simple_object};
use crate::{first_error, measure, outline, parse_all};

fn unsupported(what: &str) -> Error {
    Error::Unsupported(what.into())
}

#[test]
fn every_compressed_version_and_method_gives_the_plain_result() {
    let plain = simple_bundle();
    for version in 1..=3 {
        for method in [Method::Zlib, Method::Zstd] {
            let image = compressed(version, method, &plain);
            assert_eq!(parse_all(&image), parse_all(&plain), "{version} {method:?}");
            match (version, method) {
                (1, Method::Zlib) => assert!(matches!(measure(&image), Err(Error::Unsupported(_)))),
                _ => assert_eq!(measure(&image), Ok(image.len())),
            }
        }
    }
}

#[test]
fn a_version_1_stream_of_several_blocks_is_measured() {
    let image = build::ccob(1, Method::Zstd, 3 << 17, &build::zstd_zeros(17, 3));
    assert_eq!(measure(&image), Ok(image.len()));
}

#[test]
fn unknown_versions_and_methods_are_unsupported() {
    let future = compressed(4, Method::Zstd, &simple_bundle());
    assert_eq!(first_error(&future), unsupported("compressed bundle version 4"));

    let mut method = compressed(2, Method::Zstd, &simple_bundle());
    method[6] = 9;
    assert_eq!(first_error(&method), unsupported("compression method 9"));

    for (abi, version) in [(0, 2), (5, 7)] {
        let mut object = simple_object();
        object[build::ELF_ABI_VERSION] = abi;
        assert_eq!(first_error(&object), unsupported(&format!("code object version {version}")));
    }
}

#[test]
fn bundles_do_not_nest() {
    let once = compressed(2, Method::Zstd, &simple_bundle());
    let twice = compressed(2, Method::Zstd, &once);
    assert!(first_error(&twice).to_string().ends_with("it holds no plain bundle"));
    let nested = build::bundle(&[("gfx906", &once)]);
    assert_eq!(first_error(&nested), unsupported("a bundle inside a bundle"));
}

#[test]
fn a_bad_entry_hides_no_other() {
    let good = simple_object();
    let mut image = build::bundle(&[
        ("gfx900", &good),
        ("amdgcnspirv", b"\x03\x02\x23\x07\0\0\x01\0"),
        ("gfx908", &good[..100]),
        ("gfx1100", &good),
    ]);
    image[build::FIRST_ENTRY_LEN].fill(0xff);
    let expected = [
        "translation unit 0, gfx900: the bundle entry is cut short",
        "translation unit 0, amdgcnspirv: SPIR-V is not supported",
        "translation unit 0, gfx908: the ELF program header table is cut short",
        "0 gfx1100",
        "1 gfx906",
        "1 gfx1100",
    ];
    assert_eq!(outline(&build::section(&[image, simple_bundle()])), expected);
}

#[test]
fn a_bad_unit_hides_no_other_and_keeps_its_number() {
    let plain = build::bundle(&[("gfx906", &simple_object())]);
    let section = build::section(&[
        compressed(1, Method::Zlib, &plain),
        compressed(9, Method::Zstd, &plain),
        compressed(3, Method::Zstd, &plain),
        vec![0xaa; 5000],
        plain,
    ]);
    let expected = [
        "0 gfx906",
        "translation unit 1: compressed bundle version 9 is not supported",
        "2 gfx906",
        "translation unit 3: not a 64-bit ELF file or a clang offload bundle",
        "4 gfx906",
    ];
    assert_eq!(outline(&section), expected);
    assert_eq!(outline(&build::host(Host::Ordinary, &section)), expected);
    assert_eq!(outline(&build::host(Host::ExtendedNumbering, &section)), expected);
}

#[test]
fn entries_for_other_devices_are_listed_but_not_parsed() {
    let good = simple_object();
    let image = build::bundle(&[
        ("gfx90a:xnack+", b"garbage"),
        ("gfx90a:xnack-", &good),
        ("gfx11-generic", b"garbage"),
    ]);
    let walk = code_objects(&image).unwrap().for_device("gfx90a:sramecc+:xnack-");
    let parsed: Vec<_> = walk.map(|object| object.unwrap().target.to_string()).collect();
    assert_eq!(parsed, ["gfx90a:xnack-"]);

    let bundle = units(&image).unwrap().next().unwrap().open().unwrap();
    let listed: Vec<_> = bundle.entries().map(|e| e.target().unwrap().processor()).collect();
    assert_eq!(listed, ["gfx90a", "gfx90a", "gfx11-generic"]);
}

#[test]
fn a_wrapper_gives_the_address_of_its_image_unless_the_code_is_elsewhere() {
    let unwrap = |magic: u32, version: u32| {
        let mut wrapper = [0; WRAPPER_LEN];
        wrapper[..4].copy_from_slice(&magic.to_le_bytes());
        wrapper[4..8].copy_from_slice(&version.to_le_bytes());
        wrapper[8..16].copy_from_slice(&0x7f00_1234_5000_u64.to_le_bytes());
        wrapped_image(&wrapper)
    };
    assert_eq!(unwrap(0x4849_5046, 1), Ok(0x7f00_1234_5000));
    assert_eq!(unwrap(0x4849_5046, 2), Err(unsupported("fat binary wrapper version 2")));
    let external = unsupported("GPU code kept in outside archives (HIPK)");
    assert_eq!(unwrap(0x4b50_4948, 1), Err(external.clone()));
    assert_eq!(measure(b"HIPK"), Err(external));
}

#[test]
fn a_host_file_whose_code_was_moved_out_is_unsupported() {
    let error = first_error(&build::host(Host::Emptied, &simple_bundle()));
    assert!(matches!(&error, Error::Unsupported(what) if what.contains("HIPK")), "{error}");
}

#[test]
fn an_unknown_image_is_refused_after_four_bytes() {
    assert_eq!(measure(b"text"), Err(Error::Unrecognized));
}
