//! What the user has chosen to look at.

use std::cmp::Reverse;

use utpx_model::recorded::ProcessId;

use super::rates::{Rates, Row};
use super::terminal::Key;

pub const TABS: [&str; 5] = ["Overview", "Kernels", "Copies", "Allocations", "Calls"];
pub const ORDERS: [&str; 3] = ["calls", "memory", "pid"];

const PAGE: isize = 20;
const MAX_TOLD: usize = 1000;

pub struct State {
    pub what: String,
    /// Until the user moves, the first row is the chosen one.
    pub chosen: Option<ProcessId>,
    /// The open tab of the chosen process.
    pub tab: Option<usize>,
    pub scroll: usize,
    pub order: usize,
    /// The latest message, until a key dismisses it.
    pub message: Vec<String>,
    pub told: Vec<String>,
}

impl State {
    pub fn new(what: &str) -> Self {
        let (message, told) = Default::default();
        Self { what: what.into(), chosen: None, tab: None, scroll: 0, order: 0, message, told }
    }

    pub fn tell(&mut self, lines: Vec<String>) {
        self.told.extend(lines.iter().take(MAX_TOLD.saturating_sub(self.told.len())).cloned());
        self.message = lines;
    }

    /// Running processes come first.
    pub fn sorted<'a>(&self, rates: &'a Rates) -> Vec<&'a Row> {
        let mut rows: Vec<_> = rates.rows.iter().collect();
        rows.sort_by_key(|row| {
            let weight = match ORDERS[self.order] {
                "calls" => row.calls as u64,
                "memory" => row.live_bytes(),
                _ => (u32::MAX - row.process.pid).into(),
            };
            (row.process.exited, Reverse(weight), Reverse(row.process.id))
        });
        rows
    }

    pub fn position(&self, rows: &[&Row]) -> usize {
        rows.iter().position(|row| Some(row.process.id) == self.chosen).unwrap_or(0)
    }

    /// Returns whether the view should stay.
    pub fn press(&mut self, key: Key, rates: &Rates) -> bool {
        match (key, self.tab) {
            (Key::Char(b'q'), _) => return false,
            (Key::Escape, _) if !self.message.is_empty() => self.message.clear(),
            (Key::Escape | Key::Char(0x7f), _) => self.tab = None,
            (Key::Up | Key::Char(b'k'), _) => self.step(-1, rates),
            (Key::Down | Key::Char(b'j'), _) => self.step(1, rates),
            (Key::PageUp, _) => self.step(-PAGE, rates),
            (Key::PageDown | Key::Char(b' '), _) => self.step(PAGE, rates),
            (Key::Char(b's'), None) => self.order = (self.order + 1) % ORDERS.len(),
            (Key::Char(b'\n' | b'\r') | Key::Right, None) => self.open(0, rates),
            (Key::Right | Key::Char(b'\t'), Some(tab)) => self.open(tab + 1, rates),
            (Key::Left, Some(tab)) => self.open(tab + TABS.len() - 1, rates),
            (Key::Char(digit @ b'1'..=b'5'), _) => self.open((digit - b'1').into(), rates),
            _ => {}
        }
        true
    }

    fn open(&mut self, tab: usize, rates: &Rates) {
        self.choose(0, rates);
        (self.tab, self.scroll) = (self.chosen.map(|_| tab % TABS.len()), 0);
    }

    fn step(&mut self, by: isize, rates: &Rates) {
        match self.tab {
            Some(_) => self.scroll = self.scroll.saturating_add_signed(by),
            None => self.choose(by, rates),
        }
    }

    fn choose(&mut self, by: isize, rates: &Rates) {
        let rows = self.sorted(rates);
        let position = self.position(&rows).saturating_add_signed(by);
        self.chosen = rows.get(position).or(rows.last()).map(|row| row.process.id);
    }
}
