//! The clock of perf and eBPF timestamps.

use std::sync::LazyLock;

use nix::time::ClockId;

/// `CLOCK_MONOTONIC` in nanoseconds, without this process's time namespace offset: the kernel
/// does not apply that to the timestamps of events.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"));
        let numbers = line.unwrap_or_default().split_whitespace().filter_map(|it| it.parse().ok());
        numbers.zip([1_000_000_000, 1]).map(|(number, unit): (i64, _)| number * unit).sum()
    });
    let now = ClockId::CLOCK_MONOTONIC.now().expect("Linux always has a monotonic clock");
    (std::time::Duration::from(now).as_nanos() as u64).wrapping_add_signed(-*OFFSET)
}
