//! Launches of kernels and of graphs.

use utpx_common::api::{Arg, Place};
use utpx_common::settings::Mode;

use super::driver::Kernel;
use super::ffi::Code;
use super::kernel::{Arguments, Invocation};
use super::session::Session;
use super::{Runtime, advise, forward};
use crate::config;
use crate::hook::Call;
use crate::mirror::Work;

/// The size of `CUlaunchConfig`.
const CONFIG_LEN: usize = 56;

pub struct Launch {
    pub kernel: Arg,
    pub stream: Place,
    pub params: Arg,
    pub extra: Option<Arg>,
}

impl Launch {
    pub fn run(&self, runtime: &Runtime, call: &mut Call) -> Result<(), Code> {
        let Some(handle) = call.word_at(self.stream) else { return forward(call) };
        let invocation = Invocation {
            kernel: Kernel(call.word(self.kernel)),
            params: call.pointer(self.params),
            extra: self.extra.and_then(|extra| call.pointer(extra)),
        };
        let Some(session) = runtime.active() else {
            if config::get().mode == Mode::Advise {
                advise::before_launch(runtime, invocation, runtime.resolve_stream(call, handle));
            }
            return forward(call);
        };

        let mut config = None;
        if let Place::Field { arg, .. } = self.stream
            && let Some(pointer) = call.pointer(arg)
            && session.in_arena(call.word(arg)).is_some()
        {
            call.set_word(arg, config.insert(pointer.stage(CONFIG_LEN)).address());
        }
        let list = self.extra.filter(|_| invocation.params.is_none()).unwrap_or(self.params);
        let mut arguments = invocation.stage_for(session)?;
        let addresses = arguments.as_ref().map(Arguments::addresses).unwrap_or_default();
        session.submit(Work::Kernel(&addresses), runtime.resolve_stream(call, handle), |admitted| {
            if let Some(arguments) = &mut arguments {
                call.set_word(list, arguments.finish(admitted));
            }
            call.forward()
        })
    }
}

/// What a graph's nodes name was exposed, and translated, when they were added or captured.
pub fn graph(session: &Session, call: &Call, stream: Arg) -> Result<(), Code> {
    session.submit(Work::Kernel(&[]), session.runtime.stream_of(call, Some(stream)), |_| {
        call.forward()
    })
}
