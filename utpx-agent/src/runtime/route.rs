//! Which of the API table's calls are hooked, and where each goes.

use std::sync::atomic::Ordering;

use utpx_common::api::{Guard, Memory, Op, Symbol, Target, When};
use utpx_common::settings::Mode;
use utpx_mirror::addr::HostAddr;
use utpx_mirror::{ReadbackId, Reason};

use super::copy::{self, Copy, Extent};
use super::driver::Stream;
use super::events;
use super::failure::untracked;
use super::ffi::{Code, SUCCESS};
use super::launch::{self, Launch};
use super::rows::Rows;
use super::session::Session;
use super::{
    Runtime, alloc, callback, forward, free, graph, guard, hint, own, query, result, staging,
    teardown, uses, wait,
};
use crate::boundary::ABANDONED;
use crate::config;
use crate::hook::{Call, Handler, Words};

/// `CUDA_HOST_NODE_PARAMS` and `hipHostNodeParams`: a function and its data.
const HOST_NODE_LEN: usize = 16;

pub fn is_hooked(symbol: &Symbol) -> bool {
    let mode = config::get().mode;
    match symbol.op {
        Op::Alloc { .. }
        | Op::AllocPitched { .. }
        | Op::AllocVolume { .. }
        | Op::Map { .. }
        | Op::Unmap { .. }
        | Op::Free { .. }
        | Op::Memset { rows: Some(_), .. }
        | Op::Uses { when: When::DefaultStream | When::InStream(_), .. }
        | Op::Prefetch { .. }
        | Op::Advise { .. }
        | Op::HintBatch { .. }
        | Op::Query(_)
        | Op::Teardown(_) => true,
        Op::KernelRegister { .. } | Op::Observed(_) => false,
        Op::Launch { .. }
        | Op::Load { .. }
        | Op::KernelByName { .. }
        | Op::KernelByHandle { .. }
        | Op::Unload
        | Op::Unregister => matches!(mode, Mode::Mirror | Mode::Advise),
        _ => mode == Mode::Mirror,
    }
}

impl Handler for Runtime {
    fn handle(&'static self, call: &mut Call) -> Code {
        if let Some(code) = super::copies::intercept(self, call) {
            return code;
        }
        self.session().inspect(|session| session.demote_caller_stack());
        let result = match *call.symbol().op {
            // The hot call, which makes and frees nothing, takes the shortest way.
            Op::Launch { kernel, stream, params, extra, .. } => {
                Launch { kernel, stream, params, extra }.run(self, call)
            }
            _ => self.announce_and_route(call),
        };
        if result.is_ok() {
            callback::recall_after_call(self);
        }
        result.map_or_else(|code| self.fail_with(code), |()| SUCCESS)
    }

    fn before_wait(&'static self, call: &Call) -> Option<ReadbackId> {
        self.session()?.demote_caller_stack();
        wait::before(self.active()?, call)
    }

    fn after_wait(&'static self, readback: Option<ReadbackId>) {
        if let Some((session, readback)) = self.session().zip(readback) {
            wait::after(session, readback);
        }
        callback::recall_after_call(self);
    }

    fn applies(&self, guard: &Guard, words: &Words) -> bool {
        guard.checks.iter().any(|check| guard::applies(self, *check, words))
    }

    fn guard(&'static self, guard: &Guard, words: &Words, proceed: &dyn Fn() -> Code) -> Code {
        guard::run(self, guard, words, proceed)
    }
}

impl Runtime {
    /// Leaves the library as it would be after a call that returned `code`.
    pub(super) fn fail_with(&self, code: Code) -> Code {
        if code != ABANDONED {
            self.driver.dialect.note_failure(code);
        }
        code
    }

    #[inline(never)]
    fn announce_and_route(&'static self, call: &mut Call) -> Result<(), Code> {
        events::around(&self.driver, call, |call| match self.active() {
            Some(session) => staging::around(session, call, |call| self.route(call)),
            None => self.route(call),
        })
    }

