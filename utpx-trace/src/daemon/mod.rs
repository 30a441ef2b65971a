//! `utpx-trace daemon`: traces the whole machine continuously, publishes metrics, and injects by policy.
//!
//! This thread runs the session. The [`steward`] takes each process's verdict to the [`judge`], which
//! remembers it; the [`doorman`] asks the same judge at a remembered program's next start.
//! [`guarding`] decides when there is a doorman, and [`publishing`] makes the page of metrics.

mod args;
mod doorman;
mod exits;
mod fleet;
mod guarding;
mod http;
mod judge;
mod log;
mod memory;
mod metrics;
mod policy;
mod program;
mod publishing;
mod sampler;
mod service;
mod spool;
mod state_file;
mod steward;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
pub use args::DaemonArgs;
use fleet::Fleet;
use judge::Judge;
use log::Log;
use memory::Memory;
pub use policy::settings_for;
pub use program::{OPT_OUT, opts_out};
use sampler::Sampler;
use service::{Order, Service};
use state_file::StateFile;
use steward::{Arrivals, Steward};
use utpx_collect::probe::{Options, Returns};
use utpx_collect::session::{Reach, Session};
use utpx_common::api::Kind;
use utpx_linux::cgroup::Cgroup;
use utpx_model::recorded::Kinds;

use crate::{output, preflight};

/// How often the buffers are read, and how often verdicts and metrics are brought up to date.
const TICK: Duration = Duration::from_millis(40);
/// In place of a tick, while nothing happens. Waking up is most of what an idle daemon costs.
const DOZE: Duration = Duration::from_millis(250);
const ROUND: Duration = Duration::from_secs(1);
/// Room for 19,000 allocations and frees in a tick.
const BUFFER: u32 = 4 << 20;
/// A library that is still probed is seen from its first call, but keeps its filesystem busy.
const KEEP_PROBES: Duration = Duration::from_secs(60);
/// The longest wait for remembered programs to be watched, and at the end for injections and for
/// the log.
const PATIENCE: Duration = Duration::from_secs(3);

struct Daemon<'a> {
    args: &'a DaemonArgs,
    cgroup: Option<Cgroup>,
    session: Session<Arrivals>,
    judge: Arc<Judge>,
    steward: Steward,
    sampler: Option<Sampler>,
    fleet: Fleet,
    service: Service,
    is_policy_current: bool,
    is_short_of_descriptors: bool,
}

pub fn daemon(args: &DaemonArgs) -> Result<u8> {
    let policy = args.read_policy()?;
    if args.check {
        return output::settle(writeln!(io::stdout(), "{}", policy.summary())).map(|()| 0);
    }
    preflight::ensure_able()?;
    let cgroup = args.cgroup.as_deref().map(Cgroup::find).transpose()?;
    let file = (!args.dry_run).then(|| StateFile::lock(&args.state)).transpose()?;
    let memory = Memory::of(state_file::read(&args.state)?);
    let log = Log::new(args.format).context("cannot start a thread for the log")?;
    let judge = Arc::new(Judge::new(policy, memory, log, args.dry_run));
    let outcome = serve(args, cgroup, judge.clone(), file);
    wait_while(|| judge.log.is_behind());
    outcome.map(|()| 0)
}

