//! A hooked call behaves as the library's does.

mod hints;
mod host_pointers;
mod leaving;
mod sanitizers;
mod stacks;
mod waiting;
