//! Finds a kernel's parameter layout from its handle.
//!
//! A module's handles are recorded as the program gets them. Any other handle is a registered kernel's,
//! whose name the runtime gives and whose code is in a loaded file. That needs no registration to
//! have been seen, so it also works after a late injection.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use utpx_codeobject::{ArgumentKind, code_objects, image_len};
use utpx_common::api::{Module, Op};

use super::files;
use crate::hook::{Call, Image};
use crate::loader::{self, MappedFile};
use crate::runtime::driver::Kernel;
use crate::runtime::ffi::{Code, SUCCESS};

/// Where each parameter is, or why that is unknown.
type Layout = Result<Vec<Range<usize>>, String>;

/// The kernels of one file or module.
#[derive(Default)]
struct Catalog {
    layouts: HashMap<String, Layout>,
    /// What could not be read, and may have held a kernel that is not listed.
    problem: Option<String>,
}

enum Origin {
    Module {
        module: u64,
        name: String,
    },
    /// Another handle of this registered kernel.
    Registered(Kernel),
}

#[derive(Default)]
pub struct Kernels(Mutex<Index>);

#[derive(Default)]
struct Index {
    modules: HashMap<u64, Catalog>,
    files: HashMap<loader::Origin, Arc<Catalog>>,
    origins: HashMap<Kernel, Origin>,
}

impl Kernels {
    /// Makes a call that loads, looks up or unloads kernels, and records its effect.
    pub fn forward(&self, call: &Call) -> Code {
        // Handles are forgotten before the call that lets another thread be given them.
        match *call.op() {
            Op::Unload { module } => {
                let (mut index, unloaded) = (self.lock(), call.word(module));
                index.modules.remove(&unloaded);
                index.origins.retain(
                    |_, it| !matches!(it, Origin::Module { module, .. } if *module == unloaded),
                );
            }
            Op::Unregister => {
                self.lock().files.clear();
                // This function returns nothing.
                call.forward();
                return SUCCESS;
            }
            _ => {}
        }
        let code = call.forward();
        if code == SUCCESS {
            self.record(call);
        }
        code
    }

    fn record(&self, call: &Call) -> Option<()> {
        let (handle, origin) = match *call.op() {
            // Read now: the program may free the image, or delete the file, right away.
            Op::Load { out, module } => {
                let catalog = match module {
                    Module::File(path) => {
                        let path = Path::new(OsStr::from_bytes(call.string(path)?));
                        Catalog::of_file(path, MappedFile::open(path))
                    }
                    Module::Image(image) => Catalog::of_image(call.image(image)?),
                };
                let handle = call.stored(out)?;
                self.lock().modules.insert(handle, catalog);
                return Some(());
            }
            Op::KernelByName { out, module, name } => {
                let name = String::from_utf8_lossy(call.string(name)?).into_owned();
                (call.stored(out)?, Origin::Module { module: call.word(module), name })
            }
            Op::KernelByHandle { out, kernel } => {
                (call.stored(out)?, Origin::Registered(Kernel(call.word(kernel))))
            }
            _ => return None,
        };
        self.lock().origins.insert(Kernel(handle), origin);
        Some(())
    }

    pub fn layout(
        &self,
        kernel: Kernel,
        registered_name: impl Fn(Kernel) -> Option<String>,
        library_kernel: impl Fn(Kernel) -> Option<(u64, String)>,
    ) -> Layout {
        let index = self.lock();
        let kernel = match index.origins.get(&kernel) {
            Some(Origin::Module { module, name }) => return index.layout_in(*module, name),
            Some(Origin::Registered(kernel)) => *kernel,
            None => kernel,
        };
        drop(index);
        let Some(name) = registered_name(kernel) else {
            let why = "the kernel was loaded before the agent, or in a way that it does not know";
            let (library, name) = library_kernel(kernel).ok_or(why)?;
            return self.lock().layout_in(library, &name);
        };
        let mut problem = None;
        // The handle is nearly always in the file that has the code, but the linker may copy it.
        for file in files::loaded(kernel.0) {
            let catalog = self.catalog_of(file);
            if let Some(layout) = catalog.layouts.get(&name) {
                return layout.clone();
            }
            problem = problem.or_else(|| catalog.problem.clone());
        }
        Err(missing(&name, problem.as_ref()))
    }

