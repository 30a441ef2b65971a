//! The live view: a screen like `top`'s on a terminal, and plain lines anywhere else.

mod draw;
mod lines;
mod rates;
mod screen;
mod selection;
mod terminal;

use utpx_model::report::Report;

use self::lines::Lines;
use self::rates::Rates;
use self::screen::Screen;
use crate::failure;

pub struct View {
    rates: Rates,
    renderer: Renderer,
}

enum Renderer {
    Screen(Box<Screen>),
    Lines(Lines),
}

impl View {
    /// `subject` says what is being traced.
    pub fn open(subject: &str, report: Report) -> Self {
        let renderer = match Screen::open(subject) {
            Some(screen) => Renderer::Screen(Box::new(screen)),
            None => Renderer::Lines(Lines::default()),
        };
        Self { rates: Rates::new(report), renderer }
    }

    pub fn update(&mut self, report: Report) {
        self.rates.update(report);
        match &mut self.renderer {
            Renderer::Screen(screen) => screen.invalidate(),
            Renderer::Lines(lines) => lines.print(&self.rates),
        }
    }

    pub fn show_message(&mut self, lines: Vec<String>) {
        match &mut self.renderer {
            Renderer::Screen(screen) => screen.show_message(lines),
            Renderer::Lines(_) => lines.iter().for_each(|line| failure::note(line)),
        }
    }

    /// Handles keys and redraws. Returns false once the user has quit or the output is gone.
    pub fn poll(&mut self) -> bool {
        match &mut self.renderer {
            Renderer::Screen(screen) => screen.poll(&self.rates),
            Renderer::Lines(lines) => lines.is_open(),
        }
    }
}
