//! The live view on a terminal: handles keys, holds messages, and decides when to redraw.

use super::draw;
use super::rates::Rates;
use super::selection::Selection;
use super::terminal::{Key, Terminal};
use crate::failure;

const MAX_LOGGED_LINES: usize = 1000;

pub struct Screen {
    /// Dropped before `log`, which prints to the restored terminal.
    terminal: Terminal,
    log: MessageLog,
    subject: String,
    selection: Selection,
    /// The latest message, until a key dismisses it.
    message: Vec<String>,
    needs_redraw: bool,
}

/// The messages that were shown. They are printed on drop, so that they outlast the screen.
struct MessageLog(Vec<String>);

impl Screen {
    /// `None` unless there is a terminal to draw on.
    pub fn open(subject: &str) -> Option<Self> {
        Some(Self {
            terminal: Terminal::enter()?,
            log: MessageLog(Vec::new()),
            subject: subject.into(),
            selection: Selection::default(),
            message: Vec::new(),
            needs_redraw: true,
        })
    }

    pub fn invalidate(&mut self) {
        self.needs_redraw = true;
    }

    pub fn show_message(&mut self, lines: Vec<String>) {
        if !lines.is_empty() {
            let room = MAX_LOGGED_LINES - self.log.0.len();
            self.log.0.extend(lines.iter().take(room).cloned());
            (self.message, self.needs_redraw) = (lines, true);
        }
    }

    /// Returns false once the user has quit or the terminal is gone.
    pub fn poll(&mut self, rates: &Rates) -> bool {
        for key in self.terminal.keys() {
            self.needs_redraw = true;
            match key {
                Key::Char(b'q') => return false,
                Key::Escape if !self.message.is_empty() => self.message.clear(),
                _ => self.selection.handle_key(key, rates),
            }
        }
        let Self { terminal, subject, selection, message, needs_redraw, .. } = self;
        let is_due = std::mem::take(needs_redraw) | terminal.was_resized();
        !is_due
            || terminal
                .draw(|frame| draw::screen(frame, subject, message, selection, rates))
                .is_ok()
    }
}

impl Drop for MessageLog {
    fn drop(&mut self) {
        self.0.iter().for_each(|line| failure::note(line));
    }
}
