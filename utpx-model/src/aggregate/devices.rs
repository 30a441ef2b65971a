//! Which context, and so which device, each thread is using.

use std::collections::HashMap;

use crate::recorded::Action;

/// A process that has more is leaking them; what is known of them is then dropped.
const MAX_ENTRIES: usize = 1 << 16;
const MAX_DEPTH: usize = 64;

/// Where a call was made. Each part is `None` if it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub device: Option<u32>,
    /// Also `None` where the program chose a device, and so its primary context.
    pub context: Option<u64>,
    /// It is known to be a context that the program created.
    pub secondary: bool,
}

#[derive(Default)]
pub struct Devices {
    contexts: HashMap<u64, Place>,
    /// Each thread's stack of contexts.
    threads: HashMap<u32, Vec<Place>>,
}

impl Devices {
    /// `default` is the device of a thread that is not known to have chosen one.
    pub fn place(&self, thread: u32, default: Option<u32>) -> Place {
        let chosen = self.threads.get(&thread).and_then(|stack| stack.last());
        let place = chosen.copied().unwrap_or_default();
        Place { device: place.device.or(default), ..place }
    }

    /// The call must have succeeded.
    pub fn apply(&mut self, thread: u32, action: Action) {
        if self.contexts.len().max(self.threads.len()) >= MAX_ENTRIES {
            *self = Self::default();
        }
        let known = |context| {
            let unknown = Place { context: Some(context), ..Place::default() };
            (context != 0).then(|| self.contexts.get(&context).copied().unwrap_or(unknown))
        };
        let (pop, push) = match action {
            Action::UseDevice(device) => {
                (true, Some(Place { device: Some(device), ..Place::default() }))
            }
            Action::SetContext(context) => (true, known(context)),
            Action::PushContext(context) => (false, known(context)),
            Action::PopContext => (true, None),
            Action::NewContext { context, device, primary } => {
                let place =
                    Place { device: Some(device), context: Some(context), secondary: !primary };
                self.contexts.insert(context, place);
                (false, Some(place).filter(|_| !primary))
            }
            Action::EndContext(context) => {
                self.contexts.remove(&context);
                (self.place(thread, None).context == Some(context), None)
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
