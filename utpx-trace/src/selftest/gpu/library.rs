//! Loads NVIDIA's driver or the HIP runtime, and names the functions of both.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::{env, ptr};

use anyhow::{Context, Result, anyhow, bail};

use crate::selftest::setup::Vendor;

/// A context, module, function, stream or event.
pub type Handle = *mut c_void;
pub type Callback = unsafe extern "C" fn(stream: Handle, status: c_int, data: *mut c_void);

const CUDA_DRIVER: &str = "libcuda.so.1";
const HIP_RUNTIMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"];

/// A GPU library, which is never unloaded.
pub struct Library {
    pub vendor: Vendor,
    path: PathBuf,
    handle: &'static libloading::Library,
}

/// Each row has a signature, and the symbols that have it: CUDA's, then HIP's.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) = $cuda:literal | $hip:literal;)+) => {
        // A row has as many arguments as its function.
        #[allow(clippy::too_many_arguments)]
        impl Library {$(
            /// # Safety
            ///
            /// As for the vendor's function.
            pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                let symbol = if self.vendor == Vendor::Nvidia { $cuda } else { $hip };
                // SAFETY: the row has the signature from the vendor's header.
                let code = unsafe {
                    self.function::<unsafe extern "C" fn($($type),*) -> c_int>(symbol)?($($argument),*)
                };
                if code == 0 { Ok(()) } else { Err(self.error(symbol, code)) }
            }
        )+}
    };
}

functions! {
    init(flags: c_uint) = "cuInit" | "hipInit";
    version(out: &mut c_int) = "cuDriverGetVersion" | "hipRuntimeGetVersion";
    device_count(out: &mut c_int) = "cuDeviceGetCount" | "hipGetDeviceCount";
    device(out: &mut c_int, ordinal: c_int) = "cuDeviceGet" | "hipDeviceGet";
    device_name(out: *mut u8, len: c_int, device: c_int) = "cuDeviceGetName" | "hipDeviceGetName";
    total_memory(out: &mut usize, device: c_int) = "cuDeviceTotalMem_v2" | "hipDeviceTotalMem";
    memory(free: &mut usize, total: &mut usize) = "cuMemGetInfo_v2" | "hipMemGetInfo";
    synchronize() = "cuCtxSynchronize" | "hipDeviceSynchronize";

    load_module(out: &mut Handle, image: *const u8) = "cuModuleLoadData" | "hipModuleLoadData";
    kernel(out: &mut Handle, module: Handle, name: *const c_char)
        = "cuModuleGetFunction" | "hipModuleGetFunction";
    launch(
        kernel: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint,
        block_y: c_uint, block_z: c_uint, shared: c_uint, stream: Handle,
        parameters: *mut *mut u64, extra: *mut *mut c_void
    ) = "cuLaunchKernel" | "hipModuleLaunchKernel";

    allocate_managed(out: &mut u64, len: usize, flags: c_uint)
        = "cuMemAllocManaged" | "hipMallocManaged";
    allocate_pinned(out: &mut u64, len: usize, flags: c_uint) = "cuMemHostAlloc" | "hipHostMalloc";
    allocate_device(out: &mut u64, len: usize) = "cuMemAlloc_v2" | "hipMalloc";
    free(address: u64) = "cuMemFree_v2" | "hipFree";
    free_pinned(address: u64) = "cuMemFreeHost" | "hipHostFree";
    memset(address: u64, byte: u8, len: usize) = "cuMemsetD8_v2" | "hipMemsetD8";

    create_stream(out: &mut Handle, flags: c_uint) = "cuStreamCreate" | "hipStreamCreateWithFlags";
    destroy_stream(stream: Handle) = "cuStreamDestroy_v2" | "hipStreamDestroy";
    wait_for_stream(stream: Handle) = "cuStreamSynchronize" | "hipStreamSynchronize";
    add_callback(stream: Handle, function: Callback, data: *mut c_void, flags: c_uint)
        = "cuStreamAddCallback" | "hipStreamAddCallback";
    create_event(out: &mut Handle, flags: c_uint) = "cuEventCreate" | "hipEventCreateWithFlags";
    record_event(event: Handle, stream: Handle) = "cuEventRecord" | "hipEventRecord";
    wait_in_stream(stream: Handle, event: Handle, flags: c_uint)
        = "cuStreamWaitEvent" | "hipStreamWaitEvent";

    cuda_attribute(out: &mut c_int, which: c_int, device: c_int) = "cuDeviceGetAttribute" | "";
    cuda_primary_context(out: &mut Handle, device: c_int) = "cuDevicePrimaryCtxRetain" | "";
    cuda_set_context(context: Handle) = "cuCtxSetCurrent" | "";
    cuda_copy(to: u64, from: u64, len: usize) = "cuMemcpy" | "";

    hip_properties(out: *mut u64, ordinal: c_int) = "" | "hipGetDeviceProperties";
    hip_copy(to: u64, from: u64, len: usize, kind: c_int) = "" | "hipMemcpy";

    rtc_create(
        out: &mut Handle, source: *const c_char, name: *const c_char, header_count: c_int,
        headers: *const *const c_char, header_names: *const *const c_char
    ) = "" | "hiprtcCreateProgram";
    rtc_compile(program: Handle, option_count: c_int, options: *const *const c_char)
        = "" | "hiprtcCompileProgram";
    rtc_log_len(program: Handle, out: &mut usize) = "" | "hiprtcGetProgramLogSize";
    rtc_log(program: Handle, out: *mut u8) = "" | "hiprtcGetProgramLog";
    rtc_code_len(program: Handle, out: &mut usize) = "" | "hiprtcGetCodeSize";
    rtc_code(program: Handle, out: *mut u8) = "" | "hiprtcGetCode";
}

