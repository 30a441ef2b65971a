//! What the dynamic loader has loaded, read from memory.
//!
//! A library's name says nothing certain of it, and may no longer lead to its file. Nor is `dlopen`
//! a way to ask about one: even with `RTLD_NOLOAD`, it runs the constructors that have not run yet.

mod agent;
pub mod breakpoint;
mod dependencies;
mod list;
mod mapped_file;
mod maps;
mod object;
mod slot;
mod symbols;

pub use self::agent::{first_agent, is_in_agent, receives_gmon_start};
pub use self::dependencies::{Dependencies, keep_loaded};
pub use self::list::{counts, defined_after, in_other_namespaces, same_object, with_objects};
pub use self::mapped_file::MappedFile;
pub use self::object::{Object, Origin};
