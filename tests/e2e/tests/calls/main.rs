//! A hooked call behaves as the library's does.

mod hints;
mod host_pointers;
mod nonlocal_exits;
mod sanitizers;
mod stacks;
mod waiting;

e2e::main!();
