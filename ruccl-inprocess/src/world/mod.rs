//! The front door with a thread for each rank. `PROTOCOL.md`, beside this file, explains how the
//! parts fit.

mod board;
mod caller;
mod diagnosis;
mod endpoint;
mod gate;
mod group;
mod inline;
mod mailbox;
mod meeting;
mod monitor;
mod patience;
mod progress;
mod regroup;
mod report;
mod run;
mod seats;
mod state;
mod tools;
mod wait;
mod wait_graph;

use std::fmt::{self, Display};
use std::sync::Arc;

use ruccl_core::{Comm, CpuDevice, Error, InProcessDevice, MAX_RANKS, Result};

use self::endpoint::Endpoint;
use self::group::Group;
use self::monitor::Monitor;
pub(crate) use self::run::message_of;
use self::state::WorldState;
use self::tools::Kit;
use crate::settings::{Settings, setters};

/// Ranks that run as threads of this process.
///
/// ```
/// use ruccl_inprocess::{Communicator, ErrorKind, World};
///
/// let error = World::cpu(2)
///     .run(|comm| {
///         let peer = 1 - comm.rank();
///         comm.send(&[1u8], peer, 0)?; // both send first
///         comm.recv(&mut [0u8], peer, 0)
///     })
///     .unwrap_err();
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::Deadlock, &[0, 1][..]));
/// ```
///
/// Every call is checked against its peers'. Once every member has arrived, blocked or gone, a
/// mismatch, a deadlock or a lost rank is an error that names ranks, values and `file:line`. No
/// clock decides this, so a slow rank is never blamed. Waits that ruccl cannot see, such as for a
/// mutex, are caught only by a [time limit](crate::Communicator::with_time_limit).
///
/// A `World` is only a description. Each run starts afresh, and shares nothing with any other.
#[derive(Clone)]
pub struct World<D = CpuDevice> {
    devices: Vec<D>,
    /// As asked for. Beyond the limit, `devices` is cut short.
    ranks: usize,
    settings: Settings,
    kit: Kit<D>,
}

impl World {
    /// A world of 1 to [`MAX_RANKS`] ranks on host memory.
    pub fn cpu(ranks: usize) -> Self {
        Self { ranks, ..Self::new(vec![CpuDevice::default(); ranks.min(MAX_RANKS)]) }
    }
}

impl<D: InProcessDevice> World<D> {
    /// A world with one rank on each of `devices`, of which there are 1 to [`MAX_RANKS`]. A device
    /// may be given several times.
    pub fn new(devices: impl IntoIterator<Item = D>) -> Self {
        let devices: Vec<D> = devices.into_iter().collect();
        Self { ranks: devices.len(), devices, settings: Settings::new(), kit: Kit::empty() }
    }

    fn configure(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    setters!();

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.ranks
    }

    /// Runs `program` on a thread for each rank, and returns their values in rank order.
    ///
    /// If ranks fail, the error is the first cause, and not what the others were told about it. A
    /// rank's panic resumes here, with its own message, once all ranks have ended.
    pub fn run<T: Send>(&self, program: impl Fn(Comm<D>) -> Result<T> + Sync) -> Result<Vec<T>> {
        self.run_with(program)
    }

    /// Like [`run`](Self::run), with the caller's own error type.
    pub fn run_with<T, E>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        run::first_cause(self.run_threads(program)?)
    }

    /// Like [`run`](Self::run), but returns every rank's own result, for programs that outlive a
    /// failure. The outer error is for a world that cannot start.
    pub fn run_each<T: Send>(
        &self,
        program: impl Fn(Comm<D>) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        Ok(run::each_result(self.run_threads(program)?))
    }

    /// Each rank's handle, for callers who own their threads. A rank is gone once all of its
    /// handles are dropped.
    ///
    /// ```
    /// use ruccl_inprocess::{Communicator, World};
    ///
    /// let spawn = |comm: ruccl_inprocess::Comm| std::thread::spawn(move || comm.barrier());
    /// let threads: Vec<_> = World::cpu(3).handles()?.into_iter().map(spawn).collect();
    /// for thread in threads {
    ///     thread.join().unwrap()?;
    /// }
    /// # Ok::<(), ruccl_inprocess::Error>(())
    /// ```
    pub fn handles(&self) -> Result<Vec<Comm<D>>> {
        Ok(self.start(false)?.1)
    }

    /// `supervised` promises that the monitor will be told how each rank ends.
    fn start(&self, supervised: bool) -> Result<(Arc<WorldState>, Vec<Comm<D>>)> {
        self.settings.check(self.ranks)?;
        let monitor = Monitor::new(self.ranks, supervised, self.kit.baton(self.ranks, supervised)?);
        let tools = self.kit.tools(&self.settings, self.ranks)?;
        let world = Arc::new(WorldState::new(self.settings.clone(), self.ranks, monitor, tools));
        let group = Group::new(&world, (0..self.ranks).collect(), true);
        let handles = self.devices.iter().enumerate().map(|(rank, device)| {
            let backend = Endpoint::new(Arc::clone(&group), rank).into_backend();
            Comm::new(self.kit.device(device, &world, rank), backend)
        });
        let handles = handles.collect();
        Ok((world, handles))
    }
}

impl<D> fmt::Debug for World<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("ranks", &self.ranks)
            .field("strategy", &self.settings.strategy)
            .field("ranks_per_node", &self.settings.ranks_per_node)
            .finish_non_exhaustive()
    }
}
