//! Loaded kernels, and the CPU twins that run in their place.
//!
//! A kernel's twin is the newest that has both its name and its argument layout, so two static
//! kernels of one name stay distinct. `tests/programs/sim/twin.h` says how a program adds twins.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Once};

use gpu_sim::{Param, Twin, Variables, Work, lock};

use crate::abi::Pointer;
use crate::blit;
use crate::code_object::Signature;
use crate::process::{die, machine, perform};

struct Kernel {
    name: String,
    params: Vec<Param>,
    variables: Arc<Variables>,
    warning: Once,
}

/// By the address of the descriptor, which is what a dispatch packet names.
static KERNELS: Mutex<BTreeMap<u64, Arc<Kernel>>> = Mutex::new(BTreeMap::new());

/// Each with the address of the image that it came in, oldest first.
static TWINS: Mutex<Vec<(u64, Twin)>> = Mutex::new(Vec::new());

pub fn add(descriptor: u64, signature: &Signature, variables: Arc<Variables>) {
    let (name, params) = (signature.name.clone(), signature.params());
    let kernel = Kernel { name, params, variables, warning: Once::new() };
    lock(&KERNELS).insert(descriptor, Arc::new(kernel));
}

pub fn remove(descriptor: u64) {
    lock(&KERNELS).remove(&descriptor);
}

pub extern "C" fn offer_twins(image: Pointer) {
    lock(&TWINS).extend(image.twins().into_iter().map(|twin| (image.get(), twin)));
}

pub extern "C" fn withdraw_twins(image: Pointer) {
    lock(&TWINS).retain(|(origin, _)| *origin != image.get());
}

/// Runs a kernel on the argument bytes that the GPU has at `arguments` now.
pub fn dispatch(device: usize, descriptor: u64, arguments: u64) {
    let Some(kernel) = lock(&KERNELS).get(&descriptor).cloned() else {
        die(format_args!("a dispatch names the kernel at {descriptor:#x}, which is not loaded"))
    };
    let len = kernel.params.last().map_or(0, |param| param.offset + param.size);
    let args = read(arguments, len as u64);
    let work = match kernel.name.strip_prefix(blit::PREFIX) {
        Some(name) => blit::work(name, &kernel.params, &args),
        None => Some(Work::Kernel { twin: Arc::new(kernel.twin()), args }),
    };
    work.inspect(|work| perform(device, work));
}

/// Bytes that the runtime has put where the GPU can read them.
pub fn read(address: u64, len: u64) -> Vec<u8> {
    let bytes = machine().space.read(address, len);
    bytes.unwrap_or_else(|_| die(format_args!("a kernel's arguments at {address:#x} are unmapped")))
}

impl Kernel {
    fn twin(&self) -> Twin {
        let fits = |twin: &&Twin| {
            twin.name.as_bytes() == self.name.as_bytes() && twin.params == self.params
        };
        let found = lock(&TWINS).iter().map(|(_, twin)| twin).rfind(fits).cloned();
        let twin = found.unwrap_or_else(|| {
            self.warning.call_once(|| {
                eprintln!("gpu-sim: kernel {} has no CPU twin, so it does nothing", self.name);
            });
            Twin::default()
        });
        twin.with_variables(Arc::clone(&self.variables))
    }
}
