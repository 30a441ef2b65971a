//! The GPU library, of either vendor, behind one interface. All of the self-test's unsafe code is here.
//!
//! Only a [`Gpu`] allocates, and on NVIDIA there is none unless the agent has confirmed that the
//! driver's managed allocator cannot be reached.

#![allow(unsafe_code)]

mod agent;
mod library;
mod memory;

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result, ensure};
use utpx_model::units;

pub use self::agent::Agent;
use self::library::{Handle, Library};
pub use self::memory::{Buffer, Kind, Span, WORD};
use super::protocol::Device;
use super::setup::Vendor;

const PTX: &str = include_str!("kernels.ptx");
const HIP_SOURCE: &str = include_str!("kernels.hip");

const THREADS_IN_BLOCK: u32 = 256;
const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];
const HIP_COPY_DEFAULT: c_int = 4;
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_WITHOUT_TIMING: u32 = 2;

/// An initialised library, and its first device. It has no context yet.
pub struct Driver {
    library: Library,
    device: c_int,
    device_count: c_int,
    version: [u32; 2],
}

impl Driver {
    /// Fails if the vendor has no usable GPU here.
    pub fn start(vendor: Vendor) -> Result<Self> {
        let library = Library::load(vendor)?;
        let (mut device, mut device_count, mut version) = (0, 0, 0);
        // SAFETY: these calls only write their results.
        unsafe {
            library.init(0)?;
            library.device_count(&mut device_count)?;
            ensure!(device_count > 0, "the GPU library finds no device");
            library.device(&mut device, 0)?;
            library.version(&mut version)?;
        }
        let version = match vendor {
            Vendor::Nvidia => [version / 1000, version % 1000 / 10],
            Vendor::Amd => [version / 10_000_000, version / 100_000 % 100],
        };
        Ok(Self { library, device, device_count, version: version.map(|part| part as u32) })
    }

    pub fn describe(&self) -> Result<Device> {
        let (mut name, mut memory) = ([0; 256], 0);
        // SAFETY: the name has room for the length given, and a terminator.
        unsafe {
            self.library.device_name(name.as_mut_ptr(), name.len() as c_int - 1, self.device)?;
            self.library.total_memory(&mut memory, self.device)?;
        }
        Ok(Device {
            name: terminated(&name),
            architecture: self.architecture().ok(),
            memory_bytes: memory as u64,
            count: self.device_count as u32,
            api_version: self.version,
        })
    }

    fn architecture(&self) -> Result<String> {
        if self.library.vendor == Vendor::Nvidia {
            let mut parts = [0; 2];
            for (part, which) in parts.iter_mut().zip(COMPUTE_CAPABILITY) {
                // SAFETY: the call only writes its result.
                unsafe { self.library.cuda_attribute(part, which, self.device) }?;
            }
            return Ok(format!("sm_{}{}", parts[0], parts[1]));
        }
        let mut properties = [0u64; 1024];
        // SAFETY: `hipDeviceProp_t` has under 2 KiB in every version.
        unsafe { self.library.hip_properties(properties.as_mut_ptr(), 0) }?;
        // `gcnArchName` moves between versions. It is the only such text after the device's name.
        let rest = &bytemuck::cast_slice::<u64, u8>(&properties)[256..];
        let at = rest.windows(3).position(|it| it == b"gfx").context("no architecture")?;
        Ok(terminated(&rest[at..]))
    }

