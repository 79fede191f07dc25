//! Checking that a call waits for the work that its ranks have queued, and later work for the call.

use std::fmt;
use std::time::Duration;

use ruccl_core::{Communicator, DeviceBuffer, ErrorKind, InProcessDevice, ReduceOp, Result};

use super::comparison::failure;
use crate::{InProcessCollective, World};

/// How late an input is. A sound device passes whatever the timing, and one that does not wait has
/// this long to show it.
const DELAY: Duration = Duration::from_millis(40);
const LEN: usize = 64;
/// What a buffer holds until its input arrives. It spoils any sum.
const STALE: f32 = -1000.0;

/// The result of [`Suite::check_fences`](super::Suite::check_fences), when no case failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the check may not have run"]
#[non_exhaustive]
pub enum FenceCheck {
    /// This many cases passed.
    Passed(usize),
    /// The device does not implement [`InProcessDevice::queue_delayed_copy`].
    NotRun,
}

impl fmt::Display for FenceCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed(cases) => write!(f, "the check of fences passed {cases} cases"),
            Self::NotRun => f.write_str(
                "the check of fences was not run, since the device does not implement \
                 `queue_delayed_copy`",
            ),
        }
    }
}

/// Makes an all-reduce in which this rank's input is late, and returns what each rank gets.
type Interface<D> = fn(&[D], usize) -> Result<Vec<Vec<f32>>>;

/// There is at least one device.
pub(super) fn check<D: InProcessDevice>(devices: &[D]) -> Result<FenceCheck> {
    for device in devices {
        match DeviceBuffer::upload(device, &[STALE])?.overwrite_later(&[0.0], Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(FenceCheck::NotRun),
            queued => queued?,
        }
    }
    let interfaces: [(&str, Interface<D>); 3] = [
        ("InProcessCollective", as_one_caller),
        ("World", |devices, late| as_ranks(devices, late, true)),
        ("World, without blocking", |devices, late| as_ranks(devices, late, false)),
    ];
    let ranks = devices.len();
    let mut late_ranks = vec![0, ranks / 2, ranks - 1];
    late_ranks.dedup();
    for (name, call) in interfaces {
        for &late in &late_ranks {
            call(devices, late).and_then(|results| compare(&results)).map_err(|error| {
                error.context(format!("{name}: all_reduce on {ranks} ranks, with rank {late} late"))
            })?;
        }
    }
    Ok(FenceCheck::Passed(interfaces.len() * late_ranks.len()))
}

fn input(rank: usize) -> [f32; LEN] {
    [(rank + 1) as f32; LEN]
}

fn as_one_caller<D: InProcessDevice>(devices: &[D], late: usize) -> Result<Vec<Vec<f32>>> {
    let group = InProcessCollective::new(devices.to_vec())?;
    let mut buffers = group.upload(&Vec::from_iter((0..devices.len()).map(input)))?;
    make_late(&mut buffers[late], late)?;
    group.all_reduce(&mut buffers, ReduceOp::Sum)?;
    // The late rank goes last, since its own queue would make up for a missing `exit`.
    let mut results = vec![Vec::new(); devices.len()];
    for rank in (0..devices.len()).filter(|&rank| rank != late).chain([late]) {
        results[rank] = buffers[rank].download()?;
    }
    Ok(results)
}

fn as_ranks<D: InProcessDevice>(devices: &[D], late: usize, blocks: bool) -> Result<Vec<Vec<f32>>> {
    World::new(devices.to_vec()).run(|comm| {
        let mut buffer = comm.upload(&input(comm.rank()))?;
        // Starting the threads must not use up the delay.
        comm.barrier()?;
        if comm.rank() == late {
            make_late(&mut buffer, late)?;
        }
        if blocks {
            comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        } else {
            (buffer, _) = comm.nonblocking().all_reduce(buffer, ReduceOp::Sum).wait()?;
        }
        buffer.download()
    })
}

fn make_late<D: InProcessDevice>(buffer: &mut DeviceBuffer<f32, D>, rank: usize) -> Result<()> {
    buffer.overwrite(&[STALE; LEN])?;
    buffer.overwrite_later(&input(rank), DELAY)
}

fn compare(results: &[Vec<f32>]) -> Result<()> {
    let sum: f32 = (0..results.len()).map(|rank| input(rank)[0]).sum();
    for (rank, result) in results.iter().enumerate() {
        if let Some(wrong) = result.iter().find(|&&value| value != sum) {
            return Err(failure(format!(
                "rank {rank} got {wrong} and not {sum}; a job must wait for the fence from every \
                 member's `enter`, and work after `exit` must wait for the job"
            )));
        }
    }
    Ok(())
}
