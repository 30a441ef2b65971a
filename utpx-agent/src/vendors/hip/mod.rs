//! The agent on the HIP runtime API, through its public functions only.
//!
//! The runtime picks device addresses itself, so HIP always rewrites, with layouts read from code
//! objects. It also keeps a last error for each thread, which is how a program learns that a
//! `<<<>>>` launch failed: the agent's own calls must neither leave one nor hide one.

#![allow(unsafe_code)]

mod attributes;
mod files;
mod kernels;

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::sync::Mutex;
use std::{mem, ptr};

use utpx_common::api::Teardown;
use utpx_mirror::addr::{DeviceAddr, HostAddr, PAGE};

use self::kernels::Kernels;
use crate::hook::{self, Call, Hooks, Library, Pointer, Staged};
use crate::runtime::dialect::{Constants, Copies, Dialect, Question};
use crate::runtime::driver::{Context, Driver, Kernel, Stream};
use crate::runtime::ffi::{
    Code, NOT_SUPPORTED, OUT_OF_MEMORY, Result, SUCCESS, call, check, code, functions,
};
use crate::runtime::unmirrored::Managed;
use crate::{runtime, sys};

/// `hipMemcpyDefault`: the pointers decide.
const BY_ADDRESS: u32 = 4;
/// Its first version, as `hipRuntimeGetVersion` gives it.
const ROCM_6: c_int = 60_000_000;

functions! {
    struct Table {
        version(&mut c_int) = "hipRuntimeGetVersion";
        get_device(*mut c_int) = "hipGetDevice";
        set_device(c_int) = "hipSetDevice";
        stream_device(Stream) = "hipGetStreamDeviceId";
        is_capturing(Stream, &mut u32) = "hipStreamIsCapturing";
        device_count(&mut c_int) = "hipGetDeviceCount";
        peek_error() = "hipPeekAtLastError";
        take_error() = "hipGetLastError";
        allocate(&mut u64, u64) = "hipMalloc";
        free(u64) = "hipFree";
        copy(u64, u64, u64, u32) = "hipMemcpy";
        copy_per_thread(u64, u64, u64, u32) = "hipMemcpy_spt";
        queue_copy(u64, u64, u64, u32, Stream) = "hipMemcpyAsync";
        attribute(u64, u32, u64) = "hipPointerGetAttribute";
    }
}

/// Returns a string and not a status, so it is not in the table.
const KERNEL_NAME: &str = "hipKernelNameRefByPtr";
type KernelName = unsafe extern "C" fn(Kernel, Stream) -> *const c_char;

struct Hip {
    table: Table,
    kernel_name: Option<KernelName>,
    kernels: Kernels,
    /// A pinned page to ask the runtime about, in a mirror's place.
    stand_in: Mutex<Option<HostAddr>>,
}

pub fn prepare(library: &Library) -> std::result::Result<Hooks, hook::Error> {
    runtime::prepare(library, &[Table::SYMBOLS, &[KERNEL_NAME]].concat(), |originals| {
        // SAFETY: this is the address of the runtime's function of that name and type.
        let as_function = |address: &u64| unsafe { mem::transmute::<u64, KernelName>(*address) };
        Box::new(Hip {
            table: Table::resolve(originals),
            kernel_name: originals.get(KERNEL_NAME).map(as_function),
            kernels: Kernels::default(),
            stand_in: Mutex::new(None),
        })
    })
}

impl Hip {
    fn is_rocm_6(&self) -> bool {
        call!(out <- self.version(out)).is_ok_and(|version| version >= ROCM_6)
    }

