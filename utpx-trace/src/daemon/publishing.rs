//! Makes the page that a scrape reads: the fleet's metrics, and the daemon's own.

use utpx_model::recorded::TraceMissed;

use super::Daemon;
use super::metrics::{self, Page};
use super::sampler::Sampler;

impl Daemon<'_> {
    pub(super) fn publish(&self, missed: TraceMissed) {
        let mut page = Page::default();
        self.fleet.write(&mut page);
        let is_sampling = self.sampler.as_ref().is_some_and(Sampler::is_sampling);
        page.set(&metrics::BUILD, env!("CARGO_PKG_VERSION"), 1);
        page.set(&metrics::POLICY_CURRENT, "", self.is_policy_current.into());
        page.set(&metrics::STATE_SAVED, "", self.service.is_state_saved().into());
        page.set(&metrics::LIBRARIES, "", self.session.probed_libraries() as u64);
        page.set(&metrics::SAMPLING, "", is_sampling.into());
        page.set(&metrics::MISSED, "dropped_notices", missed.dropped_notices);
        page.set(&metrics::MISSED, "foreign_calls", missed.foreign_calls);
        page.set(&metrics::MISSED, "overflow_calls", missed.overflow_calls);
        for (action, count) in self.judge.log.counts() {
            page.set(&metrics::DECISIONS, action.into(), count);
        }
        for (state, has_crashed) in [("judged", false), ("crashed", true)] {
            let memory = &self.judge.books().memory;
            let count = memory.records().filter(|it| it.crash.is_some() == has_crashed).count();
            page.set(&metrics::REMEMBERED, state, count as u64);
        }
        self.service.board.publish(page.into_text());
    }
}