impl Library {
    pub fn load(vendor: Vendor) -> Result<Self> {
        match vendor {
            Vendor::Nvidia => Self::first_of(vendor, [CUDA_DRIVER.into()])?
                .context("libcuda.so.1 is not installed"),
            Vendor::Amd => Self::first_of(vendor, hip_runtime_paths())?
                .context("libamdhip64 is not installed; if ROCm is, set ROCM_PATH"),
        }
    }

    /// The hipRTC of this runtime's version. ROCm 5 has it in the runtime itself.
    pub fn hiprtc(&self) -> Result<Self> {
        let mut path = self.path.clone();
        // SAFETY: the address is not used.
        if unsafe { self.function::<*const c_void>("hiprtcCreateProgram") }.is_err() {
            let version = path.extension().unwrap_or_default().display();
            path.set_file_name(format!("libhiprtc.so.{version}"));
        }
        let name = PathBuf::from(path.file_name().unwrap_or_default());
        Self::first_of(self.vendor, [path, name.clone()])?
            .with_context(|| format!("{} is not installed; install hipRTC", name.display()))
    }

    /// `None` if none of the files exists.
    fn first_of(vendor: Vendor, paths: impl IntoIterator<Item = PathBuf>) -> Result<Option<Self>> {
        for path in paths {
            // SAFETY: a GPU library's constructors may run at any time.
            let why = match unsafe { libloading::Library::new(&path) } {
                Ok(it) => return Ok(Some(Self { vendor, path, handle: Box::leak(Box::new(it)) })),
                Err(error) => anyhow!(error).root_cause().to_string(),
            };
            // For a missing dependency, the loader's message starts with that one's name.
            if !why.starts_with(&format!("{}: cannot open shared object", path.display())) {
                bail!("cannot load {}: {why}", path.display());
            }
        }
        Ok(None)
    }

    /// # Safety
    ///
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller's promise; the library stays loaded.
        let found = unsafe { self.handle.get::<F>(symbol) };
        found.map(|it| *it).map_err(|_| anyhow!("{} lacks {symbol}", self.path.display()))
    }

    fn error(&self, symbol: &str, code: c_int) -> anyhow::Error {
        type Cuda = unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int;
        type Hip = unsafe extern "C" fn(c_int) -> *const c_char;
        let mut name = ptr::null();
        let hip =
            if symbol.starts_with("hiprtc") { "hiprtcGetErrorString" } else { "hipGetErrorName" };
        // SAFETY: the types are the headers'. Each function gives null or a static string.
        let name = unsafe {
            let _ = match self.vendor {
                Vendor::Nvidia => {
                    self.function::<Cuda>("cuGetErrorName").map(|get| _ = get(code, &mut name))
                }
                Vendor::Amd => self.function::<Hip>(hip).map(|get| name = get(code)),
            };
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        anyhow!("{symbol} failed with {} ({code})", name.to_string_lossy())
    }
}

/// The runtime that the environment chooses comes first, even if the system has a newer one.
fn hip_runtime_paths() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let searched = variable("LD_LIBRARY_PATH");
    let chosen = searched.iter().flat_map(env::split_paths).filter(|it| it.is_absolute());
    let rocm = variable("ROCM_PATH").map(|root| Path::new(&root).join("lib"));
    // A name with no directory is left to the loader.
    let directories = chosen.chain(rocm).chain(["", "/opt/rocm/lib"].map(PathBuf::from));
    directories.flat_map(|directory| HIP_RUNTIMES.map(|name| directory.join(name))).collect()
}
