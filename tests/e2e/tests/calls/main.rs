//! A hooked call behaves as the library's does.

mod leaving;
mod stacks;
