//! Launches of kernels and of graphs.

use utpx_common::api::{Arg, Place};
use utpx_common::settings::Mode;
use utpx_mirror::Work;

use super::driver::{Kernel, Stream};
use super::ffi::Code;
use super::kernel::{Arguments, Invocation};
use super::session::Session;
use super::{Runtime, advise, forward};
use crate::config;
use crate::hook::{Call, Pointer, Staged};

/// `CUlaunchConfig`: its size, the offsets of its attributes and their number, and the size of one.
const CONFIG_LEN: usize = 56;
const ATTRIBUTES: usize = 40;
const ATTRIBUTE_COUNT: usize = 48;
const ATTRIBUTE_LEN: usize = 72;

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
        let stream = runtime.resolve_stream(call, handle);
        if let Some(earlier) = &runtime.earlier {
            earlier.before_launch(runtime, invocation, stream);
        } else if config::get().mode == Mode::Advise {
            advise::before_launch(runtime, invocation, stream);
        }
        let Some(session) = runtime.active() else { return forward(call) };

        let config = match self.stream {
            Place::Field { arg, .. } => stage_config(session, call, arg),
            Place::Arg(_) => None,
        };
        let result = self.submit(session, call, invocation, stream);
        if let Some((_, Some(attributes))) = &config {
            attributes.store_outputs();
        }
        result
    }

    #[inline]
    fn submit(
        &self,
        session: &Session,
        call: &mut Call,
        invocation: Invocation,
        stream: Stream,
    ) -> Result<(), Code> {
        if invocation.is_plain(session) {
            return session.submit(Work::Kernel(&[]), stream, |_| call.forward());
        }
        let list = self.extra.filter(|_| invocation.params.is_none()).unwrap_or(self.params);
        let mut arguments = invocation.stage_for(session)?;
        let addresses = arguments.as_ref().map(Arguments::addresses).unwrap_or_default();
        session.submit(Work::Kernel(&addresses), stream, |admitted| {
            if let Some(arguments) = &mut arguments {
                call.set_word(list, arguments.finish(admitted));
            }
            call.forward()
        })
    }
}

/// A copy of a launch's attributes.
struct Attributes {
    original: Pointer,
    copy: Staged,
}

impl Attributes {
    /// A captured launch that asks for its node is given it there.
    fn store_outputs(&self) {
        const UPDATABLE_NODE: u32 = 13;
        const NODE: usize = 2;
        for (index, words) in self.copy.words().chunks(ATTRIBUTE_LEN / 8).enumerate() {
            if words[0] as u32 == UPDATABLE_NODE {
                self.original.offset(index * ATTRIBUTE_LEN).element(NODE).write(words[NODE]);
            }
        }
    }
}

/// Replaces a launch's configuration, if it or its attributes lie in memory that the launch closes.
fn stage_config(
    session: &Session,
    call: &mut Call,
    arg: Arg,
) -> Option<(Staged, Option<Attributes>)> {
    let closes = |pointer: &Pointer| session.in_arena(pointer.address().0).is_some();
    let pointer = call.pointer(arg)?;
    let count = pointer.offset(ATTRIBUTE_COUNT).read::<u32>() as usize;
    let attributes = pointer.offset(ATTRIBUTES).follow().filter(closes);
    let mut attributes = attributes
        .map(|original| Attributes { original, copy: original.stage(count * ATTRIBUTE_LEN) });
    let mut config =
        (closes(&pointer) || attributes.is_some()).then(|| pointer.stage(CONFIG_LEN))?;
    if let Some(attributes) = &mut attributes {
        config.words_mut()[ATTRIBUTES / 8] = attributes.copy.address();
    }
    call.set_word(arg, config.address());
    Some((config, attributes))
}

/// What a graph's nodes name was exposed, and translated, when they were added or captured.
pub fn graph(session: &Session, call: &Call, stream: Arg) -> Result<(), Code> {
    session.submit(
        Work::Kernel(&session.graph_roots()),
        session.runtime.stream_of(call, Some(stream)),
        |_| call.forward(),
    )
}
