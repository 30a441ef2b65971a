//! Memory that is created apart from its addresses.

use e2e::Program;
use serde_json::{Value, json};

use crate::memory::live;
use crate::workdir::Workdir;

const MIB: u64 = 1 << 20;

fn workdir() -> Workdir {
    let workdir = Workdir::new();
    workdir.install_with_driver(|| Program::new("trace/segments.c"), "segments");
    workdir
}

#[e2e::test(root)]
fn memory_lives_until_its_last_reference_and_its_last_mapping_are_gone() {
    let workdir = workdir();
    workdir.trace("--record file -- ./segments");
    let process = workdir.process();
    let (device, pinned) = (&process["memory"]["device"], &process["memory"]["pinned"]);
    let expected = json!({
        "allocations": 10, "live_allocations": 5, "live_bytes": 54 * MIB, "peak_bytes": 100 * MIB
    });
    assert_eq!((device, &pinned["live_bytes"]), (&expected, &json!(6 * MIB)));
    let by_device = json!([[null, 0], [0, 40 * MIB], [1, 14 * MIB]]);
    assert_eq!(live(&process["memory_by_device"], "device"), by_device);
    let largest = process["largest_live"].as_array().unwrap().iter();
    let addresses: Value = largest.map(|it| it["address"].clone()).collect();
    assert_eq!(addresses, json!(["0x6400000", "0x7800000", null, "0x12c00000", "0xdc00000", null]));
    assert_eq!(process["copied_bytes"]["host_to_device"], 77);
    let failed = &process["failed_allocations"][0];
    assert_eq!([&failed["device"], &failed["holders"][0]["bytes"]], [1, 14 * MIB]);

    let replayed = workdir.run(e2e::tracer()).args(["report", "-f", "json", "file"]).finish();
    let replayed: Value = serde_json::from_str(&replayed.assert_success().stdout).unwrap();
    assert_eq!(replayed["processes"][0], process);
}

#[e2e::test(root)]
fn memory_from_before_the_attach_counts_once_from_its_next_mapping() {
    let workdir = workdir();
    let mut target = workdir.run(workdir.path("segments")).arg("late").spawn();
    target.wait_for("ready");
    let mut tracer = workdir.tracer().arg("--pid").arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    target.send_line("");
    target.finish().assert_success();
    tracer.finish().assert_success();
    let device = &workdir.process()["memory"]["device"];
    assert_eq!([&device["live_bytes"], &device["peak_bytes"]], [10 * MIB, 30 * MIB]);
}
