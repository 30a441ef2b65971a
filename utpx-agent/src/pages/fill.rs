//! Detects sequential writes to a new allocation, and predicts which granules they will touch next.
//!
//! Such memory is not watched, so no fault reports a touch. A dense run of pages in the memfd
//! starts a write cursor, and the view's page tables then show how far the host has advanced.

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{GRANULE, SpanSet};

/// This many consecutive touched bytes count as a sequential fill.
const DENSE: u64 = 256 << 10;
/// Prefaulting leads a cursor by as much as it has written so far, within these bounds.
const MIN_LEAD: u64 = 4 * GRANULE;
const MAX_LEAD: u64 = 16 * GRANULE;
/// The bytes that one call of `next` schedules.
const STEP: u64 = 2 * GRANULE;

/// What can be seen of the host's progress.
pub trait Progress {
    /// The first run of pages in `span` that exist.
    fn first_run(&self, span: Span) -> Option<Span>;
    /// Whether the program's view maps this page.
    fn is_mapped(&self, page: HostAddr) -> bool;
}

struct WriteCursor {
    start: HostAddr,
    /// The host has touched every granule before this.
    reached: HostAddr,
    /// Granules have been scheduled for prefaulting up to here.
    scheduled_end: HostAddr,
}

pub struct Fill {
    /// The granules that are neither known to be touched nor scheduled.
    untouched: SpanSet,
    cursors: Vec<WriteCursor>,
    pub scheduled: SpanSet,
}

impl Fill {
    /// `span` is whole granules.
    pub fn new(span: Span) -> Fill {
        let mut untouched = SpanSet::default();
        untouched.insert(span);
        Fill { untouched, cursors: Vec::new(), scheduled: SpanSet::default() }
    }

    pub fn is_over(&self) -> bool {
        self.untouched.is_empty()
    }

    /// The scheduled bytes that the host has not reached.
    pub fn lead(&self) -> u64 {
        self.cursors.iter().map(|cursor| cursor.scheduled_end - cursor.reached).sum()
    }

    /// Looks for new cursors, and for those where the host has overtaken the prefaulting.
    pub fn discover(&mut self, progress: &impl Progress) {
        for mut rest in self.untouched.runs().collect::<Vec<_>>() {
            while let Some(run) = progress.first_run(rest) {
                let touched = run.grow_to(GRANULE);
                let before = Span { start: HostAddr(run.start.0 - DENSE), end: run.start };
                let continues =
                    run.start == touched.start && progress.first_run(before) == Some(before);
                self.untouched.remove(touched);
                rest.start = touched.end;
                if continues || run.len() >= DENSE {
                    let overtaken =
                        self.cursors.iter().position(|it| it.scheduled_end == touched.start);
                    let start =
                        overtaken.map_or(run.start, |at| self.cursors.swap_remove(at).start);
                    // The host will be in the next granule before that could be made huge.
                    let skipped = Span::at(touched.end, GRANULE).clip(rest);
                    self.untouched.remove(skipped);
                    rest.start = skipped.end;
                    self.cursors.push(WriteCursor {
                        start,
                        reached: touched.end,
                        scheduled_end: skipped.end,
                    });
                }
            }
        }
    }

    /// Notes how far the host has come. Returns the bytes that it has newly reached.
    pub fn follow(&mut self, progress: &impl Progress) -> u64 {
        let before = self.lead();
        for WriteCursor { reached, scheduled_end, .. } in &mut self.cursors {
            while *reached < *scheduled_end && progress.is_mapped(*reached + (GRANULE - PAGE)) {
                *reached = *reached + GRANULE;
            }
        }
        let untouched = &self.untouched;
        self.cursors.retain(|it| {
            it.reached < it.scheduled_end || untouched.run_at(it.scheduled_end).is_some()
        });
        before - self.lead()
    }

    /// The next granules to prefault, for the cursor with the smallest lead.
    pub fn next(&mut self) -> Option<Span> {
        let eligible = self.cursors.iter_mut().filter(|cursor| {
            cursor.scheduled_end - cursor.reached
                < (cursor.reached - cursor.start).clamp(MIN_LEAD, MAX_LEAD)
                && self.untouched.run_at(cursor.scheduled_end).is_some()
        });
        let cursor = eligible.min_by_key(|cursor| cursor.scheduled_end - cursor.reached)?;
        let step =
            Span::at(cursor.scheduled_end, STEP).clip(self.untouched.run_at(cursor.scheduled_end)?);
        cursor.scheduled_end = step.end;
        self.untouched.remove(step);
        self.scheduled.insert(step);
        Some(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Span = Span { start: HostAddr(1 << 40), end: HostAddr((1 << 40) + (1 << 30)) };

    #[derive(Default)]
    struct Host {
        touched: SpanSet,
        made: SpanSet,
    }

    impl Progress for Host {
        fn first_run(&self, span: Span) -> Option<Span> {
            let mut present = SpanSet::default();
            self.touched.runs().chain(self.made.runs()).for_each(|run| present.insert(run));
            present.within(span).next()
        }

        fn is_mapped(&self, page: HostAddr) -> bool {
            self.touched.run_at(page).is_some()
        }
    }

    /// The host touches each span in turn. Returns the bytes prefaulted, and those of them unused.
    fn made_for(touches: impl Iterator<Item = Span>) -> (u64, u64) {
        let (mut host, mut fill) = (Host::default(), Fill::new(ALL));
        for touch in touches {
            host.touched.insert(touch);
            fill.discover(&host);
            fill.follow(&host);
            std::iter::from_fn(|| fill.next()).for_each(|step| host.made.insert(step));
        }
        let unused = host.made.runs().flat_map(|run| host.touched.gaps(run));
        (host.made.runs().map(Span::len).sum(), unused.map(Span::len).sum())
    }

    #[test]
    fn prefaulting_stays_a_bounded_distance_ahead_of_a_fill_at_any_pace() {
        for pace in [16 * PAGE, GRANULE + PAGE] {
            let (made, unused) = made_for(Span::at(ALL.start, 200 << 20).pieces(pace));
            assert!(made - unused >= 190 << 20 && unused <= MAX_LEAD + STEP, "{made} {unused}");
        }
    }

    #[test]
    fn scattered_touches_prefault_nothing() {
        for stride in [2 * PAGE, GRANULE] {
            let pages = Span::at(ALL.start, 8 << 20).pieces(stride).map(|it| it.start.page());
            assert_eq!(made_for(pages), (0, 0));
        }
    }
}
