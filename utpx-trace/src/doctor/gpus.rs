//! The machine's GPUs and their libraries.

use std::path::Path;

use utpx_collect::discover;
use utpx_collect::discover::{Library, gpus};
use utpx_collect::files::Reader;
use utpx_linux::procfs::Variables;
use utpx_model::recorded::{Topology, TopologyDetails};
use utpx_model::text;
use utpx_model::verdict::{Placement, Platform};

use super::Check;

pub fn checks() -> Vec<Check> {
    let mut checks = libraries();
    let cards = gpus::nvidia_cards();
    if let Some(first) = cards.first() {
        let found = format!(
            "{} x {}; its driver migrates managed pages by itself",
            cards.len(),
            first.model
        );
        checks.push(Check::ok("NVIDIA GPUs", found));
    }
    match discover::kfd::machine() {
        Ok((topology, details)) => checks.extend(amd(&topology, &details)),
        Err(why) if Path::new("/dev/kfd").exists() => {
            checks.push(Check::limited("XNACK", format!("unknown: {why}"), "mount /sys"));
        }
        Err(_) if cards.is_empty() => checks.push(Check::limited(
            "GPUs",
            "no NVIDIA or AMD GPU is listed, so XNACK is unknown",
            "load the GPU's driver, or give the container its devices",
        )),
        Err(_) => {}
    }
    checks
}

fn libraries() -> Vec<Check> {
    let (mut reader, mut seen) = (Reader::default(), Vec::new());
    let mut libraries = discover::installed();
    libraries.retain(|library| {
        let is_new = !seen.contains(&library.file.key);
        seen.push(library.file.key);
        is_new
    });
    if libraries.is_empty() {
        let found = "none in LD_LIBRARY_PATH or the loader's cache; one that a program brings is still found";
        return vec![Check::limited(
            "GPU library",
            found,
            "install the GPU's driver or runtime, or run ldconfig",
        )];
    }
    let check = |Library { file, vendor, path }: &Library| {
        let path = text::plain(path.as_os_str().as_encoded_bytes());
        match reader.sites(file, *vendor) {
            Ok(sites) => {
                Check::ok("GPU library", format!("{path}, with {} known functions", sites.len()))
            }
            Err(error) => Check::missing(
                "GPU library",
                format!("{path}: {error:#}"),
                "reinstall it, or remove it",
            ),
        }
    };
    libraries.iter().map(check).collect()
}

/// What a program would get if it were started with this environment.
fn amd(topology: &Topology, details: &TopologyDetails) -> Vec<Check> {
    let variables = Variables::of(std::process::id());
    let environment = variables.as_ref().map(discover::environment);
    let platform = Platform {
        topology: Ok(topology),
        details: Some(details),
        environment: environment.as_ref(),
        svm_disabled: variables.as_ref().is_some_and(discover::disables_svm),
    };
    let mut checks = vec![xnack(platform)];
    if matches!(platform.placement(), Ok((Placement::HostOnly, _))) {
        checks.push(match platform.check_prefetches() {
            Ok(()) => Check::ok("prefetches", "hipMemPrefetchAsync moves managed pages to the GPU"),
            Err(why) => Check::limited(
                "prefetches",
                format!("they leave managed pages on the host, since {why}"),
                "start programs that rely on them with `utpx-trace run`",
            ),
        });
    }
    checks.push(match discover::kfd::process_directory() {
        Ok(_) => Check::ok("page counters", "with SVM, the verdict measures where pages are"),
        Err(why) => Check::limited(
            "page counters",
            format!("{why}, so the verdict can only infer where pages are"),
            "trace from the host's pid namespace, with /sys mounted",
        ),
    });
    checks
}

fn xnack(platform: Platform) -> Check {
    match platform.placement() {
        Ok((Placement::Migrates | Placement::Shared, why)) => Check::ok("XNACK", why),
        Ok((Placement::HostOnly, why)) => Check::limited(
            "XNACK",
            why,
            "start programs that use managed memory with `utpx-trace run`, or turn XNACK on if the GPU has it",
        ),
        Err(why) => {
            Check::limited("XNACK", why, "time the program with and without `utpx-trace run`")
        }
    }
}
