//! Dispatched kernels, and the CPU twins that run in their place.
//!
//! A kernel's twin is the newest that has both its name and its argument layout, so two static
//! kernels of one name stay distinct. `tests/programs/sim/twin.h` says how a program adds twins.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use gpu_sim::{Param, Twin, Work, lock};

use crate::code_object::CodeObject;
use crate::process::perform;
use crate::{blit, memory};

/// Each with the address of the image that it came in, oldest first.
static TWINS: Mutex<Vec<(usize, Twin)>> = Mutex::new(Vec::new());

/// # Safety
///
/// As for [`Twin::read_image`], until the image is withdrawn.
#[unsafe(no_mangle)]
unsafe extern "C" fn gpu_sim_offer_twins(image: *const c_void) {
    // SAFETY: the caller's promise.
    let twins = unsafe { Twin::read_image(image) }.expect("this is an image of twins");
    lock(&TWINS).extend(twins.into_iter().map(|twin| (image.addr(), twin)));
}

#[unsafe(no_mangle)]
extern "C" fn gpu_sim_withdraw_twins(image: *const c_void) {
    lock(&TWINS).retain(|(origin, _)| *origin != image.addr());
}

/// Runs a kernel on the argument bytes that the GPU has at `arguments` now.
pub fn dispatch(device: usize, descriptor: u64, arguments: u64, work_items: u32) {
    let work = match object_of(descriptor) {
        None => blit::of_hsa(arguments, work_items),
        Some(object) => {
            let signature = &object.kernels[&descriptor];
            let params = signature.params();
            let len = params.last().map_or(0, |param| param.offset + param.size);
            let args = memory::bytes(arguments, len as u64);
            match signature.name.strip_prefix(blit::PREFIX) {
                Some(name) => blit::of_hip(name, &params, &args),
                None => {
                    let variables = Arc::new(object.variables.clone());
                    let twin = twin(&signature.name, &params).with_variables(variables);
                    Some(Work::Kernel { twin: Arc::new(twin), args })
                }
            }
        }
    };
    work.inspect(|work| perform(device, work));
}

fn object_of(descriptor: u64) -> Option<Arc<CodeObject>> {
    static SEEN: Mutex<Vec<Arc<CodeObject>>> = Mutex::new(Vec::new());
    let mut seen = lock(&SEEN);
    let has_it = |object: &&Arc<CodeObject>| object.kernels.contains_key(&descriptor);
    seen.retain(|object| !has_it(&object) || object.is_still_loaded());
    if !seen.iter().any(|object| has_it(&object)) {
        seen.push(Arc::new(CodeObject::around(descriptor)?));
    }
    seen.iter().find(has_it).cloned()
}

fn twin(name: &str, params: &[Param]) -> Twin {
    static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let fits = |twin: &&Twin| twin.name.as_bytes() == name.as_bytes() && twin.params == params;
    let found = lock(&TWINS).iter().map(|(_, twin)| twin).rfind(fits).cloned();
    let found = found.or_else(|| Twin::builtin(name).filter(|twin| fits(&twin)));
    let for_any = |twin: &&Twin| twin.name.as_bytes() == b"*";
    let found = found.or_else(|| lock(&TWINS).iter().map(|(_, twin)| twin).rfind(for_any).cloned());
    found.unwrap_or_else(|| {
        if lock(&WARNED).insert(name.into()) {
            eprintln!("gpu-sim: kernel {name} has no CPU twin, so it does nothing");
        }
        Twin::default()
    })
}
