//! The driver functions that the agent itself calls, past hooks and uprobes.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::{mem, ptr};

use crate::addr::{AliasAddr, DeviceAddr, HostAddr, Span};
use crate::hook::{self, Originals};
use crate::mirror::{DeviceError, Failure};

/// A `CUresult`.
pub type Code = u32;
pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
const DEINITIALIZED: Code = 4;
pub const NOT_SUPPORTED: Code = 801;
/// Errors that a kernel causes, and that last until its context is destroyed.
const STICKY: &[Code] = &[214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721];

const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const CAPTURE_MODE_RELAXED: u32 = 2;
const ALLOCATION_PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const ACCESS_READ_WRITE: u32 = 3;

pub type Result<T> = std::result::Result<T, DeviceError>;

macro_rules! handles {
    ($($name:ident),+) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u64);
    )+};
}

handles!(Context, Stream, Event, Kernel);

impl Stream {
    pub const LEGACY: Stream = Stream(1);
    pub const PER_THREAD: Stream = Stream(2);
}

/// `CUmemAllocationProp`.
#[derive(Default)]
#[repr(C)]
struct AllocationProperties {
    kind: u32,
    handle_types: u32,
    location: [u32; 2],
    unused: [u64; 2],
}

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)+) => {
        /// A function that this version of the driver lacks is `None`, and returns `NOT_SUPPORTED`.
        #[allow(non_snake_case)]
        pub struct Driver {
            $($name: Option<unsafe extern "C" fn($($parameter),*) -> Code>,)+
        }

        impl Driver {
            pub const FUNCTIONS: &[&str] = &[$(stringify!($name)),+];

            fn resolve(originals: &Originals) -> Driver {
                Driver {
                    $($name: originals.get(stringify!($name)).map(|address| {
                        // SAFETY: this is the address of the driver's function of that name.
                        unsafe { mem::transmute::<u64, unsafe extern "C" fn($($parameter),*) -> Code>(*address) }
                    }),)+
                }
            }
        }
    };
}

functions! {
    cuGetErrorName(Code, &mut *const c_char);
    cuCtxGetCurrent(&mut Context);
    cuCtxGetDevice(&mut c_int);
    cuCtxPushCurrent_v2(Context);
    cuCtxPopCurrent_v2(&mut Context);
    cuDevicePrimaryCtxGetState(c_int, &mut u32, &mut c_int);
    cuDevicePrimaryCtxRetain(&mut Context, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuThreadExchangeStreamCaptureMode(&mut u32);
    cuMemGetInfo_v2(&mut u64, &mut u64);
    cuMemAddressReserve(&mut u64, u64, u64, u64, u64);
    cuMemAddressFree(u64, u64);
    cuMemCreate(&mut u64, u64, &AllocationProperties, u64);
    cuMemMap(u64, u64, u64, u64, u64);
    cuMemSetAccess(u64, u64, &[u32; 3], u64);
    cuMemUnmap(u64, u64);
    cuMemRelease(u64);
    cuMemHostAlloc(&mut u64, u64, u32);
    cuMemFreeHost(u64);
    cuMemHostRegister_v2(u64, u64, u32);
    cuMemHostUnregister(u64);
    cuMemHostGetDevicePointer_v2(&mut u64, u64, u32);
    cuMemcpy(u64, u64, u64);
    cuMemcpy_ptds(u64, u64, u64);
    cuMemcpyAsync(u64, u64, u64, Stream);
    cuMemsetD8Async(u64, u8, u64, Stream);
    cuStreamCreate(&mut Stream, u32);
    cuStreamDestroy_v2(Stream);
    cuStreamSynchronize(Stream);
    cuStreamIsCapturing(Stream, &mut u32);
    cuEventCreate(&mut Event, u32);
    cuEventDestroy_v2(Event);
    cuEventRecord(Event, Stream);
    cuEventQuery(Event);
    cuEventSynchronize(Event);
    cuFuncGetParamInfo(Kernel, u64, &mut usize, &mut usize);
    cuKernelGetParamInfo(Kernel, u64, &mut usize, &mut usize);
}

/// The function's code.
macro_rules! code {
    ($driver:ident.$name:ident($($argument:expr),*)) => {
        match $driver.$name {
            // SAFETY: the signature is the driver's. Addresses and handles come from the driver,
            // from the mirror, or from a call that the program is making with them.
            Some(function) => unsafe { function($($argument),*) },
            None => NOT_SUPPORTED,
        }
    };
}

/// The function's result. With `out` among the arguments, its value is what was stored there.
macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), code!($driver.$name($($argument),*)))
    };
    ($out:ident <- $($call:tt)+) => {{
        let mut value = Default::default();
        let $out = &mut value;
        call!($($call)+).map(|()| value)
    }};
}

