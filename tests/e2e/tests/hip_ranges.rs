//! What AMD's kernel driver requires of the host memory that has been registered with it.

use e2e::{Hip, Leg, Program};

e2e::main!();

/// Between them, these free pinned mirrors, a demoted one and parts of slabs, and discard pages.
#[e2e::test(hip)]
fn no_registered_range_changes_before_it_is_unmapped(hip: &Hip) {
    let watcher = Program::new("hip/live_ranges.c").library().build().unwrap();
    let preloads = format!("{} {}", e2e::agent().display(), watcher.display());
    for case in [
        "discarded_pages_read_as_zeros_on_both_sides",
        "largest_small_array_is_freed_and_reused_beside_a_live_one",
        "demoted_array_is_freed_and_its_address_reused",
    ] {
        let run = hip.run(hip.cases_program().build().unwrap()).arg(case).leg(Leg::Rewrite);
        let outcome = run.env("LD_PRELOAD", &preloads).finish();
        assert!(outcome.assert_success().stdout.contains("registered"), "{outcome}");
        assert!(!outcome.stderr.contains("live range"), "{case}: {outcome}");
    }
}