    fn route(&'static self, call: &mut Call) -> Result<(), Code> {
        match *call.symbol().op {
            Op::Alloc { memory: Memory::Managed, out, size } => {
                alloc::managed(self, call, out, size)
            }
            Op::Free { pointer, host } => {
                let free = || free::run(self, call, pointer, host);
                match &self.earlier {
                    Some(earlier) => earlier.while_freeing(HostAddr(call.word(pointer)), free),
                    None => free(),
                }
            }
            Op::Map { memory: Memory::Pinned, pointer, .. } => {
                query::refuse_if_managed(self, call, pointer)
            }
            Op::Prefetch { pointer, to, .. } => hint::prefetch(self, call, pointer, to),
            Op::Advise { pointer, to: Target::Stream, .. } => hint::attach(self, call, pointer),
            Op::Advise { pointer, to, .. } => hint::advise(self, call, pointer, to),
            Op::HintBatch { prefetch } => hint::batch(self, call, prefetch),
            Op::Query(query) => query::answer(self, call, query),
            Op::Teardown(teardown) => teardown::run(self, call, teardown),
            Op::Load { .. } | Op::KernelByName { .. } | Op::KernelByHandle { .. } => {
                result(self.driver.dialect.watch_modules(call))
            }
            Op::Unload | Op::Unregister => {
                // Beforehand: once the call is made, another thread can be given the same handles.
                self.layouts.clear();
                result(self.driver.dialect.watch_modules(call))
            }
            Op::HostFunction { with_status } => callback::queue(self, call, with_status),
            Op::HostNode { params } => match call.pointer(params) {
                Some(pointer) => callback::node(self, call, (params, pointer), 0, HOST_NODE_LEN),
                None => forward(call),
            },
            Op::ReadNode { params, at } => callback::unwrap_node(call, params, at.into()),
            Op::LaunchIndirect => self.forward_unmirrored(call),
            Op::GraphNode { node, params } => {
                self.builds_graphs.store(true, Ordering::Relaxed);
                graph::node(self, call, node, params)
            }
            // Its host functions are not wrapped, and what its kernels are given is unknown.
            Op::GraphLaunch { .. }
                if self.earlier.is_some() && !self.builds_graphs.load(Ordering::Relaxed) =>
            {
                self.stand_down(|| Reason::EarlierGraph).and_then(|()| forward(call))
            }
            Op::StreamDestroy => {
                if let Some(session) = self.session() {
                    session.gpu.before_destroy(Stream(call.word(0))).or_else(untracked)?;
                }
                forward(call)
            }
            Op::BeginCapture => {
                self.builds_graphs.store(true, Ordering::Relaxed);
                self.captures.store(true, Ordering::SeqCst);
                if let Some(session) = self.session() {
                    session.gpu.before_capture().or_else(untracked)?;
                }
                forward(call)
            }
            _ => {
                let work = |call: &mut Call| match self.active() {
                    Some(session) => route_work(session, call),
                    None => forward(call),
                };
                match Rows::of(call) {
                    Some(rows) => rows.set(self, call, work),
                    None => work(call),
                }
            }
        }
    }
}

/// The calls that matter only while there are mirrors.
fn route_work(session: &Session, call: &mut Call) -> Result<(), Code> {
    let area = |width, height| call.word(width).saturating_mul(call.word(height));
    match *call.symbol().op {
        Op::GraphLaunch { stream } => launch::graph(session, call, stream),
        Op::Copy { direction, dst, src, size, stream } => {
            Copy { direction, dst, src, extent: Extent::Bytes(call.word(size)), stream }
                .run(session, call)
        }
        Op::CopyPitched { direction, dst, src, width, height, stream } => {
            let extent = Extent::Pitched(area(width, height));
            Copy { direction, dst, src, extent, stream }.run(session, call)
        }
        Op::CopyShaped { shape, params, stream } => {
            copy::shaped(session, call, shape, params, stream)
        }
        Op::CopyBatch { dsts, srcs, sizes, count, stream } => {
            copy::batch(session, call, [dsts, srcs, sizes], count, stream)
        }
        Op::Memset { pointer, element, count, rows, stream } => {
            copy::memset(session, call, pointer, element, count, rows, stream)
        }
        Op::Uses { operands, when } => uses::run(session, call, operands, when),
        Op::Alloc { memory, out, size } => {
            let wanted = (memory == Memory::Device).then(|| call.word(size));
            own::allocate(session, call, &[out], wanted)
        }
        Op::AllocPitched { out, pitch_out, height } => {
            // The width comes right before the height.
            let wanted = area(height - 1, height);
            own::allocate(session, call, &[out, pitch_out], Some(wanted))
        }
        Op::AllocVolume { height, depth, .. } => {
            let wanted = area(height - 1, height).saturating_mul(call.word(depth));
            own::allocate(session, call, &[], Some(wanted))
        }
        Op::AllocOpaque { size } => {
            let wanted = size.map_or(0, |size| call.word(size));
            own::allocate(session, call, &[0], Some(wanted))
        }
        _ => forward(call),
    }
}
