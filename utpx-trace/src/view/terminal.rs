//! Puts the terminal in the alternate screen and non-canonical mode, and restores it on drop.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Stdout};
use std::mem::ManuallyDrop;
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::termios::{
    InputFlags, LocalFlags, SetArg, SpecialCharacterIndices, Termios, tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};
use ratatui::Frame;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::execute;
use ratatui::crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::layout::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Escape,
    Char(u8),
}

pub struct Terminal {
    /// Its drop would panic if the terminal were gone.
    screen: ManuallyDrop<ratatui::Terminal<CrosstermBackend<Stdout>>>,
    keyboard: File,
    saved_settings: Termios,
    size: Option<Size>,
}

impl Terminal {
    /// `None` unless stdout is a capable terminal, and the tracer is in its foreground.
    pub fn enter() -> Option<Self> {
        let is_capable =
            std::env::var_os("TERM").is_some_and(|name| !name.is_empty() && name != "dumb");
        if !(is_capable && io::stdout().is_terminal() && tcgetpgrp(io::stdout()) == Ok(getpgrp())) {
            return None;
        }
        let keyboard =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/tty").ok()?;
        let saved_settings = tcgetattr(&keyboard).ok()?;
        let screen = ratatui::Terminal::new(CrosstermBackend::new(io::stdout())).ok()?;
        // Ctrl-C stays a signal. Ctrl-Z and Ctrl-\ would leave the terminal unrestored, and Ctrl-S
        // would stall the trace.
        let mut settings = saved_settings.clone();
        settings.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        settings.input_flags.remove(InputFlags::IXON);
        for key in [SpecialCharacterIndices::VSUSP, SpecialCharacterIndices::VQUIT] {
            settings.control_chars[key as usize] = libc::_POSIX_VDISABLE;
        }
        tcsetattr(&keyboard, SetArg::TCSANOW, &settings).ok()?;
        let terminal =
            Self { screen: ManuallyDrop::new(screen), keyboard, saved_settings, size: None };
        execute!(io::stdout(), EnterAlternateScreen).ok().map(|()| terminal)
    }

    /// The keys pressed since the last call.
    pub fn keys(&mut self) -> Vec<Key> {
        let mut bytes = [0; 256];
        let len = self.keyboard.read(&mut bytes).unwrap_or(0);
        parse(&bytes[..len])
    }

    pub fn was_resized(&mut self) -> bool {
        let size = self.screen.size().ok();
        std::mem::replace(&mut self.size, size) != size
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.screen.draw(draw).map(drop)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // These fail only if the terminal is gone.
        let _ = (self.screen.show_cursor(), execute!(io::stdout(), LeaveAlternateScreen));
        let _ = tcsetattr(&self.keyboard, SetArg::TCSANOW, &self.saved_settings);
    }
}

fn parse(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    loop {
        let (key, rest) = match bytes {
            [] => return keys,
            [0x1b, b'[' | b'O', sequence @ ..] => {
                let end = sequence.iter().position(|byte| (b'@'..=b'~').contains(byte));
                let (name, rest) = sequence.split_at(end.map_or(sequence.len(), |end| end + 1));
                let key = match name {
                    b"A" => Some(Key::Up),
                    b"B" => Some(Key::Down),
                    b"C" => Some(Key::Right),
                    b"D" | b"Z" => Some(Key::Left),
                    b"5~" => Some(Key::PageUp),
                    b"6~" => Some(Key::PageDown),
                    _ => None,
                };
                (key, rest)
            }
            [0x1b, rest @ ..] => (Some(Key::Escape), rest),
            [byte, rest @ ..] => (Some(Key::Char(*byte)), rest),
        };
        keys.extend(key);
        bytes = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_sequence_is_no_key_and_a_lone_escape_is_one() {
        let expected = [Key::Up, Key::Char(b'q'), Key::PageDown, Key::Down, Key::Escape];
        assert_eq!(parse(b"\x1b[A\x1b[1;5qq\x1b[6~\x1bOB\x1b"), expected);
    }
}
