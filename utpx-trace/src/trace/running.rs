//! Traces processes that are already running: one, a cgroup's, or the whole machine's.

use anyhow::{Context, Result, bail, ensure};
use utpx_collect::discover::Catalog;
use utpx_collect::files::Reader;
use utpx_collect::session::TraceTarget;
use utpx_common::api::Vendor;
use utpx_linux::cgroup::Cgroup;
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs::{self, Region};
use utpx_model::text;

use super::TraceArgs;
use super::auto_inject::AutoInjector;
use super::deadline::Deadline;
use super::files::OutputFiles;
use super::signals::Interrupts;
use super::tracer::Tracer;
use crate::user::User;

/// Returns the exit status, as does [`all`].
pub fn one(pid: u32, args: &TraceArgs, user: Option<&User>) -> Result<u8> {
    let target = ProcessHandle::pin(pid);
    let Some(target) = target.filter(ProcessHandle::is_running) else {
        bail!("no process has pid {pid}; find the right one with `ps` or `pgrep`");
    };
    if let Some(process) = procfs::process_of(pid).filter(|&process| process != pid) {
        bail!("{pid} is a thread of process {process}; use --pid {process}");
    }
    let regions = regions_with_gpu_library(pid)?;
    let injector = args.inject.then(|| AutoInjector::prepare(pid, args)).transpose()?;
    let files = OutputFiles::open(args, user)?;

    let interrupts = Interrupts::catch()?;
    let mut tracer = Tracer::new(TraceTarget::One(pid), args, files, injector, &interrupts)?;
    tracer.session().join(pid, &regions)?;
    tracer.announce(&format!("pid {pid}"));
    run_until_done(&mut tracer, &interrupts, args, |tracer| {
        let has_ended = !target.is_running();
        if has_ended {
            tracer.session().retire(pid)?;
        }
        Ok(has_ended)
    })
}

pub fn all(args: &TraceArgs, user: Option<&User>) -> Result<u8> {
    let cgroup = args.cgroup.as_deref().map(Cgroup::find).transpose()?;
    let what = cgroup.as_ref().map_or("every GPU process".into(), |cgroup| {
        format!("the GPU processes in {}", text::plain(cgroup.path.as_os_str().as_encoded_bytes()))
    });
    let files = OutputFiles::open(args, user)?;

    let interrupts = Interrupts::catch()?;
    let target = TraceTarget::Machine { cgroup, keep: args.keep_probes, by_program: false };
    let mut tracer = Tracer::new(target, args, files, None, &interrupts)?;
    tracer.session().probe_installed_libraries();
    tracer.session().join_all();
    tracer.announce(&what);
    run_until_done(&mut tracer, &interrupts, args, |_| Ok(false))
}

fn run_until_done(
    tracer: &mut Tracer,
    interrupts: &Interrupts,
    args: &TraceArgs,
    is_over: impl Fn(&mut Tracer) -> Result<bool>,
) -> Result<u8> {
    let time_limit = Deadline::after(args.duration);
    loop {
        tracer.step(interrupts)?;
        let is_interrupted = interrupts.take()?.is_some() || tracer.is_output_closed();
        if is_over(tracer)? || is_interrupted || time_limit.has_passed() {
            return tracer.finish(is_interrupted, true);
        }
    }
}

fn regions_with_gpu_library(pid: u32) -> Result<Vec<Region>> {
    let regions =
        procfs::regions(pid).with_context(|| format!("cannot read the maps of pid {pid}"))?;
    ensure!(
        Catalog::default().may_have_gpu_code(pid, &regions, &mut Reader::default()),
        "pid {pid} ({}) has not loaded {}; give the pid of the process that uses the GPU, or \
         start it with `sudo utpx-trace -- CMD`",
        text::plain(&procfs::name(pid)),
        Vendor::ALL.iter().map(|vendor| vendor.library()).collect::<Vec<_>>().join(" or "),
    );
    Ok(regions)
}
