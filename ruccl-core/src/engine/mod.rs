//! For authors of devices that run transfers themselves.
//!
//! A device's [`access`](crate::InProcessDevice::access) may return an [`Engine`]. A call in which
//! any rank lends device memory then has three moments:
//!
//! 1. [`Engine::enter`], on each caller's own thread, marks where that rank's buffers are ready;
//! 2. [`Engine::launch`], once and on any thread, runs the whole [`Job`];
//! 3. [`Engine::exit`], on each caller's own thread, orders that rank's later work after the job.
//!
//! A call whose buffers are all host memory runs on the CPU: it is entered, but never launched.
//!
//! The engine finds device memory by its [address](Resident::new), or by a
//! [handle](Resident::with_handle) and an offset. `docs/devices.md` goes through a whole engine.

mod access;

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub(crate) use access::Route;
pub use access::{Access, EngineMemory};

pub use crate::buffer::{Region, Resident};
pub use crate::kernel::Weighting;
use crate::{ElementType, ReduceOp, Result};

/// A point in a device's order of work. Only the engine knows what is inside.
pub type Fence = Arc<dyn Any + Send + Sync>;

/// Runs transfers on a device.
///
/// # Safety
///
/// When `launch` returns, with an error or without, it has finished with every host region, and
/// has left only valid elements there (0 or 1 for `bool`). After an error it has finished with the
/// device regions too; otherwise it has for any work that a rank queues after `exit`. It touches
/// no memory of the callers outside the job's regions, writes only to outputs, and does not
/// unwind. It refuses fences that an engine of another type made.
pub unsafe trait Engine: Send + Sync + 'static {
    /// Marks the point after which this rank's buffers hold their inputs.
    fn enter(&self) -> Result<Fence>;

    /// Starts `job` for all of its members, and returns the point at which it is complete.
    ///
    /// # Safety
    ///
    /// Each member's regions were lent for the engine that made its fence, and stay lent until
    /// that member has called `exit`. The transfers lie within the regions and the scratch sizes.
    unsafe fn launch(&self, job: &Job) -> Result<Fence>;

    /// Orders whatever this rank does next after `done`, which `launch` returned.
    fn exit(&self, done: &Fence) -> Result<()>;

    /// Whether it folds elements of this type with this operator. By default it has all for the
    /// [basic](ElementType::ALL) types, and none for the others.
    ///
    /// For a fold that any member's engine lacks, it is given only transfers with one source, of a
    /// basic type. They take the buffers to the host, which folds them, and back.
    fn has_fold(&self, element: ElementType, op: ReduceOp) -> bool {
        let _ = op;
        element.is_basic()
    }

    /// Whether it applies a job's [`weightings`](Job::weightings). A mean has them under an algorithm
    /// that passes partial sums on, such as the ring. By default it does not, and the host folds that mean.
    fn applies_weightings(&self) -> bool {
        false
    }

    /// Orders what this thread has queued on the device before what any thread queues from now on.
    /// Only a device that has a queue for each thread needs it.
    ///
    /// ruccl calls it before it starts a rank's thread, and on that thread when its closure returns.
    fn order_threads(&self) -> Result<()> {
        Ok(())
    }
}

/// One call, bound to its buffers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The type of every element.
    pub element: ElementType,
    /// How a transfer with several sources combines them.
    pub op: ReduceOp,
    /// Whether the callers go on with other work while it runs.
    pub background: bool,
    /// The ranks that take part. Transfers name them by their index here.
    pub members: Vec<Member>,
    /// The steps, in order. The transfers of one step may run in any order or all at once: none
    /// writes what another reads or writes. A transfer's destination may be exactly one of its own
    /// sources.
    pub steps: Vec<Vec<Transfer>>,
    /// The weighting of each transfer that reads or writes a partial sum of a mean, by its step and its
    /// index there. It is empty unless the engine [applies them](Engine::applies_weightings).
    pub weightings: BTreeMap<(usize, usize), Weighting>,
}

impl Job {
    /// A job with no members and no steps yet.
    pub fn new(element: ElementType, op: ReduceOp, background: bool) -> Self {
        let (members, steps, weightings) = Default::default();
        Self { element, op, background, members, steps, weightings }
    }
}

/// One rank's part in a [`Job`].
#[derive(Clone, Debug)]
pub struct Member {
    /// What its [`Engine::enter`] returned.
    pub entered: Fence,
    /// Its input, on the host or its device. For a call in place it overlaps the output.
    pub input: Region,
    /// Its output, on the host or its device. Elements that no transfer writes keep their values.
    pub output: Region,
    /// The number of elements of scratch that the engine must provide on its device.
    pub scratch_len: usize,
}

/// Folds the sources, element by element and in order, and writes the result to each destination.
///
/// One source is copied bit for bit. With more, narrower floats are folded in `f32` and rounded
/// once, and the sum for an integer mean is exact. Where the sum for a float mean is not finite, the
/// element is computed again with each source and the divisor first multiplied by 2^-32.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// The member that it runs on.
    pub member: usize,
    /// The number of elements, never zero.
    pub len: usize,
    /// What to divide by before rounding: 1, except where a transfer completes a mean. A
    /// [weighting](Job::weightings) replaces it.
    pub divisor: usize,
    /// Where it reads.
    pub sources: Vec<Place>,
    /// Where it writes.
    pub destinations: Vec<Place>,
}

/// The first element of a transfer's source or destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Whose memory it is.
    pub member: usize,
    /// Which of that member's buffers.
    pub area: Area,
    /// The offset in elements.
    pub offset: usize,
}

/// One of the three buffers that a rank has during a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Area {
    /// What the rank brings.
    Input,
    /// What the rank takes away.
    Output,
    /// Working space, which starts undefined.
    Scratch,
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Scratch => "scratch",
        })
    }
}
