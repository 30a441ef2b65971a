//! The live view's selected process, tab and sort order, and the keys that change them.

use std::cmp::Reverse;

use utpx_model::recorded::ProcessId;

use super::rates::{Rates, Row};
use super::terminal::Key;

pub const TABS: [&str; 5] = ["Overview", "Kernels", "Copies", "Allocations", "Calls"];
const ORDERS: [&str; 3] = ["calls", "memory", "pid"];

const PAGE_LINES: isize = 20;

#[derive(Default)]
pub struct Selection {
    /// `None` selects the first row.
    selected: Option<ProcessId>,
    /// An index into `TABS`. `None` shows the list of processes.
    tab: Option<usize>,
    scroll: usize,
    /// An index into `ORDERS`.
    order: usize,
}

impl Selection {
    pub fn tab(&self) -> Option<usize> {
        self.tab
    }

    pub fn order(&self) -> &'static str {
        ORDERS[self.order]
    }

    /// The first visible line of a tab, which is kept at or before `last_line`.
    pub fn clamp_scroll(&mut self, last_line: usize) -> usize {
        self.scroll = self.scroll.min(last_line);
        self.scroll
    }

    /// Running processes come first.
    pub fn sorted<'a>(&self, rates: &'a Rates) -> Vec<&'a Row> {
        let mut rows: Vec<_> = rates.rows().iter().collect();
        rows.sort_by_key(|row| {
            let weight = match self.order() {
                "calls" => row.calls as u64,
                "memory" => row.live_bytes(),
                _ => (u32::MAX - row.process.pid).into(),
            };
            (row.process.exited, Reverse(weight), Reverse(row.process.id))
        });
        rows
    }

    pub fn position(&self, rows: &[&Row]) -> usize {
        rows.iter().position(|row| Some(row.process.id) == self.selected).unwrap_or(0)
    }

    pub fn handle_key(&mut self, key: Key, rates: &Rates) {
        match (key, self.tab) {
            (Key::Escape | Key::Char(0x7f), _) => self.tab = None,
            (Key::Up | Key::Char(b'k'), _) => self.step(-1, rates),
            (Key::Down | Key::Char(b'j'), _) => self.step(1, rates),
            (Key::PageUp, _) => self.step(-PAGE_LINES, rates),
            (Key::PageDown | Key::Char(b' '), _) => self.step(PAGE_LINES, rates),
            (Key::Char(b's'), None) => self.order = (self.order + 1) % ORDERS.len(),
            (Key::Char(b'\n' | b'\r') | Key::Right, None) => self.open(0, rates),
            (Key::Right | Key::Char(b'\t'), Some(tab)) => self.open(tab + 1, rates),
            (Key::Left, Some(tab)) => self.open(tab + TABS.len() - 1, rates),
            (Key::Char(digit @ b'1'..=b'5'), _) => self.open((digit - b'1').into(), rates),
            _ => {}
        }
    }

    fn open(&mut self, tab: usize, rates: &Rates) {
        self.select(0, rates);
        (self.tab, self.scroll) = (self.selected.map(|_| tab % TABS.len()), 0);
    }

    fn step(&mut self, by: isize, rates: &Rates) {
        match self.tab {
            Some(_) => self.scroll = self.scroll.saturating_add_signed(by),
            None => self.select(by, rates),
        }
    }

    fn select(&mut self, by: isize, rates: &Rates) {
        let rows = self.sorted(rates);
        let position = self.position(&rows).saturating_add_signed(by);
        self.selected = rows.get(position).or(rows.last()).map(|row| row.process.id);
    }
}
