//! The interface for one caller that holds every rank's buffer.

mod allocating;
mod buffers;
mod dispatch;
mod operations;
mod operators;
mod point_to_point;
mod recording;

use std::fmt;
use std::sync::Arc;

pub use buffers::{DistributedBuffer, RootedBuffer};
use dispatch::Runner;
pub use point_to_point::PointToPointTransfer;
use ruccl_core::{CpuDevice, DeviceBuffer, Element, Error, ErrorKind, InProcessDevice, Result};

use crate::settings::{Settings, check_size, invalid, setters};
use crate::testing::Recorder;

/// Collectives for a single caller that holds every rank's buffer.
///
/// Each call takes a slice with one buffer per rank: a [`DistributedBuffer`], or your own buffers.
/// A call that returns new buffers has an `_into` form that fills yours instead. Large calls run on
/// the current rayon pool. If a call fails, no buffer has changed, unless the error came from a
/// device.
///
/// A repeated call on your own host memory allocates nothing. The exceptions are exclusive scans,
/// reductions with a closure, and [`send_recv_within`](Self::send_recv_within) from a rank to
/// itself, which need a spare buffer.
///
/// ```
/// use ruccl_inprocess::{InProcessCollective, ReduceOp};
///
/// let group = InProcessCollective::cpu(3)?;
/// let mut gradients = [[1.0f32, 10.0], [2.0, 20.0], [6.0, 60.0]];
/// group.all_reduce(&mut gradients, ReduceOp::Mean)?;
/// assert_eq!(gradients, [[3.0, 30.0]; 3]);
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
///
/// [`Communicator`](crate::Communicator) defines the operations, and what a *share* is.
#[derive(Clone)]
pub struct InProcessCollective<D = CpuDevice> {
    devices: Vec<D>,
    runner: Arc<Runner>,
}

impl InProcessCollective {
    /// Creates a group of 1 to [`MAX_RANKS`](crate::MAX_RANKS) ranks on host memory.
    pub fn cpu(ranks: usize) -> Result<Self> {
        check_size(ranks, crate::MAX_RANKS)?;
        Self::new(vec![CpuDevice::default(); ranks])
    }
}

impl<D: InProcessDevice> InProcessCollective<D> {
    /// Creates a group with one rank on each of `devices`. There must be 1 to
    /// [`MAX_RANKS`](crate::MAX_RANKS) of them, and a device may be given several times.
    pub fn new(devices: impl IntoIterator<Item = D>) -> Result<Self> {
        let devices: Vec<D> = devices.into_iter().collect();
        check_size(devices.len(), crate::MAX_RANKS)?;
        Ok(Self { runner: Arc::new(Runner::new(devices.len())), devices })
    }

    fn configure(self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = self.runner.settings().clone();
        change(&mut settings);
        Self { runner: Arc::new(self.runner.configured(settings, None)), ..self }
    }

    setters!();

    /// Records every call of this group, its clones and its subgroups in `recorder`, as if each
    /// rank had made its own call.
    ///
    /// This method starts a new record, and so does any later `with_` method.
    #[must_use]
    pub fn with_recorder(self, recorder: &Recorder) -> Self {
        let runner = self.runner.configured(self.runner.settings().clone(), Some(recorder));
        Self { runner: Arc::new(runner), ..self }
    }

    /// Returns a subgroup of these `ranks`, in that order. The ranks keep their devices, nodes and
    /// settings. The subgroup's calls take one buffer for each of its ranks.
    ///
    /// ```
    /// use ruccl_inprocess::{InProcessCollective, ReduceOp};
    ///
    /// let ends = InProcessCollective::cpu(4)?.with_ranks_per_node(2).group(&[0, 3])?;
    /// let [mut first, _, _, mut last] = [[1u8], [2], [3], [4]];
    /// let stats = ends.all_reduce(&mut [&mut first, &mut last], ReduceOp::Sum)?;
    /// assert_eq!((first, last, stats.inter_node_bytes), ([5], [5], 2));
    /// # Ok::<(), ruccl_inprocess::Error>(())
    /// ```
    pub fn group(&self, ranks: &[usize]) -> Result<Self> {
        if ranks.is_empty() {
            return Err(invalid("a group needs at least one rank, and this has 0".to_owned()));
        }
        let (mut devices, mut is_listed) = (Vec::new(), vec![false; self.world_size()]);
        for &rank in ranks {
            devices.push(self.device("rank", rank)?.clone());
            if std::mem::replace(&mut is_listed[rank], true) {
                return Err(invalid(format!("rank {rank} is listed twice for one group")));
            }
        }
        Ok(Self { devices, runner: Arc::new(self.runner.subgroup(ranks)) })
    }

    /// Maps each rank of this group to its rank in the original group. Errors and records use the
    /// original ranks.
    pub fn members(&self) -> &[usize] {
        &self.runner.members
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.devices.len()
    }

    /// Each rank's device.
    pub fn devices(&self) -> &[D] {
        &self.devices
    }

    /// Copies one list of values to each rank's device. The lists may differ in length.
    pub fn upload<T: Element>(
        &self,
        values: &[impl AsRef<[T]>],
    ) -> Result<DistributedBuffer<T, D>> {
        self.check_count("lists of values", values.len())?;
        self.on_each(|rank, device| DeviceBuffer::upload(device, values[rank].as_ref()))
    }

