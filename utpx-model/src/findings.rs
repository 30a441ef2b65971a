//! What is worth telling the owner of a process, in plain words. A pure function of its totals.

use std::cmp::Reverse;

use serde::Serialize;

use crate::aggregate;
use crate::aggregate::{Site, TINY_BYTES, Totals, Traffic, memory_name};
use crate::recorded::{FaultCause, ReturnFault};
use crate::units::{bytes, counted, seconds};
use crate::verdict::{Assessment, Verdict};

/// Below these, a habit costs too little to mention.
const PAGEABLE_BYTES: u64 = 64 << 20;
const TINY_COPIES: u64 = 1000;
const REPEATS: u64 = 100;

/// A site that reached a new peak less often is not what grows.
const PEAKS: u64 = 4;

pub const WITHOUT_RETURNS: &str = "trace it with --no-returns, which the daemon takes too";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum Kind {
    ReturnProbe,
    ManagedOnHost,
    PageableCopies,
    TinyCopies,
    AllocationInLoop,
    SteadyGrowth,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub summary: &'static str,
    pub evidence: Vec<String>,
    pub remedy: String,
}

impl From<Kind> for &str {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::ReturnProbe => "return_probe",
            Kind::ManagedOnHost => "managed_on_host",
            Kind::PageableCopies => "pageable_copies",
            Kind::TinyCopies => "tiny_copies",
            Kind::AllocationInLoop => "allocation_in_loop",
            Kind::SteadyGrowth => "steady_growth",
        }
    }
}

pub fn find(totals: &Totals, assessment: &Assessment) -> Vec<Finding> {
    let found = [
        return_probe(totals),
        managed_on_host(assessment),
        steady_growth(totals),
        allocation_in_loop(totals),
        pageable_copies(totals),
        tiny_copies(totals),
    ];
    found.into_iter().flatten().collect()
}

fn return_probe(totals: &Totals) -> Option<Finding> {
    let harmful = totals.return_faults.iter().filter(|it| it.cause != FaultCause::Switched);
    Some(Finding {
        kind: Kind::ReturnProbe,
        summary: "the tracer's return probes may have harmed the process",
        evidence: Some(harmful.map(describe).collect())
            .filter(|lines: &Vec<_>| !lines.is_empty())?,
        remedy: WITHOUT_RETURNS.into(),
    })
}

pub fn describe(ReturnFault { cause, function }: &ReturnFault) -> String {
    let call = function.map_or("a GPU call", |function| function.0.name);
    match cause {
        FaultCause::Switched => format!(
            "a thread switched stacks inside {call}, so the process gets no more return probes"
        ),
        FaultCause::Misdirected => format!(
            "a thread switched stacks inside {call}, and a return probe lost its return address, \
             which kills a process or corrupts it"
        ),
        FaultCause::Aborted => format!(
            "a thread aborted inside {call}; if a C++ exception was leaving the call, a return \
             probe kept it from its handler"
        ),
        FaultCause::ThreadEnded => format!(
            "a thread ended inside {call}; if it was cancelled or called pthread_exit, a return \
             probe kept its callers' destructors from running"
        ),
    }
}

fn managed_on_host(assessment: &Assessment) -> Option<Finding> {
    (assessment.verdict == Verdict::Mirror).then(|| Finding {
        kind: Kind::ManagedOnHost,
        summary: "managed memory is stuck on the host, so kernels reach it over the link",
        evidence: assessment.evidence.clone(),
        remedy: "start the program under the agent, with `utpx-trace run`".into(),
    })
}

fn pageable_copies(totals: &Totals) -> Option<Finding> {
    let pageable = Some(totals.copies.pageable).filter(|it| it.bytes >= PAGEABLE_BYTES)?;
    let how = if totals.missed.hides_calls() {
        "were asynchronous, yet took as long as their data does, which pinned memory avoids"
    } else {
        "had their host end in memory that is not pinned"
    };
    Some(Finding {
        kind: Kind::PageableCopies,
        summary: "copies go through pageable memory, which is slower than pinned and blocks the host",
        evidence: vec![format!("{} {how}", traffic(pageable)), time_in(pageable)],
        remedy: "allocate those buffers pinned, or register them once (in PyTorch: pin_memory)"
            .into(),
    })
}

