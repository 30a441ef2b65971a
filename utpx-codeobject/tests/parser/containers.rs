//! Bundles and sections that no compiler here emits.

use utpx_codeobject::Error;

use crate::build::{self, Host, Method, compressed, simple_bundle, simple_object};
use crate::{first_error, measure, outline, parse_all};

fn unsupported(what: &str) -> Error {
    Error::Unsupported(what.into())
}

#[e2e::test]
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

#[e2e::test]
fn a_version_1_stream_of_several_blocks_is_measured() {
    let image = build::ccob(1, Method::Zstd, 3 << 17, &build::zstd_zeros(17, 3));
    assert_eq!(measure(&image), Ok(image.len()));
}

#[e2e::test]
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

#[e2e::test]
fn bundles_do_not_nest() {
    let once = compressed(2, Method::Zstd, &simple_bundle());
    let twice = compressed(2, Method::Zstd, &once);
    assert!(first_error(&twice).to_string().ends_with("it holds no plain bundle"));
    let nested = build::bundle(&[("gfx906", &once)]);
    assert_eq!(first_error(&nested), unsupported("a bundle inside a bundle"));
}

#[e2e::test]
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

#[e2e::test]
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

#[e2e::test]
fn an_image_whose_code_is_elsewhere_is_unsupported() {
    assert_eq!(measure(b"HIPK"), Err(unsupported("GPU code kept in outside archives (HIPK)")));
}

#[e2e::test]
fn a_host_file_whose_code_was_moved_out_is_unsupported() {
    let error = first_error(&build::host(Host::Emptied, &simple_bundle()));
    assert!(matches!(&error, Error::Unsupported(what) if what.contains("HIPK")), "{error}");
}

#[e2e::test]
fn an_unknown_image_is_refused_after_four_bytes() {
    assert_eq!(measure(b"text"), Err(Error::Unrecognized));
}