    /// The kernels, as an image for [`Self::open`].
    pub fn compile(&self) -> Result<Vec<u8>> {
        if self.library.vendor == Vendor::Nvidia {
            return Ok(CString::new(PTX)?.into_bytes_with_nul());
        }
        let (rtc, source) = (self.library.hiprtc()?, CString::new(HIP_SOURCE)?);
        let (mut program, mut len, none) = (ptr::null_mut(), 0, ptr::null());
        // SAFETY: the strings are terminated, and each buffer has the length that hipRTC gave.
        unsafe {
            rtc.rtc_create(&mut program, source.as_ptr(), c"kernels.hip".as_ptr(), 0, none, none)?;
            if let Err(error) = rtc.rtc_compile(program, 0, none) {
                rtc.rtc_log_len(program, &mut len)?;
                let mut log = vec![0; len + 1];
                rtc.rtc_log(program, log.as_mut_ptr())?;
                eprintln!("{}", terminated(&log));
                return Err(error);
            }
            rtc.rtc_code_len(program, &mut len)?;
            let mut code = vec![0; len];
            rtc.rtc_code(program, code.as_mut_ptr())?;
            Ok(code)
        }
    }

    /// Makes the device current on this thread, and loads the kernels.
    pub fn open(self, image: &'static [u8]) -> Result<Gpu> {
        let Self { library, device, version, .. } = self;
        let agent = Agent::find();
        ensure!(
            agent.as_ref().map_or(library.vendor == Vendor::Amd, Agent::prevents_managed),
            "the agent is missing or has not hooked the GPU library, so nothing was allocated"
        );
        let (mut context, mut module) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context is the driver's own, and the image is from `compile`.
        unsafe {
            if library.vendor == Vendor::Nvidia {
                library.cuda_primary_context(&mut context, device)?;
                library.cuda_set_context(context)?;
            }
            library.load_module(&mut module, image.as_ptr())?;
        }
        let kernel = |name: &CStr| {
            let mut kernel = ptr::null_mut();
            // SAFETY: the module is loaded, and the name is terminated.
            unsafe { library.kernel(&mut kernel, module, name.as_ptr()) }.map(|()| kernel)
        };
        Ok(Gpu {
            add: kernel(c"utpx_selftest_add")?,
            add_through: kernel(c"utpx_selftest_add_through")?,
            triad: kernel(c"utpx_selftest_triad")?,
            orders_host_functions: library.vendor == Vendor::Nvidia || version >= [6, 0],
            library,
            agent,
        })
    }
}

/// A device with the kernels loaded. It stays on the thread where it is current.
pub struct Gpu {
    library: Library,
    pub agent: Option<Agent>,
    /// Whether work that is queued behind a host function is known to wait for it.
    pub orders_host_functions: bool,
    add: Handle,
    add_through: Handle,
    triad: Handle,
}

impl Gpu {
    pub fn free_memory(&self) -> Result<usize> {
        let mut free = 0;
        // SAFETY: the call only writes its results.
        unsafe { self.library.memory(&mut free, &mut 0) }.map(|()| free)
    }

    pub fn allocate(&self, kind: Kind, words: usize) -> Result<Buffer<'_>> {
        let free = self.free_memory()?;
        ensure!(
            words * WORD <= free / 2,
            "the GPU has only {} free; end the programs that use it",
            units::bytes(free as u64)
        );
        Buffer::new(&self.library, kind, words)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes nothing.
        unsafe { self.library.synchronize() }
    }

    /// Copies, and waits until that is done.
    pub fn copy(&self, to: Span, from: Span) -> Result<()> {
        assert_eq!(to.len, from.len);
        // SAFETY: both spans are live until the wait has ended.
        unsafe {
            match self.library.vendor {
                Vendor::Nvidia => self.library.cuda_copy(to.address, from.address, to.len),
                Vendor::Amd => {
                    self.library.hip_copy(to.address, from.address, to.len, HIP_COPY_DEFAULT)
                }
            }
        }?;
        self.synchronize()
    }

    /// Sets the bytes, and waits until that is done.
    pub fn memset(&self, span: Span, byte: u8) -> Result<()> {
        // SAFETY: the span is live until the wait has ended.
        unsafe { self.library.memset(span.address, byte, span.len) }?;
        self.synchronize()
    }

    pub fn default_stream(&self) -> Stream<'_> {
        Stream { gpu: self, handle: ptr::null_mut() }
    }

    pub fn create_stream(&self) -> Result<Stream<'_>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the call only writes its result.
        unsafe { self.library.create_stream(&mut handle, STREAM_NON_BLOCKING) }?;
        Ok(Stream { gpu: self, handle })
    }
}