    /// Copies `values` to the device of `root`.
    pub fn upload_rooted<T: Element>(
        &self,
        values: &[T],
        root: usize,
    ) -> Result<RootedBuffer<DeviceBuffer<T, D>>> {
        Ok(RootedBuffer::new(DeviceBuffer::upload(self.device("root", root)?, values)?, root))
    }

    /// Allocates `len` elements on each rank's device.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<DistributedBuffer<T, D>> {
        self.allocate_each(|_| len)
    }

    /// Allocates `len` elements on the device of `root`.
    pub fn allocate_rooted<T: Element>(
        &self,
        len: usize,
        root: usize,
    ) -> Result<RootedBuffer<DeviceBuffer<T, D>>> {
        Ok(RootedBuffer::new(DeviceBuffer::allocate(self.device("root", root)?, len)?, root))
    }

    /// Copies every rank's elements to the host.
    pub fn download<T: Element>(&self, buffers: &[DeviceBuffer<T, D>]) -> Result<Vec<Vec<T>>> {
        self.check_count("buffers", buffers.len())?;
        buffers.iter().map(DeviceBuffer::download).collect()
    }

    /// Copies one rank's elements to the host.
    pub fn download_rank<T: Element>(
        &self,
        buffers: &[DeviceBuffer<T, D>],
        rank: usize,
    ) -> Result<Vec<T>> {
        self.check_count("buffers", buffers.len())?;
        self.device("rank", rank)?;
        buffers[rank].download()
    }

    fn allocate_each<T: Element>(
        &self,
        len: impl Fn(usize) -> usize,
    ) -> Result<DistributedBuffer<T, D>> {
        self.on_each(|rank, device| DeviceBuffer::allocate(device, len(rank)))
    }

    fn on_each<T>(
        &self,
        make: impl Fn(usize, &D) -> Result<DeviceBuffer<T, D>>,
    ) -> Result<DistributedBuffer<T, D>> {
        let buffers = self
            .devices
            .iter()
            .enumerate()
            .map(|(rank, device)| make(rank, device).map_err(|error| self.blame(rank, error)));
        buffers.collect::<Result<_>>().map(DistributedBuffer)
    }

    fn blame(&self, rank: usize, error: Error) -> Error {
        let rank = self.members()[rank];
        error.context(format!("rank {rank}")).with_ranks([rank])
    }

    fn device(&self, role: &str, rank: usize) -> Result<&D> {
        self.devices.get(rank).ok_or_else(|| {
            let problem = format!("{role} {rank} is not one of the {} ranks", self.world_size());
            Error::new(ErrorKind::OutOfBounds, problem)
        })
    }

    #[inline]
    fn check_count(&self, what: &str, count: usize) -> Result<()> {
        if count == self.world_size() {
            return Ok(());
        }
        let problem = format!("there are {count} {what} for {} ranks", self.world_size());
        Err(Error::new(ErrorKind::InvalidLength, problem))
    }
}

impl<D> fmt::Debug for InProcessCollective<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { preferences, ranks_per_node, .. } = self.runner.settings();
        f.debug_struct("InProcessCollective")
            .field("ranks", &self.devices.len())
            .field("strategy", &preferences.strategy)
            .field("ranks_per_node", ranks_per_node)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::InProcessCollective;
    use crate::machine::Machine;
    use crate::{CpuDevice, ReduceOp::Sum, Result, Strategy};

    /// With these caches an item has many windows, which are prefetched if the last cache is the small one.
    #[test]
    fn plans_run_every_window_of_buffers_that_start_anywhere_in_a_cache_line() -> Result<()> {
        const SHARE: usize = 25_001;
        let input =
            |rank: u32| Vec::from_iter((0..4 * SHARE as u32 + 16).map(|it| it * (rank + 1)));
        for strategy in [Strategy::Ring, Strategy::Hierarchical] {
            for (l3, start) in [(1 << 20, 0), (1 << 20, 5), (1 << 30, 10), (1 << 30, 15)] {
                let machine = Machine { cores: 1, l1: 32 << 10, l2: 512 << 10, l3 };
                let group = InProcessCollective::new(vec![CpuDevice::default(); 4])?
                    .with_strategy(strategy)
                    .with_ranks_per_node(2)
                    .configure(|settings| settings.machine = machine);
                let range = start..start + 4 * SHARE;
                let sums = Vec::from_iter(range.clone().map(|index| 10 * index as u32));

                let mut buffers = [0, 1, 2, 3].map(input);
                let mut shares = [(); 4].map(|()| vec![0; SHARE]);
                let inputs = buffers.each_ref().map(|it| &it[range.clone()]);
                group.reduce_scatter_into(&inputs, &mut shares, Sum)?;
                assert!(shares.concat() == sums, "{strategy:?} from {start}");

                group.all_reduce(&mut buffers.each_mut().map(|it| &mut it[range.clone()]), Sum)?;
                for (rank, found) in (0..).zip(buffers) {
                    let mut expected = input(rank);
                    expected[range.clone()].copy_from_slice(&sums);
                    assert!(found == expected, "{strategy:?} from {start}");
                }
            }
        }
        Ok(())
    }
}
