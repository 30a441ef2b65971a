//! Following the host as it fills a new allocation, to say which granules it will touch next.
//!
//! Such memory is not watched, so nothing reports a touch. A dense run of pages in the file starts a
//! front, and the view's page tables then show how far the host has come.

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{GRANULE, SpanSet};

/// This many touched bytes in a row are taken for a fill.
const DENSE: u64 = 256 << 10;
/// How far a front may lead the host: as far as the host has come, within these bounds.
const MIN_LEAD: u64 = 4 * GRANULE;
const MAX_LEAD: u64 = 16 * GRANULE;
/// What one call hands out.
const STEP: u64 = 2 * GRANULE;

/// What can be seen of the host's progress.
pub trait Progress {
    /// The first run of pages in `span` that exist.
    fn first_run(&self, span: Span) -> Option<Span>;
    /// Whether the program's view maps this page.
    fn is_mapped(&self, page: HostAddr) -> bool;
}

struct Front {
    start: HostAddr,
    /// The host has been in every granule before this.
    seen: HostAddr,
    /// Granules have been handed out up to here.
    edge: HostAddr,
}

pub struct Fill {
    /// The granules that have neither been found touched nor been handed out.
    untouched: SpanSet,
    fronts: Vec<Front>,
    pub handed_out: SpanSet,
}

impl Fill {
    /// `span` is whole granules.
    pub fn new(span: Span) -> Fill {
        let mut untouched = SpanSet::default();
        untouched.insert(span);
        Fill { untouched, fronts: Vec::new(), handed_out: SpanSet::default() }
    }

    pub fn is_over(&self) -> bool {
        self.untouched.is_empty()
    }

    /// The bytes handed out that the host has not reached.
    pub fn lead(&self) -> u64 {
        self.fronts.iter().map(|front| front.edge - front.seen).sum()
    }

    /// Looks for new fronts, and for those that the host has overtaken.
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
                    let overtaken = self.fronts.iter().position(|it| it.edge == touched.start);
                    let start = overtaken.map_or(run.start, |at| self.fronts.swap_remove(at).start);
                    // The host will be in the next granule before that could be made huge.
                    let skipped = Span::at(touched.end, GRANULE).clip(rest);
                    self.untouched.remove(skipped);
                    rest.start = skipped.end;
                    self.fronts.push(Front { start, seen: touched.end, edge: skipped.end });
                }
            }
        }
    }

    /// Notes how far the host has come. Returns the bytes that it has newly reached.
    pub fn follow(&mut self, progress: &impl Progress) -> u64 {
        let before = self.lead();
        for Front { seen, edge, .. } in &mut self.fronts {
            while *seen < *edge && progress.is_mapped(*seen + (GRANULE - PAGE)) {
                *seen = *seen + GRANULE;
            }
        }
        let untouched = &self.untouched;
        self.fronts.retain(|it| it.seen < it.edge || untouched.run_at(it.edge).is_some());
        before - self.lead()
    }

    /// The next granules to make, for the front that leads by least.
    pub fn next(&mut self) -> Option<Span> {
        let open = self.fronts.iter_mut().filter(|front| {
            front.edge - front.seen < (front.seen - front.start).clamp(MIN_LEAD, MAX_LEAD)
                && self.untouched.run_at(front.edge).is_some()
        });
        let front = open.min_by_key(|front| front.edge - front.seen)?;
        let step = Span::at(front.edge, STEP).clip(self.untouched.run_at(front.edge)?);
        front.edge = step.end;
        self.untouched.remove(step);
        self.handed_out.insert(step);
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

    /// The host touches each span in turn. Returns the bytes made for it, and those never touched.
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
    fn a_fill_of_any_pace_is_led_and_never_by_much() {
        for pace in [16 * PAGE, GRANULE + PAGE] {
            let (made, unused) = made_for(Span::at(ALL.start, 200 << 20).pieces(pace));
            assert!(made - unused >= 190 << 20 && unused <= MAX_LEAD + STEP, "{made} {unused}");
        }
    }

    #[test]
    fn scattered_touches_make_nothing() {
        for stride in [2 * PAGE, GRANULE] {
            let pages = Span::at(ALL.start, 8 << 20).pieces(stride).map(|it| it.start.page());
            assert_eq!(made_for(pages), (0, 0));
        }
    }
}
