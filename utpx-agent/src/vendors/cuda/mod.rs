//! The agent on the CUDA driver API.
//!
//! Device pages are mapped into one reserved range, at a fixed distance from the host's addresses.
//! The driver itself describes a kernel's parameters.

#![allow(unsafe_code)]

mod attributes;

use std::ffi::c_int;
use std::ops::Range;

use utpx_common::api::Teardown;
use utpx_mirror::GRANULE;
use utpx_mirror::addr::{DeviceAddr, HostAddr};

use crate::hook::{self, Call, Hooks, Library, Pointer};
use crate::runtime;
use crate::runtime::dialect::{Constants, Copies, Dialect, Question};
use crate::runtime::driver::{Context, Driver, Kernel, Stream};
use crate::runtime::ffi::{Code, INVALID_VALUE, Result, SUCCESS, call, code, functions};
use crate::runtime::unmirrored::Managed;

const ALLOCATION_PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const ACCESS_READ_WRITE: u32 = 3;

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
struct AllocationProperties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
    unused: [u64; 2],
}

functions! {
    struct Table {
        get_context(&mut Context) = "cuCtxGetCurrent";
        stream_context(Stream, &mut Context) = "cuStreamGetCtx";
        is_capturing(Stream, &mut u32) = "cuStreamIsCapturing";
        device_count(&mut c_int) = "cuDeviceGetCount";
        push_context(Context) = "cuCtxPushCurrent_v2";
        pop_context(&mut Context) = "cuCtxPopCurrent_v2";
        primary_state(c_int, &mut u32, &mut c_int) = "cuDevicePrimaryCtxGetState";
        primary_retain(&mut Context, c_int) = "cuDevicePrimaryCtxRetain";
        primary_release(c_int) = "cuDevicePrimaryCtxRelease_v2";
        reserve(&mut u64, u64, u64, u64, u64) = "cuMemAddressReserve";
        unreserve(u64, u64) = "cuMemAddressFree";
        create(&mut u64, u64, &AllocationProperties, u64) = "cuMemCreate";
        map(u64, u64, u64, u64, u64) = "cuMemMap";
        set_access(u64, u64, &[u32; 3], u64) = "cuMemSetAccess";
        unmap(u64, u64) = "cuMemUnmap";
        release(u64) = "cuMemRelease";
        copy(u64, u64, u64) = "cuMemcpy";
        copy_per_thread(u64, u64, u64) = "cuMemcpy_ptds";
        queue_copy(u64, u64, u64, Stream) = "cuMemcpyAsync";
        function_parameter(Kernel, u64, &mut usize, &mut usize) = "cuFuncGetParamInfo";
        kernel_parameter(Kernel, u64, &mut usize, &mut usize) = "cuKernelGetParamInfo";
    }
}

struct Cuda {
    table: Table,
}

pub fn prepare(library: &Library) -> std::result::Result<Hooks, hook::Error> {
    runtime::prepare(library, Table::SYMBOLS, |originals| {
        Box::new(Cuda { table: Table::resolve(originals) })
    })
}

impl Cuda {
    fn primary_is_active(&self, device: c_int) -> Result<bool> {
        call!(out <- self.primary_state(device, &mut 0, out)).map(|active| active != 0)
    }

    /// `None` if the handle is of the other kind.
    fn parameters_as(&self, kernel: Kernel, as_kernel: bool) -> Option<Vec<Range<usize>>> {
        let mut parameters = Vec::new();
        loop {
            let (index, mut offset, mut size) = (parameters.len() as u64, 0, 0);
            let code = if as_kernel {
                code!(self.kernel_parameter(kernel, index, &mut offset, &mut size))
            } else {
                code!(self.function_parameter(kernel, index, &mut offset, &mut size))
            };
            match code {
                SUCCESS => parameters.push(offset..offset + size),
                // Past the last one.
                INVALID_VALUE => return Some(parameters),
                _ => return None,
            }
        }
    }
}