/// Queues work. Its spans must be of [`Buffer`]s, which outlive the work since freeing waits for it.
pub struct Stream<'gpu> {
    gpu: &'gpu Gpu,
    handle: Handle,
}

/// What [`Stream::add_on_host`] passes to its host function.
struct HostAddition {
    start: *mut u64,
    words: usize,
    amount: u64,
    done: Sender<()>,
}

impl Stream<'_> {
    /// Adds `amount` to each word.
    pub fn add(&self, array: Span, amount: u64) -> Result<()> {
        self.launch(self.gpu.add, array.words(), [array.address, array.words(), amount])
    }

    /// The same, but the kernel loads the array's address from `pointer`, where it must be stored.
    pub fn add_through(&self, pointer: Span, array: Span, amount: u64) -> Result<()> {
        assert_eq!(pointer.words(), 1);
        self.launch(self.gpu.add_through, array.words(), [pointer.address, array.words(), amount])
    }

    /// `a = b + scalar * c`, on doubles.
    pub fn triad(&self, [a, b, c]: [Span; 3], scalar: f64) -> Result<()> {
        assert!(a.len == b.len && a.len == c.len);
        let arguments = [a.address, b.address, c.address, a.words(), scalar.to_bits()];
        self.launch(self.gpu.triad, a.words(), arguments)
    }

    fn launch<const N: usize>(
        &self,
        kernel: Handle,
        threads: u64,
        mut words: [u64; N],
    ) -> Result<()> {
        let blocks = u32::try_from(threads.div_ceil(THREADS_IN_BLOCK.into()))?;
        let mut parameters = words.each_mut().map(ptr::from_mut);
        let (library, width) = (&self.gpu.library, THREADS_IN_BLOCK);
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: each caller passes its kernel's parameters, which keep it inside the spans.
        unsafe {
            library.launch(kernel, blocks, 1, 1, width, 1, 1, 0, self.handle, parameters, extra)
        }
    }

    /// As [`Self::add`], in a host function. The receiver hears when that has run.
    pub fn add_on_host(&self, buffer: &Buffer, amount: u64) -> Result<Receiver<()>> {
        unsafe extern "C" fn run(_: Handle, _: c_int, data: *mut c_void) {
            // SAFETY: it is the box from below, and the library calls this once.
            let addition = unsafe { Box::from_raw(data.cast::<HostAddition>()) };
            for index in 0..addition.words {
                // SAFETY: the word is in the buffer, which outlives the stream's work.
                unsafe { *addition.start.add(index) += addition.amount };
            }
            let _ = addition.done.send(());
        }

        let (words, (done, receiver)) = (buffer.all().words() as usize, mpsc::channel());
        let addition = HostAddition { start: buffer.on_host(0..words), words, amount, done };
        let data = Box::into_raw(Box::new(addition)).cast();
        // SAFETY: `run` takes that data.
        unsafe { self.gpu.library.add_callback(self.handle, run, data, 0) }.map(|()| receiver)
    }

    /// Makes later work wait for what `other` has queued. The event lasts until the process exits.
    pub fn follow(&self, other: &Self) -> Result<()> {
        let (library, mut event) = (&self.gpu.library, ptr::null_mut());
        // SAFETY: both streams are live, and so is the event.
        unsafe {
            library.create_event(&mut event, EVENT_WITHOUT_TIMING)?;
            library.record_event(event, other.handle)?;
            library.wait_in_stream(self.handle, event, 0)
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.gpu.library.wait_for_stream(self.handle) }
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the stream is this value's own.
            let _ = unsafe { self.gpu.library.destroy_stream(self.handle) };
        }
    }
}

fn terminated(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn glibc_version() -> String {
    // SAFETY: the function returns a static string.
    unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy().into_owned()
}
