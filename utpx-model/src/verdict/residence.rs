//! Where a process's launches found its managed memory on AMD GPUs.
//!
//! The platform and the program's prefetches say where it should be. KFD's counters say where it
//! was, and win if they cover most of the launches.

use super::amd::{Placement, Platform};
use crate::report::{Assessment, ManagedPlacement, Migration, Place, Totals, Verdict};
use crate::units::{bytes, counted};

/// For a process that has launched with managed memory.
pub fn assess(totals: &Totals, platform: Platform) -> Assessment {
    let is_most = |launches: u64| launches > totals.managed.all() / 2;
    let seen = totals.migration.unwrap_or_default();
    let migrates = seen.faults != 0 && seen.bytes_in != 0;
    let conclude = |place, measured, why| conclude(place, measured, why, totals.migration);
    match platform.placement() {
        Ok((Placement::Shared, why)) => conclude(Place::Shared, false, why),
        Ok((Placement::Migrates, why)) if seen.bytes_in == 0 && is_most(seen.launches_on_host) => {
            if seen.faults == 0 {
                return unknown(format!(
                    "{why}; yet the kernel counted no fault and moved no page, so either kernels do \
                     not touch the memory, or XNACK was refused"
                ));
            }
            let why = "XNACK is on, yet the faults leave the pages on the host, as they do after \
                       \"accessed by\" advice, and kernels reach them over PCIe";
            Assessment { despite_xnack: true, ..conclude(Place::Host, true, why.into()) }
        }
        Ok((Placement::Migrates, why)) => conclude(Place::Migrated, seen.bytes_in != 0, why),
        _ if migrates => {
            conclude(Place::Migrated, true, "pages migrate on demand, so XNACK is on".into())
        }
        _ if is_most(seen.launches_on_device) => {
            conclude(Place::Prefetched, true, PREFETCHED.into())
        }
        Err(why) => unknown(why),
        Ok((Placement::HostOnly, why)) => {
            let prefetches = platform.check_prefetches();
            let is_open = prefetches.is_ok() && !is_most(seen.launches_on_host);
            if is_open && is_most(totals.prefetched_launches) {
                return conclude(Place::Prefetched, false, PREFETCHED.into());
            }
            let measured = is_most(seen.launches_on_host + seen.launches_unsettled);
            if is_open && !measured && totals.missed.dropped_events != 0 {
                return unknown(format!("{why}, unless the dropped events had a prefetch"));
            }
            let mut assessment = conclude(Place::Host, measured, why);
            if totals.managed.after_prefetch != 0 {
                assessment.evidence.push(match prefetches {
                    Ok(()) => {
                        "at most launches, the prefetches had not put most of it on the GPU".into()
                    }
                    Err(why) => format!("the prefetches do not count, since {why}"),
                });
            }
            assessment
        }
    }
}

const PREFETCHED: &str =
    "at most launches, prefetches had put most of it on the GPU, which needs no XNACK";

fn conclude(place: Place, measured: bool, why: String, migration: Option<Migration>) -> Assessment {
    let basis = match migration {
        _ if place == Place::Shared => None,
        Some(Migration { faults, bytes_in, bytes_out, .. }) if measured => Some(format!(
            "measured: the kernel moved {} to the GPU and {} back, with {}",
            bytes(bytes_in),
            bytes(bytes_out),
            counted(faults, "fault", "faults")
        )),
        Some(_) => Some("inferred: the kernel's page counters were read too early to tell".into()),
        None => Some("inferred: the kernel's page counters were not read".into()),
    };
    let verdict = if place == Place::Host { Verdict::Mirror } else { Verdict::Ok };
    let evidence = [why].into_iter().chain(basis).collect();
    let managed_placement = Some(ManagedPlacement { place, measured });
    Assessment { managed_placement, ..Assessment::new(verdict, evidence) }
}

fn unknown(why: String) -> Assessment {
    Assessment::new(Verdict::Unknown, vec![why])
}