fn tiny_copies(totals: &Totals) -> Option<Finding> {
    let all: u64 = totals.copies.directions.rows().iter().map(|(_, it)| it.copies).sum();
    let tiny = Some(totals.copies.tiny).filter(|it| it.copies >= TINY_COPIES.max(all / 2))?;
    Some(Finding {
        kind: Kind::TinyCopies,
        summary: "many copies are so small that the call costs more than the data",
        evidence: vec![
            format!("{} were {} or less each, of {all} in all", traffic(tiny), bytes(TINY_BYTES)),
            time_in(tiny),
        ],
        remedy: "gather them into fewer copies, or keep those values on the device".into(),
    })
}

fn allocation_in_loop(totals: &Totals) -> Option<Finding> {
    let mut sites: Vec<_> =
        totals.allocation_sites.iter().filter(|site| site.repeats >= REPEATS).collect();
    sites.sort_by_key(|site| Reverse(site.repeats));
    let evidence = |site: &&Site| {
        format!(
            "{} allocated {} memory {} times, {} of them after freeing some; that took {}",
            caller(site),
            memory_name(site.origin.memory),
            site.usage.allocations,
            site.repeats,
            seconds(site.seconds),
        )
    };
    (!sites.is_empty()).then(|| Finding {
        kind: Kind::AllocationInLoop,
        summary: "memory is allocated and freed over and over, and a free waits for the device",
        evidence: sites.iter().take(3).map(evidence).collect(),
        remedy: "allocate once before the loop, or from a pool (cudaMallocAsync, hipMallocAsync)"
            .into(),
    })
}

fn steady_growth(totals: &Totals) -> Option<Finding> {
    let growth = totals.growth?;
    let took = aggregate::seconds(growth.end - growth.start);
    let mut evidence = vec![format!(
        "live memory rose from {} to {} in {}, about {} a second",
        bytes(growth.from_bytes),
        bytes(growth.to_bytes),
        seconds(took),
        bytes(((growth.to_bytes - growth.from_bytes) as f64 / took) as u64),
    )];
    let lately = growth.end - (growth.end - growth.start) / 4;
    let growing =
        totals.allocation_sites.iter().filter(|it| it.peaks.0 >= PEAKS && it.peaks.1 >= lately);
    let site = growing.max_by_key(|site| site.usage.peak_bytes);
    evidence.extend(site.map(|site| {
        let (peak, memory) = (bytes(site.usage.peak_bytes), memory_name(site.origin.memory));
        format!("{} came to hold {peak} of {memory} memory", caller(site))
    }));
    let library = site.and_then(|site| site.origin.library.as_deref()).unwrap_or_default();
    let was_freed = site.is_some_and(|site| site.usage.live_bytes == 0);
    let next = if library.starts_with(b"libc10_") {
        "PyTorch allocates for whichever tensor finds its cache empty, so a stack is sure to be the \
         leak's only under PYTORCH_NO_CUDA_MEMORY_CACHING=1"
    } else if totals.stacks.is_empty() {
        "`--stacks` shows where it is allocated"
    } else {
        "free what that stack allocates"
    };
    Some(Finding {
        kind: Kind::SteadyGrowth,
        summary: "memory grows steadily",
        evidence,
        remedy: match was_freed {
            true => {
                "it was freed in the end, but a longer run may not have room; free it sooner".into()
            }
            false => format!("unless it is still warming up, this is a leak; {next}"),
        },
    })
}

/// The nearest function that is neither the runtime's nor an allocator of PyTorch's.
fn caller(site: &Site) -> String {
    let passes_on =
        |name: &str| ["cudaMalloc", "cudaHost", "c10::"].iter().any(|it| name.starts_with(it));
    let mut named = site.stack.telling().iter().filter(|frame| {
        let is_runtimes = frame.library.as_deref().is_some_and(aggregate::is_runtime_library);
        frame.symbol.is_some() && !is_runtimes && !passes_on(&frame.function())
    });
    match (named.next(), &site.origin.library) {
        (Some(frame), _) => frame.to_string(),
        (None, Some(library)) => library.to_string(),
        (None, None) => "an unknown caller".into(),
    }
}

