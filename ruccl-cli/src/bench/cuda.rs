//! Timing on GPUs: with events, and beside a device copy.

use std::time::Duration;

use ruccl_cuda::CudaDevice;
use ruccl_inprocess::{Error, Result};

use super::pattern::Work;
use super::timing::{Timed, seconds_a_call};

impl Timed for CudaDevice {
    const NAME: &str = "cuda";

    /// Each rank's stream waits for the whole of every call, so the first one's time is the group's.
    fn time(devices: &[Self], work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        devices.iter().try_for_each(Self::synchronize)?;
        devices[0].time(work)
    }

    /// On the root's GPU, where the traffic of that GPU's ranks is half reads and half writes.
    fn copy_seconds(devices: &[Self], work: &Work) -> Result<Option<f64>> {
        let device = &devices[work.root()];
        let ranks = (0..work.ranks).filter(|&rank| devices[rank].ordinal() == device.ordinal());
        let bytes = ranks.map(|rank| work.traffic(rank)).sum::<usize>().div_ceil(2);
        let stream = device.stream();
        let failed = |error| Error::device(error).context(format!("copying {bytes} bytes"));
        let from = stream.alloc_zeros::<u8>(bytes).map_err(failed)?;
        let mut to = stream.alloc_zeros::<u8>(bytes).map_err(failed)?;
        let mut copy = || stream.memcpy_dtod(&from, &mut to).map_err(failed);
        seconds_a_call(&mut |calls| device.time(|| (0..calls).try_for_each(|_| copy()))).map(Some)
    }
}