fn serve(
    args: &DaemonArgs,
    cgroup: Option<Cgroup>,
    judge: Arc<Judge>,
    file: Option<StateFile>,
) -> Result<()> {
    let summary = judge.books().policy.summary();
    let service = Service::start(args.listen, judge.clone(), file)?;

    let returns = if args.no_returns { Returns::None } else { Returns::ExceptLaunches };
    let options = Options {
        returns: preflight::safe_returns(returns, None),
        buffer: BUFFER,
        probed: Kinds::of([
            Kind::Alloc,
            Kind::Free,
            Kind::Launch,
            Kind::Graph,
            Kind::Hint,
            Kind::Device,
        ]),
        callers: false,
        samples: !args.exact,
        ..Options::default()
    };
    let reach = Reach::Machine { cgroup: cgroup.clone(), keep: KEEP_PROBES, by_program: true };
    let mut session = Session::new(reach, options, Arrivals::default())?;
    session.foresee();
    session.join_all();
    let mut daemon = Daemon {
        args,
        cgroup,
        sampler: session.can_sample().then(|| Sampler::new(Instant::now())),
        session,
        steward: Steward::new(judge.clone()),
        judge,
        fleet: Fleet::new(args.max_workloads as usize, args.expire),
        service,
        is_policy_current: true,
        is_short_of_descriptors: false,
    };
    daemon.mind_descriptors();
    daemon.guard_starts()?;
    daemon.receive();
    daemon.round()?;
    let address = daemon.service.address;
    daemon.judge.log.note(&format!("listening on http://{address}/metrics; {summary}"));
    daemon.run()?;
    daemon.stop()
}

impl Daemon<'_> {
    fn run(&mut self) -> Result<()> {
        let mut last_round = Instant::now();
        loop {
            let left = self.sample()?;
            self.session.step(self.service.as_fd(), left.min(TICK), left.min(DOZE))?;
            self.receive();
            self.mind_descriptors();
            if last_round.elapsed() >= ROUND {
                last_round = Instant::now();
                self.round()?;
            }
            match self.service.next_order()? {
                Some(Order::Stop) => return Ok(()),
                Some(Order::Reload) => self.reload(),
                None => {}
            }
        }
    }

    /// Deals with the processes that have come and gone.
    fn receive(&mut self) {
        self.judge.note_successions(self.session.take_successions());
        for id in std::mem::take(&mut self.session.journal.listener_mut().0) {
            if let Some((facts, _)) = self.session.journal.aggregator().process(id) {
                let (pid, has_agent) = (facts.pid, facts.has_agent);
                self.steward.receive(id, pid, has_agent, &mut self.session);
            }
        }
        for process in self.session.journal.take_finished() {
            self.steward.review(&process);
            let unseen =
                self.sampler.as_ref().map(|it| it.since_window(process.pid, Instant::now()));
            self.fleet.estimate(process.pid, unseen.unwrap_or(0));
            self.fleet.retire(&process, Instant::now());
        }
        let alerts = self.session.journal.take_alerts();
        let alerts = alerts.iter().map(|alert| output::alerts::lines(alert).join(";"));
        for note in self.session.take_notes().into_iter().chain(alerts) {
            self.judge.log.note(&note);
        }
    }

    fn round(&mut self) -> Result<()> {
        self.session.count()?;
        self.judge.look_for_crashes();
        let report = self.session.journal.aggregator().report();
        let running = || report.processes.iter().map(|process| &**process).filter(|it| !it.exited);
        running().for_each(|process| self.steward.review(process));
        self.fleet.round(running(), Instant::now());

        self.publish(report.missed);
        Ok(())
    }

    /// Returns the time until it is needed again.
    fn sample(&mut self) -> Result<Duration> {
        let Some(sampler) = &mut self.sampler else { return Ok(DOZE) };
        let is_awaited = self.session.journal.aggregator().awaits_launch();
        if sampler.time_left(Instant::now(), is_awaited).is_zero() {
            self.session.probe_launches(true);
            let launches = self.session.launches()?;
            for (pid, unseen) in sampler.step(Instant::now(), launches, is_awaited) {
                self.fleet.estimate(pid, unseen);
            }
            self.session.probe_launches(!sampler.is_resting());
        }
        // A wait is rounded down to whole milliseconds.
        Ok(sampler.time_left(Instant::now(), is_awaited) + Duration::from_millis(1))
    }

    fn stop(mut self) -> Result<()> {
        self.steward.doorman = None;
        wait_while(|| self.judge.is_injecting());
        self.judge.look_for_crashes();
        self.service.stop()
    }
}

fn wait_while(is_busy: impl Fn() -> bool) {
    let start = Instant::now();
    while is_busy() && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(2));
    }
}