fn traffic(traffic: Traffic) -> String {
    format!("{} ({})", counted(traffic.copies, "copy", "copies"), bytes(traffic.bytes))
}

fn time_in(traffic: Traffic) -> String {
    format!("their calls took {}", seconds(traffic.seconds))
}

#[cfg(test)]
mod tests {
    use utpx_common::api::Memory;

    use super::*;
    use crate::aggregate::Missed;
    use crate::aggregate::tests::{alloc, copy, free, process};
    use crate::recorded::{Action, Call, Counters};

    const MIB: u64 = 1 << 20;
    const DEVICE: u64 = 1 << 40;
    const HOST: u64 = 1 << 41;
    const LATE: fn() -> Missed = || Missed { late_attach: true, ..Missed::default() };

    fn kinds(calls: impl IntoIterator<Item = Call>, missed: Missed) -> Vec<Kind> {
        let device = alloc(Memory::Device, DEVICE, 64 * MIB, 0);
        let totals =
            process([device].into_iter().chain(calls)).totals(&Counters::default(), missed, 0);
        let assessment = Assessment { verdict: Verdict::Ok, evidence: Vec::new(), command: None };
        find(&totals, &assessment).iter().map(|finding| finding.kind).collect()
    }

    #[test]
    fn copies_are_pageable_unless_their_memory_was_seen_to_be_pinned() {
        let upload = || copy(DEVICE, HOST, 64 * MIB);
        assert_eq!(kinds([upload()], Missed::default()), [Kind::PageableCopies]);
        assert_eq!(
            kinds([alloc(Memory::Pinned, HOST, 64 * MIB, 0), upload()], Missed::default()),
            []
        );
    }

    #[test]
    fn after_a_late_attach_only_a_copy_that_blocks_is_taken_for_pageable() {
        let upload = |nanoseconds| Call { nanoseconds, ..copy(DEVICE, HOST, 64 * MIB) };
        assert_eq!(kinds([upload(10_000)], LATE()), []);
        assert_eq!(kinds([upload(10_000_000)], LATE()), [Kind::PageableCopies]);
    }

    #[test]
    fn tiny_copies_matter_when_they_are_many_and_most() {
        let copies = |count, bytes| (0..count).map(move |_| copy(DEVICE, DEVICE, bytes));
        assert_eq!(kinds(copies(1000, 8), Missed::default()), [Kind::TinyCopies]);
        assert_eq!(kinds(copies(999, 8), Missed::default()), []);
        assert_eq!(kinds(copies(1000, 8).chain(copies(1100, MIB)), Missed::default()), []);
    }

    #[test]
    fn allocating_after_freeing_is_a_loop_unless_a_pool_serves_it() {
        let cycles = |pooled| {
            let action = Action::Allocate { memory: Memory::Device, address: 8, bytes: 8, pooled };
            (0..200)
                .flat_map(move |_| [Call { action, ..alloc(Memory::Device, 8, 8, 0) }, free(8, 0)])
        };
        assert_eq!(kinds(cycles(false), Missed::default()), [Kind::AllocationInLoop]);
        assert_eq!(kinds(cycles(true), Missed::default()), []);
        assert_eq!(
            kinds((1..200).map(|at| alloc(Memory::Device, at * 8, 8, 0)), Missed::default()),
            []
        );
    }

    #[test]
    fn replacing_buffers_from_before_the_attach_is_no_growth() {
        let new = |step: u64| alloc(Memory::Device, step * MIB, MIB, step * 100_000_000);
        assert_eq!(kinds((1..100).map(new), LATE()), [Kind::SteadyGrowth]);
        assert_eq!(kinds((1..100).flat_map(|step| [new(step), free(HOST + step, 0)]), LATE()), []);
    }
}
