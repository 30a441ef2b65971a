//! Tracks each thread's current context, and so its device.

use std::collections::HashMap;

use crate::recorded::Action;

/// A process with more contexts or threads is leaking them. The tracker then starts afresh.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_DEPTH: usize = 64;

/// The context that a call was made in. A part that is `None` is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceContext {
    pub device: Option<u32>,
    /// Also `None` if the program selected a device, and so its primary context.
    pub context: Option<u64>,
    /// It is known to be a context that the program created, and not a primary one.
    pub secondary: bool,
}

#[derive(Default)]
pub struct ContextTracker {
    contexts: HashMap<u64, DeviceContext>,
    /// Each thread's stack of contexts.
    threads: HashMap<u32, Vec<DeviceContext>>,
}

impl ContextTracker {
    /// `default` is the device of a thread that was not seen to select one.
    pub fn current(&self, thread: u32, default: Option<u32>) -> DeviceContext {
        let chosen = self.threads.get(&thread).and_then(|stack| stack.last());
        let place = chosen.copied().unwrap_or_default();
        DeviceContext { device: place.device.or(default), ..place }
    }

    /// The call must have succeeded.
    pub fn apply(&mut self, thread: u32, action: Action) {
        if self.contexts.len().max(self.threads.len()) >= MAX_ENTRIES {
            *self = Self::default();
        }
        let known = |context| {
            let unknown = DeviceContext { context: Some(context), ..DeviceContext::default() };
            (context != 0).then(|| self.contexts.get(&context).copied().unwrap_or(unknown))
        };
        let (pop, push) = match action {
            Action::UseDevice(device) => {
                (true, Some(DeviceContext { device: Some(device), ..DeviceContext::default() }))
            }
            Action::SetContext(context) => (true, known(context)),
            Action::PushContext(context) => (false, known(context)),
            Action::PopContext => (true, None),
            Action::NewContext { context, device, primary } => {
                let place = DeviceContext {
                    device: Some(device),
                    context: Some(context),
                    secondary: !primary,
                };
                self.contexts.insert(context, place);
                (false, Some(place).filter(|_| !primary))
            }
            Action::EndContext(context) => {
                self.contexts.remove(&context);
                (self.current(thread, None).context == Some(context), None)
            }
            _ => return,
        };
        let stack = self.threads.entry(thread).or_default();
        if pop {
            stack.pop();
        } else if stack.len() == MAX_DEPTH {
            stack.remove(0);
        }
        stack.extend(push);
    }

    pub fn end_thread(&mut self, thread: u32) {
        self.threads.remove(&thread);
    }
}
