//! Every function that the libraries export has a class, and `docs/coverage.md` counts them.

use std::collections::BTreeSet;
use std::fs;

use goblin::elf::Elf;
use rocm::Stack;
use utpx_common::api::{MAX_ARGS, Op, SYMBOLS, Vendor, When};

e2e::main!();

/// What NVIDIA's drivers 580 and 595 export.
const CUDA_EXPORTS: &str = include_str!("libcuda_exports.txt");
const COVERAGE: &str = include_str!("../../docs/coverage.md");

fn assert_classified<'a>(vendor: Vendor, library: &str, exports: impl Iterator<Item = &'a str>) {
    let (mut counts, mut unclassified) = ([0; 4], Vec::new());
    for name in exports {
        match vendor.class(name) {
            Some(class) => counts[class as usize] += 1,
            None => unclassified.push(name),
        }
    }
    assert!(unclassified.is_empty(), "classify these in utpx-common/src/api: {unclassified:?}");
    let line = format!("| {library} | {} |", counts.map(|count| count.to_string()).join(" | "));
    assert!(COVERAGE.contains(&line), "docs/coverage.md should have the line `{line}`");
}

#[e2e::test]
fn every_export_of_the_cuda_driver_has_a_class() {
    assert_classified(Vendor::Cuda, "NVIDIA's drivers 580 and 595", CUDA_EXPORTS.lines());
}

#[e2e::test]
fn every_export_of_the_hip_runtimes_has_a_class() {
    for stack in Stack::tested() {
        let file = fs::read(e2e::or_skip(stack.find()).runtime_library()).unwrap();
        let elf = Elf::parse(&file).unwrap();
        let exports: BTreeSet<_> = (elf.dynsyms.iter())
            .filter(|symbol| symbol.is_function() && symbol.st_shndx != 0)
            .map(|symbol| &elf.dynstrtab[symbol.st_name])
            .collect();
        assert_classified(Vendor::Hip, &stack.to_string(), exports.into_iter());
    }
}

#[e2e::test]
fn no_function_is_classified_twice() {
    for &vendor in Vendor::ALL {
        let mut seen = BTreeSet::new();
        let guarded = vendor.guards().map(|guard| guard.name);
        for name in guarded.chain(vendor.harmless().iter().copied()) {
            assert!(seen.insert(name), "{name} is listed twice");
        }
        for name in vendor.harmless() {
            let has_row = SYMBOLS.iter().any(|symbol| symbol.name == *name);
            assert!(!has_row, "{name} has a row, and is listed as harmless");
        }
    }
}

#[e2e::test]
fn guards_read_only_words_that_a_hook_passes() {
    for guard in Vendor::ALL.iter().flat_map(|vendor| vendor.guards()) {
        let mut args = guard.checks.iter().filter_map(|check| check.arg());
        assert!(args.all(|arg| usize::from(arg) < MAX_ARGS), "{}", guard.name);
    }
}

#[e2e::test]
fn no_function_that_queues_work_has_a_guard() {
    for symbol in &SYMBOLS {
        let queues = matches!(
            symbol.op,
            Op::Copy { .. }
                | Op::CopyPitched { .. }
                | Op::CopyShaped { .. }
                | Op::CopyBatch { .. }
                | Op::Memset { .. }
                | Op::Launch { .. }
                | Op::GraphLaunch { .. }
                | Op::HostFunction { .. }
                | Op::Uses { when: When::DefaultStream | When::InStream(_), .. }
        );
        let guarded = symbol.vendor.guards().any(|guard| guard.name == symbol.name);
        assert!(!(queues && guarded), "{} would deadlock on a mirrored pointer", symbol.name);
    }
}

#[e2e::test]
fn the_page_explains_every_function_that_stops() {
    let (prose, _generated) = COVERAGE.split_once("<!--").unwrap();
    for guard in Vendor::ALL.iter().flat_map(|vendor| vendor.guards()) {
        let name = guard.name.trim_end_matches("_ptsz").trim_end_matches("_v2");
        assert!(!guard.stops() || prose.contains(&format!("`{name}`")), "{name}");
    }
}
