//! The live view: a screen like `top`'s on a terminal, and plain lines anywhere else.

mod lines;
mod rates;
mod screen;
mod state;
mod terminal;

use lines::Lines;
use rates::Rates;
use state::State;
use terminal::Terminal;
use utpx_model::report::Report;

use crate::failure;

pub struct View {
    rates: Rates,
    form: Form,
}

enum Form {
    Screen(Box<Screen>),
    Lines(Lines),
}

struct Screen {
    terminal: Option<Terminal>,
    state: State,
    is_stale: bool,
}

impl View {
    /// `what` is being traced.
    pub fn open(what: &str, report: Report) -> Self {
        let form = match Terminal::enter() {
            Some(terminal) => Form::Screen(Box::new(Screen {
                terminal: Some(terminal),
                state: State::new(what),
                is_stale: true,
            })),
            None => Form::Lines(Lines::default()),
        };
        Self { rates: Rates::new(report), form }
    }

    pub fn update(&mut self, report: Report) {
        self.rates.update(report);
        match &mut self.form {
            Form::Screen(screen) => screen.is_stale = true,
            Form::Lines(lines) => lines.print(&self.rates),
        }
    }

    pub fn tell(&mut self, notes: Vec<String>) {
        match &mut self.form {
            Form::Screen(screen) if !notes.is_empty() => {
                screen.state.tell(notes);
                screen.is_stale = true;
            }
            _ => notes.iter().for_each(|note| failure::note(note)),
        }
    }

    /// Takes keys, and draws. Returns whether the trace should go on.
    pub fn serve(&mut self) -> bool {
        let screen = match &mut self.form {
            Form::Lines(lines) => return lines.is_read(),
            Form::Screen(screen) => screen,
        };
        let Screen { terminal: Some(terminal), state, is_stale } = &mut **screen else {
            return false;
        };
        for key in terminal.keys() {
            *is_stale = true;
            if !state.press(key, &self.rates) {
                return false;
            }
        }
        let is_due = std::mem::take(is_stale) | terminal.was_resized();
        !is_due || terminal.draw(|frame| screen::draw(frame, state, &self.rates)).is_ok()
    }
}

impl Drop for Screen {
    /// What was told stays readable once the screen is gone.
    fn drop(&mut self) {
        self.terminal = None;
        self.state.told.iter().for_each(|note| failure::note(note));
    }
}