impl Driver {
    pub fn new(originals: &Originals) -> std::result::Result<Driver, hook::Error> {
        // What it takes to keep the promise of `UTPX_FALLBACK=host`; the mirror checks the rest.
        let essential = ["cuCtxGetCurrent", "cuCtxGetDevice", "cuMemHostAlloc", "cuMemFreeHost"];
        match essential.into_iter().find(|name| !originals.contains_key(name)) {
            Some(name) => Err(hook::Error::Missing(name)),
            None => Ok(Driver::resolve(originals)),
        }
    }

    pub fn check(&self, call: &'static str, code: Code) -> Result<()> {
        let failure = match code {
            SUCCESS => return Ok(()),
            OUT_OF_MEMORY => Failure::OutOfMemory,
            DEINITIALIZED => Failure::ShutDown,
            _ if STICKY.contains(&code) => Failure::Crashed,
            _ => Failure::Other,
        };
        let mut name = ptr::null();
        let name = if code!(self.cuGetErrorName(code, &mut name)) == SUCCESS && !name.is_null() {
            // SAFETY: the driver has stored the address of a static C string.
            unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
        } else {
            format!("error {code}")
        };
        Err(DeviceError { failure, call, code, name })
    }

    /// The default value if the thread has none.
    pub fn current_context(&self) -> Context {
        let mut context = Context::default();
        code!(self.cuCtxGetCurrent(&mut context));
        context
    }

    pub fn current_device(&self) -> Result<c_int> {
        call!(out <- self.cuCtxGetDevice(out))
    }

