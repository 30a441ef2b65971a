//! No page is free within a jump's reach of the library.

use e2e::{Leg, Program, Run};

use crate::{Driver, Stepper, assert_counted, detach};

fn crowded(driver: &Driver) -> Run {
    let library = Program::new("hooks/crowded.c").library().flag("-DLIBRARY");
    driver.run(e2e::compile("hooks/crowded.c")).arg(e2e::or_fail(library.build()))
}

#[e2e::test]
fn a_preloaded_agent_needs_no_free_page_near_the_library() {
    let driver = Driver::new();
    for leg in [Leg::Same, Leg::Rewrite] {
        // Under any other fallback the hooks are installed before relocation fills those pages.
        let run = crowded(&driver).leg(leg).env("UTPX_FALLBACK", "native");
        let mut program = Stepper::start(run.env("UTPX_LOG", "info"));
        program.step(&["", ""]);
        let outcome = program.assert_mirrored(2);
        assert!(outcome.stderr.contains("through a relay"), "{outcome}");
        assert!(!outcome.stderr.contains("unguarded"), "{outcome}");
        assert_eq!(outcome.simulator.get("managed_allocations"), 0);
    }
}

#[e2e::test(root)]
fn an_injected_agent_needs_no_free_page_near_the_library_and_works_with_probes() {
    let driver = Driver::new();
    let mut program = Stepper::start(crowded(&driver));
    program.inject();
    program.step(&[""]);
    let tracing = program.attach(&[]);
    program.step(&["", ""]);
    assert_counted(&detach(tracing), 2);
    program.step(&[""]);
    program.assert_mirrored(4);
}
