//! Clocks, and how many calls to put between two readings.

use std::time::{Duration, Instant};

use ruccl_inprocess::{CpuDevice, InProcessDevice, Result};

use super::pattern::Work;

/// Calls are timed in batches at least this long.
const BATCH: Duration = Duration::from_millis(4);
const BATCHES: usize = 7;

/// A device that can be benchmarked.
pub(super) trait Timed: InProcessDevice {
    const NAME: &str;

    /// How long `devices` take to finish what `work` gives them: all of a group's, or one rank's.
    fn time(devices: &[Self], work: &mut dyn FnMut() -> Result<()>) -> Result<Duration>;

    /// The seconds for a plain copy that reads and writes as many bytes as `work`, on a device for
    /// which that is the yardstick.
    fn copy_seconds(_devices: &[Self], _work: &Work) -> Result<Option<f64>> {
        Ok(None)
    }
}

impl Timed for CpuDevice {
    const NAME: &str = "cpu";

    fn time(_: &[Self], work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }
}

/// The seconds that one call takes in the median batch. `batch` times that many calls.
pub(super) fn seconds_a_call(batch: &mut dyn FnMut(u32) -> Result<Duration>) -> Result<f64> {
    let mut calls = 1;
    while batch(calls)? < BATCH && calls < 1 << 20 {
        calls *= 2;
    }
    let mut times = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[BATCHES / 2].as_secs_f64() / f64::from(calls))
}
