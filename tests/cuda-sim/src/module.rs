//! Modules and libraries, and the two kinds of handle to a kernel.
//!
//! A module and its `CUfunction`s belong to a context; a library and its `CUkernel`s do not. A
//! launch takes either handle, and every other function only its own kind.

use std::ffi::c_char;
use std::sync::Arc;

use gpu_sim::Twin;

use crate::abi::{Image, In, Out};
use crate::context::Context;
use crate::error::{Error, Result, Status};
use crate::handles::{Handle, Handles};
use crate::process::machine;

#[derive(Clone)]
struct Code {
    twins: Vec<Arc<Twin>>,
    context: Option<Handle>,
}

#[derive(Clone)]
struct Entry {
    twin: Arc<Twin>,
    context: Option<Handle>,
}

static MODULES: Handles<Code> = Handles::new();
static LIBRARIES: Handles<Code> = Handles::new();
static FUNCTIONS: Handles<Entry> = Handles::new();
static KERNELS: Handles<Entry> = Handles::new();

impl Code {
    fn load(image: Image, context: Option<Handle>) -> Result<Self> {
        Ok(Self { twins: image.twins()?.into_iter().map(Arc::new).collect(), context })
    }

    fn entry(&self, name: In<c_char>) -> Result<Entry> {
        let name = name.string()?;
        let twin = self.twins.iter().find(|twin| twin.name == name).ok_or(Error::NOT_FOUND)?;
        Ok(Entry { twin: Arc::clone(twin), context: self.context })
    }

    fn unload(self) {
        for table in [&FUNCTIONS, &KERNELS] {
            table.remove_all(|entry| self.twins.iter().any(|twin| Arc::ptr_eq(twin, &entry.twin)));
        }
    }
}

impl Entry {
    /// Asking twice gives the same handle.
    fn handle_in(self, table: &Handles<Self>) -> Handle {
        let same =
            |other: &Self| Arc::ptr_eq(&other.twin, &self.twin) && other.context == self.context;
        table.find(same).unwrap_or_else(|| table.insert_named(&self.twin.name, self.clone()))
    }
}

/// The twin behind either kind of handle, if `context` can launch it.
pub fn launchable(handle: Handle, context: &Context) -> Result<Arc<Twin>> {
    let entry = FUNCTIONS.get(handle).or_else(|_| KERNELS.get(handle))?;
    let usable = entry.context.is_none_or(|owner| owner == context.owner.context);
    usable.then_some(entry.twin).ok_or(Error::INVALID_HANDLE)
}

pub fn forget_context(context: &Context) {
    let context = Some(context.owner.context);
    MODULES.remove_all(|module| module.context == context);
    FUNCTIONS.remove_all(|function| function.context == context);
}

pub extern "C" fn load_module(out: Out<Handle>, image: Image) -> Status {
    let context = Context::current()?;
    out.check()?;
    out.set(MODULES.insert(Code::load(image, Some(context.owner.context))?))
}

/// The options that follow `image` are for a compiler, which the simulator does not have.
pub extern "C" fn load_library(out: Out<Handle>, image: Image) -> Status {
    machine()?;
    out.check()?;
    out.set(LIBRARIES.insert(Code::load(image, None)?))
}

pub extern "C" fn unload_module(module: Handle) -> Status {
    Context::current()?;
    MODULES.remove(module).map(Code::unload)
}

pub extern "C" fn unload_library(library: Handle) -> Status {
    machine()?;
    LIBRARIES.remove(library).map(Code::unload)
}

pub extern "C" fn module_function(out: Out<Handle>, module: Handle, name: In<c_char>) -> Status {
    Context::current()?;
    out.set(MODULES.get(module)?.entry(name)?.handle_in(&FUNCTIONS))
}

pub extern "C" fn library_kernel(out: Out<Handle>, library: Handle, name: In<c_char>) -> Status {
    machine()?;
    out.set(LIBRARIES.get(library)?.entry(name)?.handle_in(&KERNELS))
}

pub extern "C" fn kernel_function(out: Out<Handle>, kernel: Handle) -> Status {
    let context = Some(Context::current()?.owner.context);
    out.set(Entry { context, ..KERNELS.get(kernel)? }.handle_in(&FUNCTIONS))
}

fn twin_of(table: &Handles<Entry>, handle: Handle) -> Result<Arc<Twin>> {
    machine()?;
    Ok(table.get(handle)?.twin)
}

pub extern "C" fn function_name(out: Out<*const c_char>, function: Handle) -> Status {
    out.set(twin_of(&FUNCTIONS, function)?.name.as_ptr())
}

pub extern "C" fn kernel_name(out: Out<*const c_char>, kernel: Handle) -> Status {
    out.set(twin_of(&KERNELS, kernel)?.name.as_ptr())
}

fn param(twin: &Twin, index: usize, offset: Out<usize>, size: Out<usize>) -> Status {
    let param = twin.params.get(index).ok_or(Error::INVALID_VALUE)?;
    size.set_if_wanted(param.size);
    offset.set(param.offset)
}

pub extern "C" fn function_param(
    function: Handle,
    index: usize,
    offset: Out<usize>,
    size: Out<usize>,
) -> Status {
    param(&*twin_of(&FUNCTIONS, function)?, index, offset, size)
}

pub extern "C" fn kernel_param(
    kernel: Handle,
    index: usize,
    offset: Out<usize>,
    size: Out<usize>,
) -> Status {
    param(&*twin_of(&KERNELS, kernel)?, index, offset, size)
}
