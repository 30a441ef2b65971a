//! STREAM's triad on three managed arrays.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::array::compare;
use crate::selftest::gpu::{Gpu, Kind, WORD};
use crate::selftest::protocol::Bandwidth;

/// Three of these exceed any GPU's cache.
const MAX_ARRAY_BYTES: usize = 256 << 20;
const MIN_ARRAY_BYTES: usize = 1 << 20;
/// An array takes at most this part of the device's free memory.
const SHARE_OF_FREE: usize = 32;
/// The values repeat after a prime number of words, so a misplaced page shows.
const PERIOD: usize = 65_521;
const SCALAR: f64 = 3.0;
/// Long enough for an idle GPU to raise its clocks.
const DURATION: Duration = Duration::from_millis(300);

/// Gives the bandwidth of the fastest launch, as STREAM does.
pub fn measure(gpu: &Gpu) -> Result<Bandwidth> {
    let share = (gpu.free_memory()? / SHARE_OF_FREE).clamp(MIN_ARRAY_BYTES, MAX_ARRAY_BYTES);
    // A power of two, so that two processes nearly always choose the same size.
    let words = (1 << share.ilog2()) / WORD;
    let periods = || (0..words).step_by(PERIOD).map(|at| (at, PERIOD.min(words - at)));
    let pattern = |value: fn(f64) -> f64| -> Vec<u64> {
        (0..PERIOD).map(|index| value(index as f64).to_bits()).collect()
    };
    let filled = |pattern: Vec<u64>| {
        let buffer = gpu.allocate(Kind::Managed, words)?;
        periods().for_each(|(at, len)| buffer.write(at, &pattern[..len]));
        anyhow::Ok(buffer)
    };
    let a = filled(pattern(|_| -1.0))?;
    let (b, c) = (filled(pattern(|i| i))?, filled(pattern(|i| 2.0 * i + 1.0))?);

    let launch = || {
        let start = Instant::now();
        gpu.default_stream().triad([a.all(), b.all(), c.all()], SCALAR)?;
        gpu.synchronize().map(|()| start.elapsed())
    };
    // The first one uploads the arrays.
    launch()?;
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < DURATION || best == Duration::MAX {
        best = best.min(launch()?);
    }

    let expected = pattern(|i| i + SCALAR * (2.0 * i + 1.0));
    for (at, len) in periods() {
        compare(&a.read(at..at + len), &expected[..len], at, "after the triad")?;
    }
    let array_bytes = (words * WORD) as u64;
    Ok(Bandwidth { array_bytes, gb_per_second: 3e-9 * array_bytes as f64 / best.as_secs_f64() })
}
