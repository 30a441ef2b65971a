//! A running mirror: the one path by which the program's GPU work gets past it.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::api::Arg;
use utpx_common::settings::Addressing;
use utpx_mirror::addr::HostAddr;
use utpx_mirror::{Failure, Fault, Mirror, PagesError, Reason, Work};

use super::driver::Stream;
use super::failure::{code_for, stop, untracked};
use super::ffi::{Code, SUCCESS};
use super::gpu::Gpu;
use super::unmirrored::Home;
use super::{Runtime, callback, query};
use crate::boundary::ABANDONED;
use crate::hook::Call;
use crate::pages::{FaultHandler, Pages};
use crate::{boundary, log, state, sys};

pub type Admitted<'a> = utpx_mirror::Admitted<'a, &'static Gpu, Pages>;

pub struct Session {
    pub runtime: &'static Runtime,
    pub gpu: &'static Gpu,
    pub mirror: Mirror<&'static Gpu, Pages>,
    pub serves_system_calls: bool,
    /// The bytes of address space that it takes whatever the program allocates.
    pub unused_addresses: u64,
    /// Whether the program has ever used `mprotect` on a mirror.
    pub is_restricted: AtomicBool,
    /// Everything is demoted and nothing more will be mirrored, so calls need no attention.
    retired: AtomicBool,
    /// Whether that drew a warning.
    pub explained: AtomicBool,
    graph_roots: Mutex<BTreeSet<HostAddr>>,
}

