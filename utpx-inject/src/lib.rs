//! Puts the agent into another process: one that is [`running`], or one [`at_exec`].
//!
//! Whenever a thread's registers are not its own, it is on a path that restores them without the
//! injector's help. So the injector may give up, or die, after any step.

mod agent;
mod arch;
mod at_exec;
mod error;
mod glibc;
mod memory;
mod remote;
mod running;
mod seccomp;
mod settings;
mod target;
mod tracee;

pub use agent::{AgentImage, AgentSource};
pub use at_exec::{ExecWatcher, PendingExec};
pub use error::Error;
pub use running::{Outcome, into_running};
pub use settings::Settings;
