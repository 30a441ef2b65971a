//! Calls that may destroy a context, which frees its managed allocations.

use utpx_common::api::Teardown;
use utpx_mirror::addr::Span;
use utpx_mirror::{Device, Reason};

use crate::hook::Call;
use crate::runtime::driver::Context;
use crate::runtime::failure::code_for;
use crate::runtime::ffi::Code;
use crate::runtime::{MirrorEngine, Runtime, forward, heap};
use crate::state;

pub fn run(runtime: &Runtime, call: &Call, teardown: Teardown) -> Result<(), Code> {
    let backend = runtime.driver.backend();
    let Some(context) = backend.teardown_target(teardown, call) else { return forward(call) };
    let mut allocations = runtime.allocations.begin_teardown(context);
    let heap = heap::freeze();
    let mut result = Ok(());
    let mut destroy = || {
        runtime.layouts.clear();
        allocations.destroy(|| {
            result = forward(call);
            result.is_ok() && backend.finish_teardown(teardown, call)
        })
    };
    // At exit the mirrors stay as they are: a late destructor then reads its data, or stops with a
    // message.
    let engine = runtime.engine.get().filter(|it| it.gpu().is_bound_to(context));
    let freed = match engine.filter(|_| !state::is_exiting()) {
        Some(engine) => match heap.held_by(engine) {
            blocks if blocks.is_empty() => with_mirrors(engine, destroy),
            blocks => with_heap(engine, &blocks, context, destroy),
        },
        None => {
            destroy();
            Ok(())
        }
    };
    drop(heap);
    allocations.finish();
    freed.and(result)
}

/// `destroy` makes the call, and returns whether the mirror's context is gone.
fn with_mirrors(engine: &MirrorEngine, destroy: impl FnOnce() -> bool) -> Result<(), Code> {
    let (gpu, mirror) = (engine.gpu(), engine.mirror());
    if engine.driver().constants().pages_outlive_context {
        // Only the call itself tells whether the context is destroyed, and the mirror can clean up
        // after it.
        let destroy = || destroy().then(|| gpu.forget_context()).is_some();
        return mirror.free_all_if(destroy).map_err(code_for);
    }
    // An error here is from the program's own work, and may be why it resets the device.
    let drain = || {
        let _ = gpu.wait_for_program();
        true
    };
    mirror.free_all_if(drain).map_err(code_for)?;
    gpu.unbind();
    destroy();
    Ok(())
}

/// The same where the mirror has heap `blocks`, which keep their contents. The context comes back at
/// its next use.
fn with_heap(
    engine: &MirrorEngine,
    blocks: &[Span],
    context: Context,
    destroy: impl FnOnce() -> bool,
) -> Result<(), Code> {
    let (gpu, mirror) = (engine.gpu(), engine.mirror());
    for managed in mirror.allocations().into_iter().filter(|it| !blocks.contains(it)) {
        // An error here is from the program's own work, as above.
        let _ = engine.free(managed.start);
    }
    mirror.demote(mirror.arena(), Reason::DeviceReset).map_err(code_for)?;
    gpu.unbind();
    destroy();
    gpu.bind(context).map_err(|error| error.code)
}