    /// The name under which the program registered a kernel's host handle.
    fn registered_name(&self, kernel: Kernel) -> Option<String> {
        // SAFETY: the runtime only looks the handle up, and returns null or a string that lasts as
        // long as the kernel.
        unsafe {
            let name = self.kernel_name?(kernel, Stream(0));
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    fn pinned_page(&self, driver: &Driver) -> std::result::Result<HostAddr, Code> {
        let mut stand_in = self.stand_in.lock().expect("a panic ends the process");
        let allocate = || driver.allocate_pinned(PAGE).map_err(|error| error.code);
        let page = stand_in.map_or_else(allocate, Ok)?;
        Ok(*stand_in.insert(page))
    }

    /// What the runtime stores for an attribute of pinned memory, over a word of `filler`.
    fn ask(&self, driver: &Driver, attribute: u32, filler: u64) -> std::result::Result<u64, Code> {
        let page = self.pinned_page(driver)?;
        // Two words, since one attribute is a pair.
        let mut answer = Staged::from_words(vec![filler; 2]);
        match code!(self.attribute(answer.address(), attribute, page.0)) {
            SUCCESS => Ok(answer.words()[0]),
            code => Err(code),
        }
    }
}

/// Zero stays free to mean no context.
fn device_context(device: c_int) -> Context {
    Context(u64::from(device.cast_unsigned()) + 1)
}

impl Dialect for Hip {
    fn constants(&self) -> &'static Constants {
        &Constants {
            default_stream: Stream(0),
            extra_end: 3,
            integrated_attribute: 16,
            host_atomics_attribute: 15,
            min_uncached_len: (2 << 20) + PAGE,
            reserves_addresses: false,
            may_show_device_memory: true,
            answers_empty_allocations: true,
            frees_from_inside: true,
            capture_spoils_events: true,
            small_copies_may_block: true,
            checks_queried_ranges: false,
            advice: &[1, 2, 3, 4, 5, 6, 100, 101],
            judges_hints: true,
        }
    }

    fn current_context(&self) -> Context {
        let mut device = 0;
        let code = code!(quick self.get_device(&raw mut device));
        if code == SUCCESS { device_context(device) } else { Context::default() }
    }

    fn context_of(&self, stream: Stream) -> Option<Context> {
        // This one returns the device, and no status.
        self.table.stream_device.entry?;
        c_int::try_from(code!(self.stream_device(stream))).ok().map(device_context)
    }

    fn check_stream(&self, stream: Stream) -> Result<()> {
        call!(self.is_capturing(stream, &mut 0))
    }

    fn device_count(&self) -> Result<c_int> {
        call!(out <- self.device_count(out))
    }

    fn within(&self, context: Context, body: &mut dyn FnMut()) -> Result<()> {
        let enter = |context: Context| call!(self.set_device(context.0 as c_int - 1));
        let was_clean = code!(self.peek_error()) == SUCCESS;
        let before = self.current_context();
        if before != context {
            enter(context)?;
        }
        body();
        if before != context {
            enter(before)?;
        }
        if was_clean {
            code!(self.take_error());
        }
        Ok(())
    }

    fn ending(&self, _: Teardown, _: u64) -> Option<Context> {
        // Some versions forget every allocation in a reset.
        *self.stand_in.lock().expect("a panic ends the process") = None;
        Some(self.current_context())
    }

    fn has_ended(&self, _: Teardown, _: u64) -> bool {
        true
    }

    fn reserve(&self, _: DeviceAddr, _: u64) -> Result<DeviceAddr> {
        check("reserving device addresses", NOT_SUPPORTED).map(|()| DeviceAddr(0))
    }

    fn unreserve(&self, _: DeviceAddr, _: u64) {}

    fn allocate(&self, _: DeviceAddr, len: u64, _: c_int) -> Result<DeviceAddr> {
        call!(out <- self.allocate(out, len)).map(DeviceAddr)
    }

    fn release(&self, at: DeviceAddr, len: u64, retire: bool) -> Result<()> {
        call!(self.free(at.0))?;
        if retire {
            // Device addresses come out of the process's own, so taking them there keeps them from
            // being handed out again, unless the runtime has held on to them.
            sys::reserve_addresses(at.0, len);
        }
        Ok(())
    }

    fn pages_outlive_context(&self) -> bool {
        false
    }

    /// In ROCm 5.2, the thread that runs the function is also the one that ends waits.
    fn copies_during_host_functions(&self) -> Copies {
        if self.is_rocm_6() { Copies::Finish } else { Copies::Hang }
    }

    /// ROCm 5.2 runs on past the end.
    fn fills_short_ranges(&self) -> bool {
        self.is_rocm_6()
    }

    fn checks_advised_ranges(&self) -> bool {
        self.is_rocm_6()
    }

    /// ROCm 5.2 aborts on unregistering memory that kept its address on the GPU.
    fn can_unregister(&self) -> bool {
        self.is_rocm_6()
    }

    fn copy(&self, to: u64, from: u64, len: u64, per_thread: bool) -> Code {
        if per_thread {
            code!(self.copy_per_thread(to, from, len, BY_ADDRESS))
        } else {
            code!(self.copy(to, from, len, BY_ADDRESS))
        }
    }

    fn queue_copy(&self, to: u64, from: u64, len: u64, stream: Stream) -> Result<()> {
        call!(self.queue_copy(to, from, len, BY_ADDRESS, stream))
    }

    fn describes_parameters(&self) -> bool {
        true
    }

    fn parameters(&self, kernel: Kernel) -> std::result::Result<Vec<Range<usize>>, String> {
        self.kernels.layout(kernel, |kernel| self.registered_name(kernel))
    }

    fn watch_modules(&self, call: &Call) -> Code {
        self.kernels.watch(call)
    }

    fn stand_in(&self, driver: &Driver) -> Option<std::result::Result<HostAddr, Code>> {
        Some(self.pinned_page(driver))
    }

    fn describe(
        &self,
        driver: &Driver,
        managed: &Managed,
        pointer: u64,
        question: Question,
        out: Pointer,
    ) -> Code {
        match question {
            Question::Attribute(attribute) => {
                let ask = |filler| self.ask(driver, attribute, filler);
                attributes::store(managed, pointer, attribute, ask, out).err().unwrap_or(SUCCESS)
            }
            Question::Summary => {
                attributes::store_summary(managed, pointer, self.is_rocm_6(), out);
                SUCCESS
            }
        }
    }

    /// There is no call that sets the last error, so a call is made that fails.
    fn note_failure(&self, code: Code) {
        if code!(self.peek_error()) == code {
            return;
        }
        if code == OUT_OF_MEMORY {
            code!(self.allocate(&mut 0, 1 << 62));
        } else {
            code!(self.get_device(ptr::null_mut()));
        }
    }
}
