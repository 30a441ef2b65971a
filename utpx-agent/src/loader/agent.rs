//! Locates the agent itself among the loaded objects.

#![allow(unsafe_code)]

use std::ffi::CStr;

use super::same_object;

/// Whether the address lies in this copy of the agent.
pub fn is_in_agent(address: usize) -> bool {
    same_object(address, is_in_agent as *const () as usize)
}

/// An address in the agent that comes first in the global scope, which may be another copy.
pub fn first_agent() -> Option<usize> {
    // No program refers to this symbol, so none has a canonical PLT entry for it.
    first_definition(c"utpx_attach")
}

/// Whether other libraries' calls of `__gmon_start__` bind to this copy of the agent.
pub fn receives_gmon_start() -> bool {
    first_definition(c"__gmon_start__").is_some_and(is_in_agent)
}

fn first_definition(name: &CStr) -> Option<usize> {
    let program = libloading::os::unix::Library::this();
    // SAFETY: the symbol is only compared, never called.
    let first = unsafe { program.get::<extern "C" fn()>(name) };
    first.ok().map(|first| *first as usize)
}
