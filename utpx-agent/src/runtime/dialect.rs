//! Where CUDA and HIP differ.

use std::ffi::c_int;
use std::ops::Range;

use utpx_common::api::Teardown;
use utpx_mirror::addr::{DeviceAddr, HostAddr};

use super::driver::{Context, Driver, Kernel, Stream};
use super::ffi::{Code, Result};
use super::unmirrored::Managed;
use crate::hook::{Call, Pointer};

/// What becomes of another thread's copy, and of its wait for it, while a host function is running.
pub enum Copies {
    Finish,
    MayHang,
    Hang,
}

pub struct Constants {
    /// The default stream that all threads share.
    pub default_stream: Stream,
    /// The key that ends a launch's `extra` list.
    pub extra_end: u64,
    /// The device attribute that is set for a GPU that shares the host's memory.
    pub integrated_attribute: u32,
    /// The one that is set where atomics on host memory are atomic for the host too.
    pub host_atomics_attribute: u32,
    /// A shorter block of device memory stays mapped when it is freed, and is handed out again. A
    /// kernel with a stale pointer to one would use other data instead of faulting.
    pub min_uncached_len: u64,
    /// Whether `reserve` works. It is what `same` addressing needs.
    pub reserves_addresses: bool,
    /// Whether the host may be able to use device memory directly.
    pub may_show_device_memory: bool,
    /// Whether a managed allocation of no bytes is the library's to answer.
    pub answers_empty_allocations: bool,
    /// Whether any pointer into an allocation frees it.
    pub frees_from_inside: bool,
    /// Whether an event can no longer be waited for once its stream has begun a capture.
    pub capture_spoils_events: bool,
    /// Whether queuing a small copy may wait for the stream, and then copy on the spot.
    pub small_copies_may_block: bool,
    /// Whether a question about a range fails if that runs on past its allocation.
    pub checks_queried_ranges: bool,
    /// The kinds of advice that every version takes.
    pub advice: &'static [u32],
    /// Whether there is a `stand_in`.
    pub judges_hints: bool,
}

#[derive(Clone, Copy)]
pub enum Question {
    /// A pointer attribute, by its number.
    Attribute(u32),
    /// The main attributes, in one structure.
    Summary,
}

pub trait Dialect: Sync {
    fn constants(&self) -> &'static Constants;

    /// The default value if the thread has none. On HIP, each device is a context.
    fn current_context(&self) -> Context;
    /// The context of a valid stream that is not a default one, if the library says.
    fn context_of(&self, stream: Stream) -> Option<Context>;
    /// Fails as any call does that is given a stream which does not exist.
    fn check_stream(&self, stream: Stream) -> Result<()>;
    fn device_count(&self) -> Result<c_int>;
    /// Runs `body` in `context`, leaving no trace in the thread's state.
    fn within(&self, context: Context, body: &mut dyn FnMut()) -> Result<()>;
    /// The context that a call would end.
    fn ending(&self, teardown: Teardown, word: u64) -> Option<Context>;
    /// Whether that call, having succeeded, did end it.
    fn has_ended(&self, teardown: Teardown, word: u64) -> bool;

    /// Device addresses with no pages behind them, which the host does not use either. The library
    /// may start them at `hint`, unless that is 0.
    fn reserve(&self, hint: DeviceAddr, len: u64) -> Result<DeviceAddr>;
    fn unreserve(&self, at: DeviceAddr, len: u64);
    /// Device pages at `reserved` addresses, or wherever the library likes if it has no `reserve`.
    fn allocate(&self, reserved: DeviceAddr, len: u64, device: c_int) -> Result<DeviceAddr>;
    /// With `retire`, the addresses should never be valid again.
    fn release(&self, at: DeviceAddr, len: u64, retire: bool) -> Result<()>;
    /// Whether what `allocate` makes is still there when its context has ended.
    fn pages_outlive_context(&self) -> bool;

    fn copies_during_host_functions(&self) -> Copies;
    /// Whether a memset of device memory is right when it ends before the next multiple of 8 bytes.
    fn fills_short_ranges(&self) -> bool;
    /// Whether advice fails for a range that runs on past its allocation.
    fn checks_advised_ranges(&self) -> bool;
    /// Whether registered host memory can be unregistered again.
    fn can_unregister(&self) -> bool;

    /// Blocks, in order with the shared or the thread's own default stream.
    fn copy(&self, to: u64, from: u64, len: u64, per_thread: bool) -> Code;
    fn queue_copy(&self, to: u64, from: u64, len: u64, stream: Stream) -> Result<()>;

    /// Whether `parameters` can work at all.
    fn describes_parameters(&self) -> bool;
    /// Where each parameter lies in a kernel's packed arguments, or why that is unknown.
    fn parameters(&self, kernel: Kernel) -> std::result::Result<Vec<Range<usize>>, String>;
    /// Makes a call that loads, names or unloads kernels, and learns from it.
    fn watch_modules(&self, call: &Call) -> Code;

    /// A pinned page that the library treats as it does managed memory, if it has such a thing.
    fn stand_in(&self, driver: &Driver) -> Option<std::result::Result<HostAddr, Code>>;
    /// Stores through `out` what the library would say of `pointer` if it were its own managed
    /// memory.
    fn describe(
        &self,
        driver: &Driver,
        managed: &Managed,
        pointer: u64,
        question: Question,
        out: Pointer,
    ) -> Code;

    /// The program's call is about to return `code`, which is not success.
    fn note_failure(&self, code: Code);
}