    fn catalog_of(&self, file: loader::Origin) -> Arc<Catalog> {
        let cached = self.lock().files.get(&file).cloned();
        cached.unwrap_or_else(|| {
            let catalog = Arc::new(Catalog::of_file(file.name(), MappedFile::of_object(&file)));
            self.lock().files.insert(file, catalog.clone());
            catalog
        })
    }

    fn lock(&self) -> MutexGuard<'_, Index> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl Index {
    fn layout_in(&self, module: u64, name: &str) -> Layout {
        let catalog = self.modules.get(&module).ok_or("its module was loaded before the agent")?;
        let layout = catalog.layouts.get(name).cloned();
        layout.unwrap_or_else(|| Err(missing(name, catalog.problem.as_ref())))
    }
}

fn missing(name: &str, problem: Option<&String>) -> String {
    match problem {
        Some(problem) => format!("the code of {name:?} cannot be read: {problem}"),
        None => format!("no loaded file has the code of {name:?}"),
    }
}

impl Catalog {
    fn of_file(path: &Path, file: io::Result<MappedFile>) -> Catalog {
        match file {
            Ok(file) => Catalog::of_bytes(&file),
            Err(error) => Catalog::unreadable(format!("{path:?}: {error}")),
        }
    }

    fn of_image(image: Image) -> Catalog {
        // The runtime has accepted the image, but may not have read all that its headers promise.
        let read = |offset, len| image.get(offset, len);
        match image_len(read).map(|len| read(0, len)) {
            Ok(Some(bytes)) => Catalog::of_bytes(bytes),
            Ok(None) => Catalog::unreadable("the image is cut short".into()),
            Err(error) => Catalog::unreadable(error.to_string()),
        }
    }

    fn unreadable(problem: String) -> Catalog {
        Catalog { problem: Some(problem), ..Catalog::default() }
    }

    fn of_bytes(bytes: &[u8]) -> Catalog {
        let objects = match code_objects(bytes) {
            Ok(objects) => objects,
            Err(utpx_codeobject::Error::NoDeviceCode) => return Catalog::default(),
            Err(error) => return Catalog::unreadable(error.to_string()),
        };
        let mut catalog = Catalog::default();
        for object in objects {
            match object {
                Ok(object) => {
                    for kernel in object.kernels {
                        let layout = layout_of(&kernel);
                        catalog.add(kernel.name, layout);
                    }
                    for kernel in object.rejected {
                        let why = format!(
                            "the metadata of {:?} is unsound: {}",
                            kernel.name, kernel.error
                        );
                        catalog.add(kernel.name, Err(why));
                    }
                }
                Err(skipped) => catalog.problem = Some(skipped.error.to_string()),
            }
        }
        catalog
    }

    /// Every architecture takes the same arguments, but two translation units may each have a
    /// private kernel of one name, and a handle does not say which it is.
    fn add(&mut self, name: String, layout: Layout) {
        match self.layouts.get_mut(&name) {
            None => drop(self.layouts.insert(name, layout)),
            Some(known) if known.is_ok() && *known != layout => {
                *known = layout.and(Err(format!("two different kernels are named {name:?}")));
            }
            Some(_) => {}
        }
    }
}

fn layout_of(kernel: &utpx_codeobject::Kernel) -> Layout {
    let place = |argument: &utpx_codeobject::Argument| match &argument.kind {
        ArgumentKind::Unknown(kind) => {
            Err(format!("{:?} has an argument of the kind {kind:?}", kernel.name))
        }
        _ => Ok(argument.offset..argument.offset + argument.size),
    };
    kernel.explicit_arguments().map(place).collect()
}
