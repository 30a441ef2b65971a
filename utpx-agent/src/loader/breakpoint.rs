//! Hooks `_dl_debug_state`, the empty function that the loader calls for debuggers before and after
//! it changes any namespace's list of objects. This reports every load.

#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::FileExt;

use super::with_objects;
use crate::arch;

/// Makes the loader call `listener`, with its lock held. Other threads may be loading meanwhile. An
/// object that the listener sees may not be relocated yet.
pub fn install(listener: extern "C" fn()) -> io::Result<()> {
    let find = |it: &super::Object<'_>| it.symbols()?.function(b"_dl_debug_state", None);
    let function = with_objects(|all| all.iter().find_map(find));
    let function = function.ok_or_else(|| io::Error::other("the loader is of an unknown kind"))?;
    let memory = OpenOptions::new().read(true).write(true).open("/proc/thread-self/mem")?;
    let mut code = [0; arch::FUNCTION_ALIGN];
    memory.read_exact_at(&mut code, function)?;
    let offset = arch::return_offset(&code).ok_or_else(|| {
        io::Error::other("a debugger or another tool has changed the loader's `_dl_debug_state`")
    })?;
    // The first byte is written last, so no thread runs a partial jump.
    let jump = arch::absolute_jump(listener as usize);
    let at = function + offset as u64;
    memory.write_all_at(&jump[1..], at + 1)?;
    memory.write_all_at(&jump[..1], at)
}
