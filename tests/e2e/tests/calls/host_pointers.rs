//! Host memory that the library uses during a call can lie in an inaccessible block.

use e2e::{Leg, Program, Run};

fn assert_right_and_still_mirrored(case: &str) {
    let program = Program::on_shim("calls/host_pointers.cpp").source("cases/main.cpp");
    let program = program.build().unwrap();
    Run::new(&program).arg(case).finish().assert_success();
    for leg in [Leg::Same, Leg::Rewrite] {
        let outcome = Run::unprivileged(&program).arg(case).leg(leg).finish();
        assert_ne!(outcome.assert_success().agent.get("mirrored"), 0, "{outcome}");
        // Under `rewrite`, an array of pointers to mirrors demotes them.
        assert!(leg == Leg::Rewrite || outcome.agent.get("demoted") == 0, "{outcome}");
    }
}

#[e2e::test]
fn every_array_of_a_batch_of_copies_and_its_failed_index() {
    assert_right_and_still_mirrored("batch");
}

#[e2e::test]
fn the_attributes_of_a_copy_in_the_block_that_it_writes() {
    assert_right_and_still_mirrored("attributes");
}

#[e2e::test]
fn a_batch_of_volumes_and_its_failed_index() {
    assert_right_and_still_mirrored("volumes");
}

#[e2e::test]
fn outputs_whose_pointers_are_in_an_array() {
    assert_right_and_still_mirrored("inner_outputs");
}
