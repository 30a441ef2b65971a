//! The agent's counters, read from outside.

use e2e::{Leg, Program, Run, needs_root};
use serde_json::json;

use crate::{build, status_of};

#[test]
fn the_block_shows_what_the_agent_writes_at_exit() {
    if needs_root() {
        return;
    }
    let mut program =
        Run::unprivileged(&build(Program::on_shim("phases.cpp"))).leg(Leg::Rewrite).spawn();
    program.send_line("");
    program.wait_for("phase 1 is right");
    let status = status_of(program.pid());
    let flags = ["injected", "hooked", "stopped", "fallback", "mirrored"].map(|name| &status[name]);
    assert_eq!(json!(flags), json!([false, true, false, "host", 1]));

    let outcome = program.finish();
    for (name, value) in outcome.assert_success().agent.lines[0].as_object().unwrap() {
        if !["schema", "pid", "command"].contains(&name.as_str()) {
            assert_eq!(status[name], *value, "{name}");
        }
    }
}
