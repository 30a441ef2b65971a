//! Puts the agent into another process: one that is [`running`], or one that [`starts`].
//!
//! Whenever a thread's registers are not its own, it is on a path that gives them back without the
//! injector's help. So the injector may give up, or die, after any step.

mod agent;
mod command;
mod error;
mod glibc;
mod memfd;
mod memory;
mod remote;
mod running;
mod seccomp;
mod settings;
mod starts;
pub mod status;
mod target;
mod tracee;

pub use command::{InjectArgs, command};
pub use error::Error;
pub use running::{Outcome, into_running};
pub use settings::{Settings, SettingsArgs};
pub use starts::{Start, Starts};
pub use target::Target;
