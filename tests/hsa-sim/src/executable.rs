//! Executables: code objects loaded into device memory, and their symbols.
//!
//! HIP loads one code object into each executable.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpu_sim::{Variables, lock};

use crate::abi::{Answer, In, Out, UserData};
use crate::agent::Agent;
use crate::code_object::{CodeObject, Symbol};
use crate::process::{machine, not_simulated};
use crate::status::{Error, Result, Status};
use crate::{kernel, memory};

const TYPE: u32 = 0;
const NAME_LENGTH: u32 = 1;
const NAME: u32 = 2;
const VARIABLE_SIZE: u32 = 9;
const IS_CONSTANT: u32 = 10;
const HAS_DYNAMIC_STACK: u32 = 15;
const VARIABLE_ADDRESS: u32 = 21;
const KERNEL_OBJECT: u32 = 22;

/// The bytes of a code object. The handle is the box.
type Reader = Vec<u8>;

type Executable = u64;

/// Has the ABI of a 64-bit handle.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct SymbolHandle {
    executable: u32,
    index: u32,
}

struct Loaded {
    base: u64,
    symbols: Vec<Symbol>,
}

static LOADED: Mutex<BTreeMap<Executable, Arc<Loaded>>> = Mutex::new(BTreeMap::new());

fn loaded(executable: Executable) -> Result<Arc<Loaded>> {
    lock(&LOADED).get(&executable).cloned().ok_or(Error::INVALID_ARGUMENT)
}

fn symbol_handle(executable: Executable, index: usize) -> SymbolHandle {
    SymbolHandle { executable: executable as u32, index: index as u32 }
}

pub extern "C" fn create_reader(file: In<u8>, len: usize, out: Out<Box<Reader>>) -> Status {
    out.set(Box::new(file.elements(len)))
}

pub extern "C" fn destroy_reader(reader: Box<Reader>) -> Status {
    drop(reader);
    Ok(())
}

pub extern "C" fn create(
    _profile: u32,
    _rounding: u32,
    _options: In<c_char>,
    out: Out<Executable>,
) -> Status {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    out.set(NEXT.fetch_add(1, Relaxed).into())
}

pub extern "C" fn load(executable: Executable, agent: Agent, reader: &Reader) -> Status {
    const INVALID: Error = Error::INVALID_CODE_OBJECT;

    if loaded(executable).is_ok() {
        not_simulated("a second code object in one executable");
    }
    let object = CodeObject::parse(reader).ok_or(INVALID)?;
    let symbols = object.symbols().ok_or(INVALID)?;
    let base = memory::allocate_on_device(agent, object.image_len().ok_or(INVALID)?)?;
    let Some(image) = object.image(base) else { return memory::free(base).and(Err(INVALID)) };
    machine().space.write(base, &image).expect("the image's memory was just allocated");

    let variables = symbols.iter().filter(|symbol| symbol.kernel.is_none());
    let variables: Arc<Variables> =
        Arc::new(variables.map(|symbol| (symbol.name.clone(), base + symbol.offset)).collect());
    for symbol in &symbols {
        if let Some(signature) = &symbol.kernel {
            kernel::add(base + symbol.offset, signature, Arc::clone(&variables));
        }
    }
    lock(&LOADED).insert(executable, Arc::new(Loaded { base, symbols }));
    Ok(())
}

pub extern "C" fn destroy(executable: Executable) -> Status {
    let Some(loaded) = lock(&LOADED).remove(&executable) else { return Ok(()) };
    loaded.symbols.iter().for_each(|symbol| kernel::remove(loaded.base + symbol.offset));
    memory::free(loaded.base)
}

pub extern "C" fn find_symbol(
    executable: Executable,
    name: In<c_char>,
    _agent: In<Agent>,
    out: Out<SymbolHandle>,
) -> Status {
    let name = name.string();
    let index = loaded(executable)?.symbols.iter().position(|symbol| symbol.name == name);
    out.set(symbol_handle(executable, index.ok_or(Error::INVALID_SYMBOL_NAME)?))
}

pub extern "C" fn iterate_symbols(
    executable: Executable,
    visit: extern "C" fn(Executable, SymbolHandle, UserData) -> Status,
    data: UserData,
) -> Status {
    (0..loaded(executable)?.symbols.len())
        .try_for_each(|index| visit(executable, symbol_handle(executable, index), data))
}

pub extern "C" fn symbol_info(handle: SymbolHandle, attribute: u32, answer: Answer) -> Status {
    let loaded = loaded(handle.executable.into())?;
    let symbol = &loaded.symbols[handle.index as usize];
    match attribute {
        TYPE => answer.set(u32::from(symbol.kernel.is_some())),
        NAME_LENGTH => answer.set(symbol.name.count_bytes() as u32),
        NAME => answer.set_bytes(symbol.name.as_bytes()),
        VARIABLE_SIZE => answer.set(symbol.size as u32),
        IS_CONSTANT | HAS_DYNAMIC_STACK => answer.set(false),
        VARIABLE_ADDRESS | KERNEL_OBJECT => answer.set(loaded.base + symbol.offset),
        _ => not_simulated(format_args!("symbol attribute {attribute:#x}")),
    }
}