    /// Runs `body` in `context`, and exempt from the bans that a graph capture puts on this thread.
    pub fn within<T>(&self, context: Context, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let switch = self.current_context() != context;
        if switch {
            call!(self.cuCtxPushCurrent_v2(context))?;
        }
        let mut mode = CAPTURE_MODE_RELAXED;
        let relaxed = code!(self.cuThreadExchangeStreamCaptureMode(&mut mode)) == SUCCESS;
        let result = body();
        if relaxed {
            code!(self.cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        if switch {
            code!(self.cuCtxPopCurrent_v2(&mut Context::default()));
        }
        result
    }

    pub fn primary_is_active(&self, device: c_int) -> Result<bool> {
        call!(out <- self.cuDevicePrimaryCtxGetState(device, &mut 0, out)).map(|active| active != 0)
    }

    pub fn active_primary(&self, device: c_int) -> Option<Context> {
        self.primary_is_active(device).ok().filter(|active| *active)?;
        let context = call!(out <- self.cuDevicePrimaryCtxRetain(out, device)).ok()?;
        code!(self.cuDevicePrimaryCtxRelease_v2(device));
        Some(context)
    }

    /// Free and total bytes of the current device.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        call!(self.cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free, total))
    }

    pub fn reserve(&self, len: u64, alignment: u64) -> Result<DeviceAddr> {
        call!(out <- self.cuMemAddressReserve(out, len, alignment, 0, 0)).map(DeviceAddr)
    }

    pub fn unreserve(&self, at: DeviceAddr, len: u64) {
        code!(self.cuMemAddressFree(at.0, len));
    }

    /// Puts new device pages behind reserved addresses. `unmap` frees them.
    pub fn map_new(&self, at: DeviceAddr, len: u64, device: c_int) -> Result<()> {
        let location = [LOCATION_DEVICE, device.cast_unsigned()];
        let properties =
            AllocationProperties { kind: ALLOCATION_PINNED, location, ..Default::default() };
        let pages = call!(out <- self.cuMemCreate(out, len, &properties, 0))?;
        let mapped = call!(self.cuMemMap(at.0, len, 0, pages, 0));
        code!(self.cuMemRelease(pages));
        mapped?;
        let access = [location[0], location[1], ACCESS_READ_WRITE];
        call!(self.cuMemSetAccess(at.0, len, &access, 1)).inspect_err(|_| _ = self.unmap(at, len))
    }

    pub fn unmap(&self, at: DeviceAddr, len: u64) -> Result<()> {
        call!(self.cuMemUnmap(at.0, len))
    }

    /// Zeroed, as fresh managed memory is.
    pub fn allocate_pinned(&self, len: u64) -> Result<HostAddr> {
        let at = call!(out <- self.cuMemHostAlloc(out, len, PORTABLE_AND_MAPPED))?;
        // SAFETY: the driver has just allocated that many bytes of host memory there.
        unsafe { ptr::write_bytes(at as *mut u8, 0, len as usize) };
        Ok(HostAddr(at))
    }

    pub fn free_pinned(&self, at: HostAddr) -> Result<()> {
        call!(self.cuMemFreeHost(at.0))
    }

    pub fn pin(&self, at: AliasAddr, len: u64) -> Result<()> {
        call!(self.cuMemHostRegister_v2(at.0, len, PORTABLE_AND_MAPPED))
    }

    /// Fails unless kernels will find the pages at the host's own addresses.
    pub fn map_host(&self, span: Span) -> Result<()> {
        call!(self.cuMemHostRegister_v2(span.start.0, span.len(), PORTABLE_AND_MAPPED))?;
        call!(out <- self.cuMemHostGetDevicePointer_v2(out, span.start.0, 0))
            .and_then(|at| {
                let code = if at == span.start.0 { SUCCESS } else { NOT_SUPPORTED };
                self.check("registering host memory at its own address", code)
            })
            .inspect_err(|_| _ = self.unregister(span.start.0))
    }

    /// Undoes `pin` or `map_host`. Waits until the device is idle.
    pub fn unregister(&self, at: u64) -> Result<()> {
        call!(self.cuMemHostUnregister(at))
    }

    /// Blocks, in order with the legacy or the per-thread default stream.
    pub fn copy(&self, to: u64, from: u64, len: u64, per_thread: bool) -> Code {
        if per_thread {
            code!(self.cuMemcpy_ptds(to, from, len))
        } else {
            code!(self.cuMemcpy(to, from, len))
        }
    }

    pub fn queue_copy(&self, to: u64, from: u64, len: u64, stream: Stream) -> Result<()> {
        call!(self.cuMemcpyAsync(to, from, len, stream))
    }

    pub fn queue_zero(&self, at: DeviceAddr, len: u64, stream: Stream) -> Result<()> {
        call!(self.cuMemsetD8Async(at.0, 0, len, stream))
    }

    /// A stream that waits for no other.
    pub fn create_stream(&self) -> Result<Stream> {
        call!(out <- self.cuStreamCreate(out, STREAM_NON_BLOCKING))
    }

    pub fn destroy_stream(&self, stream: Stream) {
        code!(self.cuStreamDestroy_v2(stream));
    }

    pub fn wait_for_stream(&self, stream: Stream) -> Result<()> {
        call!(self.cuStreamSynchronize(stream))
    }

    pub fn is_capturing(&self, stream: Stream) -> bool {
        let mut status = 0;
        code!(self.cuStreamIsCapturing(stream, &mut status)) != SUCCESS || status != 0
    }

    pub fn create_event(&self) -> Result<Event> {
        call!(out <- self.cuEventCreate(out, EVENT_DISABLE_TIMING))
    }

    pub fn destroy_event(&self, event: Event) {
        code!(self.cuEventDestroy_v2(event));
    }

    pub fn record(&self, event: Event, stream: Stream) -> Result<()> {
        call!(self.cuEventRecord(event, stream))
    }

    pub fn has_happened(&self, event: Event) -> bool {
        code!(self.cuEventQuery(event)) == SUCCESS
    }

    pub fn wait_for_event(&self, event: Event) -> Result<()> {
        call!(self.cuEventSynchronize(event))
    }

    /// Since CUDA 12.4.
    pub fn describes_parameters(&self) -> bool {
        self.cuFuncGetParamInfo.is_some()
    }

    /// The offset and size of each parameter of a `CUfunction` or a `CUkernel`.
    pub fn parameters(&self, kernel: Kernel) -> Option<Vec<(usize, usize)>> {
        let ask = |as_kernel: bool| {
            let mut parameters = Vec::new();
            loop {
                let (index, mut offset, mut size) = (parameters.len() as u64, 0, 0);
                let code = if as_kernel {
                    code!(self.cuKernelGetParamInfo(kernel, index, &mut offset, &mut size))
                } else {
                    code!(self.cuFuncGetParamInfo(kernel, index, &mut offset, &mut size))
                };
                match code {
                    SUCCESS => parameters.push((offset, size)),
                    // Past the last one. The other kind of handle gives another code.
                    INVALID_VALUE => return Some(parameters),
                    _ => return None,
                }
            }
        };
        // Should a driver answer the wrong kind of handle with "no parameters", the other kind's
        // answer is the longer one.
        [ask(true), ask(false)].into_iter().flatten().max_by_key(Vec::len)
    }
}
