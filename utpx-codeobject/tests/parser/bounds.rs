//! Input that is built to cost much time or memory.

use std::thread;

use utpx_codeobject::limits::*;
use utpx_codeobject::{Error, code_objects, image_len};

use crate::build::{self, Method, ccob, code_object, zstd_zeros};
use crate::peak::heap_of;
use crate::{first_error, measure};

/// The error that `input` gives, which must come without taking much memory.
#[track_caller]
fn cheap_error(input: &[u8]) -> Error {
    let (error, peak) = heap_of(|| first_error(input));
    assert!(peak < 4 << 20, "{peak} bytes were held");
    error
}

fn passed_limit(error: &Error) -> Option<usize> {
    if let Error::TooLarge { limit, .. } = error { Some(*limit) } else { None }
}

#[e2e::test]
fn a_bomb_that_states_its_size_is_not_decompressed() {
    let bomb = ccob(3, Method::Zstd, 8 << 30, &zstd_zeros(17, 1 << 16));
    assert_eq!(passed_limit(&cheap_error(&bomb)), Some(MAX_DECOMPRESSED_LEN));
}

#[e2e::test]
fn a_bomb_that_understates_its_size_is_cut_off() {
    let zlib = miniz_oxide::deflate::compress_to_vec_zlib(&vec![0; 8 << 20], 1);
    for (method, stream) in [
        (Method::Zstd, zstd_zeros(17, 1 << 16)),
        (Method::Zstd, zstd_zeros(30, 1 << 16)),
        (Method::Zlib, zlib),
    ] {
        assert!(matches!(cheap_error(&ccob(3, method, 4096, &stream)), Error::Corrupt { .. }));
    }
}

#[e2e::test]
fn an_overstated_size_reserves_nothing() {
    let zlib = miniz_oxide::deflate::compress_to_vec_zlib(b"little", 1);
    for (method, stream) in [(Method::Zstd, zstd_zeros(30, 1)), (Method::Zlib, zlib)] {
        let image = ccob(3, method, MAX_DECOMPRESSED_LEN, &stream);
        assert!(matches!(cheap_error(&image), Error::Corrupt { .. }));
    }
}

#[e2e::test]
fn a_walk_ends_when_its_budget_is_spent() {
    let unit = ccob(3, Method::Zstd, MAX_DECOMPRESSED_LEN, &zstd_zeros(17, 1));
    let affordable = MAX_WALK_LEN / MAX_DECOMPRESSED_LEN;
    let section = build::section(&vec![unit; affordable + 5]);
    let last = code_objects(&section).unwrap().last().unwrap().unwrap_err();
    assert_eq!((last.unit, passed_limit(&last.error)), (affordable, Some(MAX_WALK_LEN)));
}

#[e2e::test]
fn a_walk_ends_after_too_many_units() {
    let section = build::bundle(&[]).repeat(MAX_UNITS + 5);
    let steps: Vec<_> = code_objects(&section).unwrap().collect();
    let [Err(last)] = &steps[..] else { panic!("{steps:?}") };
    assert_eq!((last.unit, passed_limit(&last.error)), (MAX_UNITS, Some(MAX_UNITS)));
}

#[e2e::test]
fn a_bundle_table_is_bounded() {
    let crowded = build::bundle(&vec![("gfx906", &[][..]); MAX_ENTRIES]);
    assert_eq!(passed_limit(&cheap_error(&crowded)), Some(MAX_ENTRIES));
    let wordy = build::bundle(&[(&"x".repeat(MAX_ENTRY_ID_LEN), &[])]);
    assert_eq!(passed_limit(&cheap_error(&wordy)), Some(MAX_ENTRY_ID_LEN));
}

#[e2e::test]
fn an_image_that_claims_to_be_huge_is_not_measured() {
    let mut image = build::simple_bundle();
    image[build::FIRST_ENTRY_LEN].copy_from_slice(&MAX_IMAGE_LEN.to_le_bytes());
    assert_eq!(passed_limit(&measure(&image).unwrap_err()), Some(MAX_IMAGE_LEN));
}

#[e2e::test]
fn measuring_stops_in_endless_empty_blocks() {
    let start = ccob(1, Method::Zstd, 0, &zstd_zeros(17, 0));
    let zeros = [0; 8];
    let measured = image_len(|offset, len| start.get(offset..offset + len).or(zeros.get(..len)));
    assert_eq!(passed_limit(&measured.unwrap_err()), Some(MAX_ZSTD_BLOCKS));
}

#[e2e::test]
fn a_list_that_claims_billions_of_kernels_reserves_little() {
    let document = b"\x81\xaeamdhsa.kernels\xdd\xff\xff\xff\xff".to_vec();
    assert!(matches!(cheap_error(&code_object(&[document])), Error::Corrupt { .. }));
}

#[e2e::test]
fn deeply_nested_metadata_fits_a_small_stack() {
    let image = code_object(&[[&b"\x81\xa1x"[..], &[0x91; 100_000]].concat()]);
    let parser = thread::Builder::new().stack_size(128 << 10).spawn(move || first_error(&image));
    let error = parser.unwrap().join().unwrap();
    assert!(error.to_string().contains("depth limit"), "{error}");
}
