//! A bounded queue of lines for a reader that may stall.
//!
//! A thread of its own prints them, so adding one never blocks. Lines that do not fit are dropped,
//! and their count is queued in their place.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    Line(String),
    Dropped(u64),
}

pub struct Spool {
    shared: Arc<Shared>,
    max_bytes: usize,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_items: Condvar,
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    /// The total length of the queued lines.
    bytes: usize,
    is_printing: bool,
}

impl Spool {
    /// The thread lasts as long as the process.
    pub fn start(max_bytes: usize, print: impl Fn(Item) + Send + 'static) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let source = shared.clone();
        thread::Builder::new().name("utpx-log".into()).spawn(move || {
            loop {
                print(source.next());
            }
        })?;
        Ok(Self { shared, max_bytes })
    }

    /// A line of any length is accepted while no other is queued.
    pub fn add(&self, line: String) {
        let mut queue = self.shared.queue();
        if queue.bytes == 0 || queue.bytes + line.len() <= self.max_bytes {
            queue.bytes += line.len();
            queue.items.push_back(Item::Line(line));
        } else if let Some(Item::Dropped(count)) = queue.items.back_mut() {
            *count += 1;
        } else {
            queue.items.push_back(Item::Dropped(1));
        }
        self.shared.has_items.notify_one();
    }

    /// Whether something that was added has yet to be printed.
    pub fn has_backlog(&self) -> bool {
        let queue = self.shared.queue();
        queue.is_printing || !queue.items.is_empty()
    }
}

impl Shared {
    /// Waits for an item. Calling this marks the previous one as printed.
    fn next(&self) -> Item {
        let mut queue = self.queue();
        loop {
            let item = queue.items.pop_front();
            queue.is_printing = item.is_some();
            if let Some(Item::Line(line)) = &item {
                queue.bytes -= line.len();
            }
            match item {
                Some(item) => return item,
                None => queue = self.has_items.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_no_writer_and_gets_the_count_of_dropped_lines() {
        let ((show, shown), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
        let print = move |item| {
            show.send(item).unwrap();
            let _ = resumed.recv();
        };
        let spool = Spool::start(4, print).unwrap();
        let line = |text: &str| Item::Line(text.into());

        spool.add("longer than the limit".into());
        assert_eq!(shown.recv().unwrap(), line("longer than the limit"));
        assert!(spool.has_backlog());
        ["aa", "bb", "cc", "dd", "ee"].into_iter().for_each(|text| spool.add(text.into()));
        drop(resume);
        while spool.has_backlog() {
            thread::yield_now();
        }
        assert_eq!(Vec::from_iter(shown.try_iter()), [line("aa"), line("bb"), Item::Dropped(3)]);
        spool.add("ff".into());
        assert_eq!(shown.recv().unwrap(), line("ff"));
    }
}
