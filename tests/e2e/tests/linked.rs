//! Under `rewrite`, the search through linked blocks on the host does not go on for ever.

use e2e::{Leg, Outcome, Program, Run};

e2e::main!();

const NODES: u64 = 400;

fn run(node_bytes: &str, launches: &str, company: &str) -> Outcome {
    let run = Run::new(Program::on_shim("stress/linked.cpp").build().unwrap());
    let run = run.args([node_bytes, launches, company]).leg(Leg::Rewrite);
    let outcome = run.env("GPU_SIM_LAG_US", "0").finish();
    assert_eq!(outcome.assert_success().simulator.get("illegal_accesses"), 0, "{outcome}");
    outcome
}

fn gave_up(outcome: &Outcome) -> bool {
    outcome.warnings().iter().any(|warning| warning.contains("UTPX_ADDRESSING=same"))
}

#[e2e::test]
fn a_mirror_beside_a_long_list_is_given_up_with_a_warning() {
    // The program's last allocation is demoted as well, since the list comes to point to it.
    for (node_bytes, demoted) in [("2048", 2), ("4096", NODES + 2)] {
        let outcome = run(node_bytes, "400", "array");
        assert!(gave_up(&outcome) && outcome.agent.get("demoted") == demoted, "{outcome}");
    }
}

#[e2e::test]
fn a_mirror_that_a_graph_uses_is_kept() {
    let outcome = run("2048", "200", "graph");
    assert!(!gave_up(&outcome), "{outcome}");
}
