//! Stubs, forwarders and tools: libraries that export the driver's functions and are not the driver.

use e2e::{Run, simulator};

use crate::{assert_mirrored, front, front_of, injected, named, steps, under_agent};

const DRIVER_S_NAME: &str = "-Wl,-soname,libcuda.so.1";

/// `./front` forwards to `./real`.
fn behind(flags: &[&str], plan: &str) -> Run {
    let real = named("real", &simulator());
    steps(plan).beside(&front(flags)).beside(&real.0).env("REAL_DRIVER", "./real")
}

#[e2e::test]
fn a_stub_causes_no_message_alone_or_before_the_driver() {
    let stub = |plan| under_agent(behind(&["-DSTUB", DRIVER_S_NAME], plan));
    let outcome = stub("open ./front try-start");
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("start: 34\nright\n", ""), "{outcome}");
    assert_mirrored(&stub("open ./front try-start open ./real use"), 1);
}

#[e2e::test]
fn an_array_is_shared_by_calls_through_a_forwarder_and_direct_calls() {
    let plan = "open ./front allocate launch open ./real launch shift other launch check try-free \
                other allocate other launch check try-free";
    for flags in
        [&[DRIVER_S_NAME][..], &["-DJUMPS", DRIVER_S_NAME], &["-DLARGE"], &["-DLARGE", "-DJUMPS"]]
    {
        let outcome = under_agent(behind(flags, plan));
        assert_mirrored(&outcome, 2);
        assert_eq!(outcome.stdout, "free: 0\nfree: 0\nright\n", "{flags:?}");
    }
}

#[e2e::test]
fn a_tool_that_wraps_a_few_functions_causes_no_message() {
    let tool = front_of(&["cuMemAllocManaged", "cuLaunchKernel"], &["-DLARGE"]);
    assert_mirrored(&under_agent(steps("open ./front open libcuda.so.1 use").beside(&tool)), 1);
}

#[e2e::test(root)]
fn injection_ignores_a_stub_and_a_forwarder() {
    let stub = behind(&["-DSTUB", DRIVER_S_NAME], "open ./front open ./real wait use");
    let forwarder = behind(&["-DJUMPS", DRIVER_S_NAME], "open ./front wait use");
    for run in [stub, forwarder] {
        assert_mirrored(&injected(run), 1);
    }
}