impl Session {
    pub fn new(
        runtime: &'static Runtime,
        gpu: &'static Gpu,
        mirror: Mirror<&'static Gpu, Pages>,
        serves_system_calls: bool,
        unused_addresses: u64,
    ) -> Self {
        Session {
            runtime,
            gpu,
            mirror,
            serves_system_calls,
            unused_addresses,
            is_restricted: AtomicBool::new(false),
            retired: AtomicBool::new(false),
            explained: AtomicBool::new(false),
            graph_roots: Mutex::default(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.mirror.in_use() && !self.retired.load(Ordering::Acquire)
    }

    pub fn free(&self, start: HostAddr) -> Result<(), Code> {
        // Work is no longer tracked, and a free must still wait for it.
        if self.retired.load(Ordering::Acquire) {
            let driver = &self.runtime.driver;
            let home = self.gpu.describe().map(|(context, ..)| context);
            for context in home.into_iter().chain([driver.current_context()]) {
                let _ = driver.within(context, || driver.wait_for_device());
            }
        }
        self.mirror.free(start).map_err(code_for)
    }

    /// A coroutine library may have put the calling thread's stack in a mirror, unseen by any
    /// wrapper. Closing it would make the thread fault while it has the gate.
    #[inline]
    pub fn demote_caller_stack(&self) {
        if let Some(found) =
            self.mirror.find(boundary::caller_stack()).filter(|found| !found.demoted)
            && !callback::is_running_on(sys::thread_id())
        {
            self.mirror.demote(found.span, Reason::Stack).unwrap_or_else(|error| stop(&error));
        }
    }

    pub fn rewrites(&self) -> bool {
        self.mirror.addressing() == Addressing::Rewrite
    }

    /// `word` as an address, if it lies where mirrored memory does.
    pub fn in_arena(&self, word: u64) -> Option<HostAddr> {
        Some(HostAddr(word)).filter(|addr| self.mirror.arena().contains(*addr))
    }

    /// Under `rewrite`: the GPU is about to be given memory that holds these words as they are.
    pub fn note_stored_pointers(&self, words: &[u64]) -> Result<(), Code> {
        let filter = self.runtime.filter(self);
        let found: Vec<_> = filter.matches(words).map(|(_, word)| HostAddr(word)).collect();
        if found.is_empty() {
            Ok(())
        } else {
            self.mirror.note_stored_pointers(found).map_err(code_for)
        }
    }

    /// Readies memory for `work`, lets `queue` put it in `stream`, and remembers that it did.
    /// `queue` must not touch the program's memory, nor have the driver do so.
    pub fn submit(
        &self,
        work: Work<'_>,
        stream: Stream,
        queue: impl FnOnce(&Admitted<'_>) -> Code,
    ) -> Result<(), Code> {
        let driver = &self.runtime.driver;
        let at_home = self.gpu.is_home(driver.current_context()) && self.gpu.owns(stream);
        if !at_home {
            self.runtime.stand_down(|| Reason::OtherContext)?;
        }
        if self.rewrites()
            && self.runtime.captures.load(Ordering::Relaxed)
            && driver.is_capturing(stream)
        {
            self.runtime.builds_graphs.store(true, Ordering::Relaxed);
            self.keep_roots(work);
        }
        let admitted = self.mirror.admit(work).map_err(code_for)?;
        let code = queue(&admitted);
        // A call that did not return may have queued its work.
        if at_home && matches!(code, SUCCESS | ABANDONED) {
            self.gpu.queued(stream).or_else(untracked)?;
        }
        super::result(code)
    }

    /// The same for a copy or a memset, in the stream that `stream` names or the default one.
    pub fn transfer(
        &self,
        work: Work<'_>,
        call: &mut Call,
        stream: Option<Arg>,
        translate: impl FnOnce(&mut Call, &Admitted<'_>),
    ) -> Result<(), Code> {
        let blocks = stream.is_none() || call.symbol().name.ends_with("WithStream");
        let stream = self.runtime.stream_of(call, stream);
        self.submit(work, stream, |admitted| {
            translate(call, admitted);
            call.forward()
        })?;
        // On managed memory such a call is over when it returns. On device memory it need not be.
        if blocks {
            self.runtime.driver.wait_for_stream(stream).map_err(|error| error.code)?;
        }
        Ok(())
    }

    /// The managed memory on the host that graphs have been given. It may hold new pointers by
    /// each of their launches.
    pub fn graph_roots(&self) -> Vec<HostAddr> {
        self.graph_roots.lock().expect("a panic ends the process").iter().copied().collect()
    }

    fn keep_roots(&self, work: Work<'_>) {
        if let Work::Kernel(addresses) = work {
            let on_host = |addr: &HostAddr| {
                query::locate(self.runtime, addr.0).is_some_and(|it| it.home != Home::Mirror)
            };
            let roots: Vec<_> = addresses.iter().copied().filter(on_host).collect();
            self.graph_roots.lock().expect("a panic ends the process").extend(roots);
        }
    }

    /// Readies memory for `work` that is only being described, to run later.
    pub fn expose<T>(
        &self,
        work: Work<'_>,
        translate: impl FnOnce(&Admitted<'_>) -> T,
    ) -> Result<T, Code> {
        self.gpu.note_kept_addresses();
        self.keep_roots(work);
        self.mirror.admit(work).map(|admitted| translate(&admitted)).map_err(code_for)
    }

    pub fn retire(&self, reason: Reason) -> Result<(), Code> {
        if !self.retired.load(Ordering::Acquire) {
            self.mirror.demote(self.mirror.arena(), reason).map_err(code_for)?;
            self.explained.fetch_or(self.mirror.in_use(), Ordering::Relaxed);
            self.retired.store(true, Ordering::Release);
        }
        Ok(())
    }
}

impl FaultHandler for Session {
    fn is_urgent(&self, fault: Fault) -> bool {
        callback::is_running_on(fault.thread)
    }

    fn work_ahead(&self) -> bool {
        let more = state::unless_exiting(|| self.mirror.read_ahead());
        more.is_some_and(|more| more.unwrap_or_else(|error| self.fail(error)))
    }

    fn fail(&self, error: PagesError) -> ! {
        stop(&error.into())
    }

    fn serve(&self, fault: Fault, urgent: bool) -> bool {
        let served = if urgent {
            self.mirror.fault_in_host_function(fault)
        } else {
            self.mirror.fault(fault)
        };
        match served {
            Ok(ours) => ours,
            Err(utpx_mirror::Error::Device(error)) if error.failure == Failure::ShutDown => {
                log::stop(format_args!(
                    "the program uses managed memory after the driver has shut down, in an exit \
                     handler or a destructor, and its contents went with the driver: use it \
                     before `main` returns, or run with UTPX_MODE=HOST"
                ))
            }
            Err(error) => stop(&error),
        }
    }
}
