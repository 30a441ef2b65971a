//! Launches of kernels and of graphs.

use utpx_common::api::{Arg, Place};

use super::driver::{Code, Kernel};
use super::kernel::{Arguments, Invocation};
use super::session::{Session, resolve_stream, stream_of};
use super::{Cuda, forward};
use crate::hook::Call;
use crate::mirror::Work;

/// The size of `CUlaunchConfig`.
const CONFIG_LEN: usize = 56;

pub fn kernel(
    cuda: &Cuda,
    session: &Session,
    call: &mut Call,
    kernel: Arg,
    stream: Place,
    params: Arg,
    extra: Option<Arg>,
) -> Result<(), Code> {
    let Some(handle) = call.word_at(stream) else { return forward(call) };
    let mut config = None;
    if let Place::Field { arg, .. } = stream
        && let Some(pointer) = call.pointer(arg)
        && session.in_arena(call.word(arg)).is_some()
    {
        call.set_word(arg, config.insert(pointer.stage(CONFIG_LEN)).address());
    }

    let invocation = Invocation {
        kernel: Kernel(call.word(kernel)),
        params: call.pointer(params),
        extra: extra.and_then(|extra| call.pointer(extra)),
    };
    let list = extra.filter(|_| invocation.params.is_none()).unwrap_or(params);
    let mut arguments = invocation.stage(cuda, session)?;
    let addresses = arguments.as_ref().map(Arguments::addresses).unwrap_or_default();
    session.submit(Work::Kernel(&addresses), resolve_stream(call, handle), |admitted| {
        if let Some(arguments) = &mut arguments {
            call.set_word(list, arguments.finish(admitted));
        }
        call.forward()
    })
}

/// What a graph's nodes name was exposed, and translated, when they were added or captured.
pub fn graph(session: &Session, call: &Call, stream: Arg) -> Result<(), Code> {
    session.submit(Work::Kernel(&[]), stream_of(call, Some(stream)), |_| call.forward())
}
