//! Loads the probes, attaches them to libraries and reads what they record.

mod attach;
mod decode;
mod maps;
mod multi;
mod plain;
mod plan;
mod returns;
mod successor;

use anyhow::{Result, anyhow};
use aya::EbpfLoader;
use nix::time::ClockId;
use utpx_common::api::SYMBOL_COUNT;

pub use attach::Attacher;
pub use decode::Record;
pub use maps::Maps;
pub use returns::{Returns, seccomp_breaks_returns};

/// Built from `utpx-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/probes.o");
const ENTRY_PROGRAM: &str = "on_entry";
const RETURN_PROGRAM: &str = "on_return";

/// Room for about 170,000 allocations between two reads.
const RING_BYTES: u32 = 16 << 20;

#[derive(Clone, Copy)]
pub struct Options {
    /// Probe this process alone, not every process that maps a library.
    pub only_pid: Option<u32>,
    pub returns: Returns,
    /// Use perf events even where the kernel has multi-uprobe links.
    pub perf_events: bool,
}

pub fn load(options: Options) -> Result<(Attacher, Maps)> {
    let load = || {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("SPECS", SYMBOL_COUNT as u32)
            .map_max_entries("EVENTS", RING_BYTES)
            .load(OBJECT)?;
        let programs = attach::Programs::load(&mut ebpf, options.perf_events)?;
        let maps = Maps::take(&mut ebpf, options)?;
        anyhow::Ok((Attacher::new(ebpf, programs, options), maps))
    };
    // The errors above the root cause can hold megabytes of the verifier's log.
    load().map_err(|error| {
        anyhow!(
            "cannot load the probes: {}; they need Linux 5.15 or later with eBPF and uprobes, and \
             a container must be privileged",
            error.root_cause()
        )
    })
}

/// The time on the clock that stamps events.
pub fn now() -> u64 {
    let now = ClockId::CLOCK_MONOTONIC.now().expect("Linux always has a monotonic clock");
    std::time::Duration::from(now).as_nanos() as u64
}

#[cfg(test)]
#[path = "../../bpf/sources.rs"]
mod sources;

#[cfg(test)]
mod tests {
    #[test]
    fn the_object_was_built_from_the_present_sources() {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        assert_eq!(super::sources::check(root.as_ref()).map_err(|e| e.to_string()), Ok(()));
    }
}
