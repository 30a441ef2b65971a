//! Who holds memory, call stacks, and the findings.

use e2e::Program;
use serde_json::{Value, json};

use crate::workdir::Workdir;

fn findings(process: &Value) -> Vec<&str> {
    process["findings"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

/// Each row's `key`, with its live device memory.
pub fn live(rows: &Value, key: &str) -> Value {
    let rows = rows.as_array().unwrap().iter();
    rows.map(|row| json!([row[key], row["memory"]["device"]["live_bytes"]])).collect()
}

#[e2e::test(root)]
fn a_leak_is_found_by_its_stack_and_distinguished_from_a_temporary() {
    let workdir = Workdir::with_behaviours();
    workdir.trace("--stacks -- ./behaviours leak");
    let process = workdir.process();
    let [leak, temporary] = process["allocation_sites"].as_array().unwrap().as_slice() else {
        panic!("{process:#}")
    };
    assert_eq!((&leak["live_allocations"], &leak["live_bytes"]), (&json!(150), &json!(150 << 20)));
    assert_eq!((&temporary["live_bytes"], &temporary["peak_bytes"]), (&json!(0), &json!(64 << 20)));
    let frames = leak["stack"].as_array().unwrap();
    let functions: Vec<_> = frames.iter().filter_map(|frame| frame["function"].as_str()).collect();
    assert_eq!(functions[..4], ["allocate", "remember_history", "train", "leak"], "{leak:#}");
    assert_eq!(functions.last(), Some(&"_start"));
    assert_eq!((&frames[1]["file"], &frames[1]["line"]), (&json!("behaviours.c"), &json!(18)));

    assert_eq!(findings(&process), ["steady_growth", "allocation_in_loop"], "{process:#}");
    let evidence = process["findings"][1]["evidence"][0].as_str().unwrap();
    assert!(evidence.contains("150 times, 149 of them after freeing"), "{evidence}");
}

#[e2e::test(root)]
fn pageable_and_tiny_copies_are_found_and_pinned_ones_are_not() {
    let workdir = Workdir::with_behaviours();
    workdir.trace("-- ./behaviours copies");
    let process = workdir.process();
    assert_eq!(findings(&process), ["pageable_copies", "tiny_copies"]);
    let copies = &process["copies"];
    assert_eq!(
        (&copies["pageable"]["bytes"], &copies["tiny"]["copies"]),
        (&json!(64 << 20), &json!(1000))
    );
    workdir.trace("-- ./behaviours copies pinned");
    assert_eq!(findings(&workdir.process()), [""; 0]);
}

#[e2e::test(root)]
fn memory_is_kept_by_device_and_by_the_library_behind_the_runtime() {
    let workdir = Workdir::with_behaviours();
    let layer = || Program::new("trace/layers.c").library().flag("-fomit-frame-pointer");
    let runtime = layer().flag("-DRUNTIME").flag("-Wl,-soname,libcudart.so.13").build().unwrap();
    workdir.install(&runtime, "libcudart.so.13");
    workdir.install(&layer().flag(runtime.to_str().unwrap()).build().unwrap(), "libtables.so");
    let tracer = workdir.tracer().env("GPU_SIM_DEVICES", "2");
    tracer.args(["--", "./behaviours", "spread", "libtables.so"]).finish().assert_success();
    let process = workdir.process();
    assert_eq!(live(&process["memory_by_device"], "device"), json!([[0, 1020], [1, 300]]));
    let expected = json!([["behaviours", 1020], ["libtables.so", 300]]);
    assert_eq!(live(&process["memory_by_library"], "library"), expected);
}

#[e2e::test(root)]
fn a_failed_allocation_shows_at_once_who_holds_the_memory() {
    let workdir = Workdir::with_behaviours();
    // The first holds until the second has ended.
    let script = "mkfifo life held; ./behaviours hold 300 <life >held & { read word <held; ./behaviours hold 2; } 3>life";
    let mut tracer = workdir.trace_script(script).spawn();
    tracer.wait_for("holding");
    tracer.send_line("");
    tracer.wait_for("2.0 MiB of device memory on device 0 in 1 allocation, from behaviours");
    let outcome = tracer.finish();
    let lines: Vec<_> = outcome.assert_success().stderr.lines().collect();
    assert!(
        lines[0].contains("failed to get 1.0 TiB on device 0 (cuMemAlloc_v2 gave code 2)"),
        "{outcome}"
    );
    let [hog, victim] = workdir.report().try_into().unwrap();
    assert!(lines[1].contains(&format!("pid {} (behaviours): 300.0 MiB", hog["pid"])), "{outcome}");
    assert_eq!(victim["failed_allocations"][0]["holders"][0]["pid"], hog["pid"]);
}
