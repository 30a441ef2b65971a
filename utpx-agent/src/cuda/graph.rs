//! Graph nodes that the program builds by hand. Captured ones come from the ordinary hooks.
//!
//! Adding a node runs nothing: its memory is exposed and its addresses are translated now, and
//! each launch of the graph then counts as a kernel's.

use utpx_common::api::{self, Arg, CUDA_VOLUME, Node, Operand, Shape};

use super::copy::Shaped;
use super::driver::{Code, Kernel};
use super::kernel::Invocation;
use super::session::Session;
use super::{Cuda, forward, uses};
use crate::hook::{Call, Pointer};
use crate::mirror::Work;

/// `CUgraphNodeParams`: its size, the offset of its union, and the types that matter here.
const TAGGED_LEN: usize = 256;
const TAGGED_BODY: u16 = 16;
const KERNEL: u32 = 0;
const COPY: u32 = 1;
const MEMSET: u32 = 2;
const HOST: u32 = 3;
const OPERATIONS: u32 = 12;
/// The offset of the copy's description in that union.
const COPY_BODY: u16 = 16;

/// Word indices in `CUDA_KERNEL_NODE_PARAMS`; only its later versions have `KERN`.
const FUNC: usize = 0;
const PARAMS: usize = 5;
const EXTRA: usize = 6;
const KERN: usize = 7;

/// The size of `CUDA_MEMSET_NODE_PARAMS`.
const MEMSET_LEN: u16 = 40;

pub fn node(cuda: &Cuda, call: &mut Call, node: Node, params: Arg) -> Result<(), Code> {
    let Some(pointer) = call.pointer(params) else { return forward(call) };
    let tag = (node == Node::Tagged).then(|| pointer.read::<u32>());
    if tag == Some(HOST) {
        return cuda.forward_unmirrored(call);
    }
    let Some(session) = cuda.active() else { return forward(call) };
    let mut described = Described { cuda, session, call, params, pointer };
    match (node, tag) {
        (Node::Kernel { size }, _) => described.kernel(size.into(), 0),
        (Node::Copy(shape), _) => described.copy(shape.size.into(), shape, 0),
        (Node::Memset, _) => described.other(Operand::Struct { arg: params, size: MEMSET_LEN }),
        (_, Some(KERNEL)) => described.kernel(TAGGED_LEN, TAGGED_BODY.into()),
        (_, Some(COPY)) => described.copy(TAGGED_LEN, CUDA_VOLUME, TAGGED_BODY + COPY_BODY),
        (_, Some(MEMSET)) => {
            described.other(Operand::Struct { arg: params, size: TAGGED_LEN as u16 })
        }
        (_, Some(OPERATIONS)) => described.other(api::cuda_node_operations(params, TAGGED_BODY)),
        _ => forward(call),
    }
}

struct Described<'a> {
    cuda: &'a Cuda,
    session: &'a Session,
    call: &'a mut Call,
    params: Arg,
    pointer: Pointer,
}

impl Described<'_> {
    /// The kernel's description lies `at` bytes into a structure of `len` bytes.
    fn kernel(&mut self, len: usize, at: usize) -> Result<(), Code> {
        let mut staged = self.pointer.stage(len);
        let body = self.pointer.offset(at);
        let words = &mut staged.words_mut()[at / 8..];
        let handle =
            [FUNC, KERN].into_iter().find_map(|i| words.get(i).copied().filter(|it| *it != 0));
        let invocation = Invocation {
            kernel: Kernel(handle.unwrap_or(0)),
            params: body.element(PARAMS).follow(),
            extra: body.element(EXTRA).follow(),
        };
        let Some(mut arguments) = invocation.stage(self.cuda, self.session)? else {
            return forward(self.call);
        };
        let list = if invocation.params.is_some() { PARAMS } else { EXTRA };
        let addresses = arguments.addresses();
        words[list] = self.session.expose(Work::Kernel(&addresses), |it| arguments.finish(it))?;
        self.call.set_word(self.params, staged.address());
        forward(self.call)
    }

    fn copy(&mut self, len: usize, shape: &Shape, at: u16) -> Result<(), Code> {
        let mut copy = Shaped::stage(self.session, self.pointer, len, shape, at);
        let operands = copy.operands.clone();
        let staged = self.session.expose(Work::Transfer(&operands), |it| copy.finish(it))?;
        self.call.set_word(self.params, staged);
        forward(self.call)
    }

    fn other(&mut self, operand: Operand) -> Result<(), Code> {
        uses::run(self.session, self.call, &[operand], None)
    }
}
