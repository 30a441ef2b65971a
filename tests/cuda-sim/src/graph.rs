//! Graphs made by capture: lists of work, with the arguments that it had then.

use std::sync::Arc;

use gpu_sim::Work;

use crate::abi::Out;
use crate::context::Context;
use crate::error::Status;
use crate::handles::{Handle, Handles};
use crate::process::machine;
use crate::stream::Stream;

static GRAPHS: Handles<Arc<[Work]>> = Handles::new();
static EXECUTABLES: Handles<Arc<[Work]>> = Handles::new();

pub fn create(nodes: Vec<Work>) -> Handle {
    GRAPHS.insert(nodes.into())
}

/// With a null array, only counts the nodes.
pub extern "C" fn nodes(graph: Handle, out: Out<Handle>, count: Out<usize>) -> Status {
    machine()?;
    let nodes = GRAPHS.get(graph)?;
    let wanted = if out.check().is_ok() { count.input().get()? } else { nodes.len() };
    for (index, node) in nodes.iter().take(wanted).enumerate() {
        out.set_element(index, std::ptr::from_ref(node).addr() as Handle);
    }
    count.set(wanted.min(nodes.len()))
}

pub extern "C" fn destroy(graph: Handle) -> Status {
    machine()?;
    GRAPHS.remove(graph).map(drop)
}

pub extern "C" fn instantiate(out: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    Context::current()?;
    out.check()?;
    out.set(EXECUTABLES.insert(GRAPHS.get(graph)?))
}

pub extern "C" fn destroy_executable(executable: Handle) -> Status {
    machine()?;
    EXECUTABLES.remove(executable).map(drop)
}

pub extern "C" fn launch<const PT: bool>(executable: Handle, stream: Handle) -> Status {
    let stream = Stream::get::<PT>(stream)?;
    EXECUTABLES.get(executable)?.iter().try_for_each(|work| stream.submit(work.clone()))
}
