//! Graph nodes that the program builds by hand. Captured ones come from the ordinary hooks.
//!
//! Adding a node runs nothing: its memory is exposed and its addresses are translated now, and
//! each launch of the graph then counts as a kernel's.

use utpx_common::api::{Arg, KernelNode, Node, Operand, When};
use utpx_mirror::Work;

use super::driver::Kernel;
use super::ffi::Code;
use super::kernel::Invocation;
use super::session::Session;
use super::{Runtime, callback, forward, uses};
use crate::hook::{Call, Pointer};

/// `CUgraphNodeParams` and `hipGraphNodeParams`: the size, the offset of the union, and the types
/// that matter here.
const TAGGED_LEN: u16 = 256;
const TAGGED_BODY: u16 = 16;
const KERNEL: u32 = 0;
const COPY: u32 = 1;
const MEMSET: u32 = 2;
const HOST: u32 = 3;

pub fn node(
    runtime: &'static Runtime,
    call: &mut Call,
    node: Node,
    params: Arg,
) -> Result<(), Code> {
    let Some(pointer) = call.pointer(params) else { return forward(call) };
    if matches!(node, Node::Tagged { .. }) && pointer.read::<u32>() == HOST {
        return callback::node(
            runtime,
            call,
            (params, pointer),
            TAGGED_BODY.into(),
            TAGGED_LEN.into(),
        );
    }
    let Some(session) = runtime.active() else { return forward(call) };
    let operand = match node {
        Node::Kernel(layout) => {
            return kernel(session, call, (params, pointer), layout, 0..layout.size);
        }
        Node::Tagged { kernel: layout, operations } => match pointer.read::<u32>() {
            KERNEL => {
                return kernel(session, call, (params, pointer), layout, TAGGED_BODY..TAGGED_LEN);
            }
            COPY | MEMSET => Operand::Struct { arg: params, size: TAGGED_LEN },
            tag if Some(tag) == operations => Operand::node_operations(params, TAGGED_BODY),
            _ => return forward(call),
        },
    };
    uses::run(session, call, &[operand], When::Later)
}

/// The kernel's description starts at `body.start` in a structure of `body.end` bytes.
fn kernel(
    session: &Session,
    call: &mut Call,
    (params, pointer): (Arg, Pointer),
    layout: &KernelNode,
    body: std::ops::Range<u16>,
) -> Result<(), Code> {
    let offset = |field: u16| usize::from(body.start + field);
    let mut handles =
        layout.kernel.iter().map(|field| pointer.offset(offset(*field)).read::<u64>());
    let invocation = Invocation {
        kernel: Kernel(handles.find(|handle| *handle != 0).unwrap_or(0)),
        params: pointer.offset(offset(layout.params)).follow(),
        extra: pointer.offset(offset(layout.extra)).follow(),
    };
    let Some(mut arguments) = invocation.stage_for(session)? else { return forward(call) };
    let mut staged = pointer.stage(body.end.into());
    let list = if invocation.params.is_some() { layout.params } else { layout.extra };
    let addresses = arguments.addresses();
    staged.words_mut()[offset(list) / 8] =
        session.expose(Work::Kernel(&addresses), |admitted| arguments.finish(admitted))?;
    call.set_word(params, staged.address());
    forward(call)
}
