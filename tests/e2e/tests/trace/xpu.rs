//! Kunlun's XPU runtime, which is traced and never hooked.

use e2e::Program;
use serde_json::json;

use crate::memory::live;
use crate::workdir::{Workdir, kernels};

#[e2e::test(root)]
fn a_fake_xpu_runtime_is_traced() {
    let workdir = Workdir::new();
    let flags = ["-O0", "-DRUNTIME", "-Wl,-soname,libxpurt.so"];
    let runtime = flags
        .into_iter()
        .fold(Program::new("trace/xpu.c").library(), Program::flag)
        .build()
        .unwrap();
    workdir.install(&runtime, "libxpurt.so");
    workdir.install(
        &Program::new("trace/xpu.c").flag(runtime.to_str().unwrap()).build().unwrap(),
        "xpu",
    );
    let mut tracer = workdir.tracer().args(["--events", "--", "./xpu"]).spawn();
    tracer.wait_for("failed to get 7 B on device 1");
    tracer.finish().assert_success();
    let process = workdir.process();
    assert_eq!(process["calls"].as_object().unwrap().len(), 9, "{process:#}");
    assert_eq!(
        (&process["vendors"], kernels(&process)),
        (&json!(["xpu"]), vec![("scale_kernel", 1)])
    );
    assert_eq!(live(&process["memory_by_device"], "device"), json!([[0, 0], [1, 20]]));
    let copied = ["host_to_device", "device_to_host", "device_to_device"]
        .map(|it| &process["copied_bytes"][it]);
    assert_eq!(copied, [1, 2, 4]);
}
