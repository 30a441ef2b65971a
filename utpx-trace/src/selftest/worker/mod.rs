//! The process that uses the GPU. It may crash or hang at any point, so it reports each step as
//! soon as that ends.

mod array;
pub mod cases;
mod triad;

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

use self::cases::{Case, Finding};
use super::gpu::{Agent, Driver};
use super::protocol::{Event, Request, Task};
use super::setup::Vendor;

const KFD: &str = "/dev/kfd";

pub fn serve() -> Result<u8> {
    let Request { parent, vendor, has_agent, task } =
        serde_json::from_reader(io::stdin().lock())
            .context("this subcommand is internal; use `utpx-trace selftest`")?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(std::os::unix::process::parent_id() == parent, "the self-test has ended");
    // Dumping a GPU process can take longer than the whole test.
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let done = match task {
        Task::Probe => probe(vendor),
        Task::Run { image, cases } => run(vendor, has_agent, image.leak(), &cases),
    };
    if let Err(error) = &done {
        send(&Event::Failed { why: format!("{error:#}") })?;
    }
    Ok(done.is_err().into())
}

fn probe(vendor: Vendor) -> Result<()> {
    let driver = match Driver::start(vendor) {
        Ok(driver) => driver,
        Err(error) => {
            let open = || OpenOptions::new().read(true).write(true).open(KFD).err();
            let cause = (vendor == Vendor::Amd).then(open).flatten().map(|it| kfd_problem(&it));
            let why = cause.map_or(format!("{error:#}"), |it| format!("{it} ({error:#})"));
            return send(&Event::NoDevice { why });
        }
    };
    send(&Event::Device(driver.describe()?))?;
    send(&Event::Compiled { image: driver.compile()? })?;
    loop {
        thread::park();
    }
}

fn kfd_problem(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => {
            format!("there is no {KFD}; load amdgpu, or give the container {KFD} and /dev/dri")
        }
        io::ErrorKind::PermissionDenied => format!(
            "no permission to open {KFD}; join its group, usually `render`, and log in again"
        ),
        _ => format!("cannot open {KFD}: {error}"),
    }
}

fn run(vendor: Vendor, has_agent: bool, image: &'static [u8], names: &[String]) -> Result<()> {
    match (has_agent, Agent::find().is_some()) {
        (true, false) => anyhow::bail!("the loader did not preload the agent"),
        (false, true) => anyhow::bail!("an agent was loaded anyway; see /etc/ld.so.preload"),
        _ => {}
    }
    let gpu = Driver::start(vendor)?.open(image)?;
    send(&Event::Ready {})?;
    let counters = || gpu.agent.as_ref().map(Agent::counters);
    for name in names {
        let (case, before) = (Case::named(name).context("no such case")?, counters());
        let finding = (case.run)(&gpu)?;
        gpu.synchronize()?;
        let counters = counters().zip(before).map(|(now, before)| now.since(before));
        send(&match finding {
            Finding::Right => Event::Passed { counters, bandwidth: None },
            Finding::Measured(it) => Event::Passed { counters, bandwidth: Some(it) },
            Finding::Skipped(why) => Event::Skipped { why: why.into() },
        })?;
    }
    Ok(())
}

/// One write, on a line of its own even if the GPU library has left one unfinished.
fn send(event: &Event) -> Result<()> {
    let line = format!("\n{}\n", serde_json::to_string(event)?);
    Ok(io::stderr().write_all(line.as_bytes())?)
}