impl Dialect for Cuda {
    fn constants(&self) -> &'static Constants {
        &Constants {
            default_stream: Stream(1),
            extra_end: 0,
            integrated_attribute: 18,
            host_atomics_attribute: 86,
            min_uncached_len: 0,
            reserves_addresses: true,
            may_show_device_memory: false,
            answers_empty_allocations: false,
            frees_from_inside: false,
            capture_spoils_events: false,
            small_copies_may_block: false,
            checks_queried_ranges: true,
            advice: &[1, 2, 3, 4, 5, 6],
            judges_hints: false,
        }
    }

    fn current_context(&self) -> Context {
        let mut context = Context::default();
        let code = code!(quick self.get_context(&mut context));
        if code == SUCCESS { context } else { Context::default() }
    }

    fn context_of(&self, stream: Stream) -> Option<Context> {
        call!(out <- self.stream_context(stream, out)).ok()
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        call!(self.is_capturing(stream, &mut 0))
    }

    fn device_count(&self) -> Result<c_int> {
        call!(out <- self.device_count(out))
    }

    fn within(&self, context: Context, body: &mut dyn FnMut()) -> Result<()> {
        let switch = self.current_context() != context;
        if switch {
            call!(self.push_context(context))?;
        }
        body();
        if switch {
            code!(self.pop_context(&mut Context::default()));
        }
        Ok(())
    }

    fn ending(&self, teardown: Teardown, word: u64) -> Option<Context> {
        if teardown == Teardown::Context {
            return Some(Context(word));
        }
        let device = word as c_int;
        self.primary_is_active(device).ok().filter(|active| *active)?;
        let primary = call!(out <- self.primary_retain(out, device)).ok()?;
        code!(self.primary_release(device));
        Some(primary)
    }

    fn has_ended(&self, teardown: Teardown, word: u64) -> bool {
        teardown != Teardown::Release
            || self.primary_is_active(word as c_int).is_ok_and(|active| !active)
    }

    fn reserve(&self, hint: DeviceAddr, len: u64) -> Result<DeviceAddr> {
        call!(out <- self.reserve(out, len, GRANULE, hint.0, 0)).map(DeviceAddr)
    }

    fn unreserve(&self, at: DeviceAddr, len: u64) {
        code!(self.unreserve(at.0, len));
    }

    fn allocate(&self, at: DeviceAddr, len: u64, device: c_int) -> Result<DeviceAddr> {
        let location = [LOCATION_DEVICE, device.cast_unsigned()];
        let properties =
            AllocationProperties { kind: ALLOCATION_PINNED, location, ..Default::default() };
        let pages = call!(out <- self.create(out, len, &properties, 0))?;
        let mapped = call!(self.map(at.0, len, 0, pages, 0));
        // From here on, unmapping frees them.
        code!(self.release(pages));
        mapped?;
        let access = [location[0], location[1], ACCESS_READ_WRITE];
        call!(self.set_access(at.0, len, &access, 1))
            .inspect_err(|_| _ = code!(self.unmap(at.0, len)))?;
        Ok(at)
    }

    /// Only the segment that had these addresses can get them again, so they retire by themselves.
    fn release(&self, at: DeviceAddr, len: u64, _retire: bool) -> Result<()> {
        call!(self.unmap(at.0, len))
    }

    fn pages_outlive_context(&self) -> bool {
        true
    }

    /// A copy of the program's that waits behind the function can hold a lock that ours needs.
    fn copies_during_host_functions(&self) -> Copies {
        Copies::MayHang
    }

    fn fills_short_ranges(&self) -> bool {
        true
    }

    fn checks_advised_ranges(&self) -> bool {
        true
    }

    fn can_unregister(&self) -> bool {
        true
    }

    fn copy(&self, to: u64, from: u64, len: u64, per_thread: bool) -> Code {
        if per_thread {
            code!(self.copy_per_thread(to, from, len))
        } else {
            code!(self.copy(to, from, len))
        }
    }

    fn queue_copy(&self, to: u64, from: u64, len: u64, stream: Stream) -> Result<()> {
        call!(self.queue_copy(to, from, len, stream))
    }

    /// Since CUDA 12.4.
    fn describes_parameters(&self) -> bool {
        self.table.function_parameter.entry.is_some()
    }

    fn parameters(&self, kernel: Kernel) -> std::result::Result<Vec<Range<usize>>, String> {
        // The handle is a `CUkernel` or a `CUfunction`. Should a driver answer the wrong kind with
        // "no parameters", the right kind's answer is the longer one.
        let answers =
            [true, false].into_iter().filter_map(|as_kernel| self.parameters_as(kernel, as_kernel));
        answers.max_by_key(Vec::len).ok_or_else(|| "the driver does not describe it".into())
    }

    fn watch_modules(&self, call: &Call) -> Code {
        call.forward()
    }

    fn stand_in(&self, _: &Driver) -> Option<std::result::Result<HostAddr, Code>> {
        None
    }

    fn describe(
        &self,
        _: &Driver,
        managed: &Managed,
        pointer: u64,
        question: Question,
        out: Pointer,
    ) -> Code {
        match question {
            Question::Attribute(attribute) => attributes::store(managed, pointer, attribute, out),
            Question::Summary => INVALID_VALUE,
        }
    }

    /// The driver API keeps no last error.
    fn note_failure(&self, _: Code) {}
}
