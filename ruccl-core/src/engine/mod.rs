//! Running calls on a device's own queue and kernels. `docs/devices.md` walks through an example.
//!
//! A device's [`access`](crate::InProcessDevice::access) may return an [`Engine`]. A call in which
//! any rank passes device memory then has three phases:
//!
//! 1. [`Engine::enter`] runs on each caller's thread, and marks when that rank's buffers are ready.
//! 2. [`Engine::launch`] runs once, on any thread, and queues the whole [`Job`].
//! 3. [`Engine::exit`] runs on each caller's thread, and orders that rank's later work after the
//!    job.
//!
//! No thread has to wait for the device, unless the job uses host memory. If all of a call's
//! buffers are in host memory, ruccl calls `enter`, but runs the call on the CPU without `launch`.
//!
//! The engine finds device memory by its [address](Resident::new), or by a
//! [handle](Resident::with_handle) and an offset. `ruccl-cuda` is a large example, with several
//! queues and peer copies.
//!
//! # Element types
//!
//! An engine must be able to copy the [basic types](ElementType::ALL). ruccl presents any other
//! type as a basic one wherever that gives the same result.
//!
//! | The program's type | The engine sees | Folded by |
//! |---|---|---|
//! | `usize`, `isize` | The integer of that size | The engine |
//! | A complex number | Two floats | The engine for sums and means, the host for products |
//! | An 8-bit float | A byte | The host |
//! | A [`Plain`](crate::Plain) struct | Its bytes | The program's own operator, on the host |
//!
//! An engine can opt in to complex products and 8-bit floats with [`Engine::has_fold`], and then
//! sees those types. A struct that is aligned to more than 8 bytes is always copied through the
//! host.
//!
//! # Means
//!
//! The mean of finite floats must be finite. If an element's sum overflows, compute that element
//! again with each source and the divisor multiplied by 2^-32.
//!
//! Algorithms such as the ring pass partial sums between ranks. Their jobs have
//! [`Job::weightings`], which keep those sums in range. The host folds such a mean unless
//! [`Engine::applies_weightings`] returns true.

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

/// A point in a device's queue of work, such as an event. Its type is the engine's choice.
pub type Fence = Arc<dyn Any + Send + Sync>;

/// Runs transfers on a device.
///
/// # Safety
///
/// An implementation must guarantee all of these:
///
/// - When `launch` returns, even with an error, it has finished with every host region, and has
///   left only valid elements there (0 or 1 for `bool`).
/// - When `launch` returns an error, it has finished with the device regions too. When it succeeds,
///   the job finishes before any work that a rank queues after `exit`.
/// - It touches no memory of the callers outside the job's regions, and writes only to outputs.
/// - It does not unwind.
/// - It returns an error for a fence that another type of engine made.
/// - If it ever says that it [moves no data](Self::moves_data), it never touches any region's memory.
pub unsafe trait Engine: Send + Sync + 'static {
    /// Returns a fence after the work that this rank has queued so far, which fills its inputs.
    fn enter(&self) -> Result<Fence>;

    /// Queues `job` behind every member's fence, and returns a fence for its completion.
    ///
    /// # Safety
    ///
    /// Each member's regions were lent for the engine that made its fence, and stay lent until
    /// that member has called `exit`. The transfers lie within the regions and the scratch sizes.
    unsafe fn launch(&self, job: &Job) -> Result<Fence>;

    /// Orders this rank's later work after `done`, the fence that `launch` returned.
    fn exit(&self, done: &Fence) -> Result<()>;

    /// Whether the engine can reduce this type with this operator. The default is true for the
    /// [basic](ElementType::ALL) types, and false for the others.
    ///
    /// If any member's engine returns false, the host does the fold. The engine then only copies
    /// the buffers to the host and back, in transfers that have one source and a basic type.
    fn has_fold(&self, element: ElementType, op: ReduceOp) -> bool {
        let _ = op;
        element.is_basic()
    }

    /// Whether the engine applies a job's [`weightings`](Job::weightings). A mean has weightings
    /// under an algorithm that forwards partial sums, such as the ring. The default is false, and
    /// the host then folds such means.
    fn applies_weightings(&self) -> bool {
        false
    }

    /// Whether its memory holds data, as it does by default. If not, a job has members and no steps.
    fn moves_data(&self) -> bool {
        true
    }

    /// Orders the work that this thread has queued before any work that any thread queues later.
    /// Only a device with a queue for each thread needs this.
    ///
    /// ruccl calls it before it starts a rank's thread, and again on that thread when the closure
    /// returns.
    fn order_threads(&self) -> Result<()> {
        Ok(())
    }
}

/// The buffers and transfers of one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The type of every element.
    pub element: ElementType,
    /// How a transfer with several sources combines them.
    pub op: ReduceOp,
    /// Whether the call is non-blocking, so that the callers do other work while it runs.
    pub background: bool,
    /// The ranks that take part. Transfers name them by their index here.
    pub members: Vec<Member>,
    /// The steps, in order. The transfers of one step may run in any order or all at once, because
    /// none writes what another reads or writes. A transfer's destination may be the same range as
    /// one of its own sources.
    pub steps: Vec<Vec<Transfer>>,
    /// The weighting of each transfer that reads or writes a partial sum of a mean. The key is the
    /// step's index and the transfer's index in that step. The map is empty unless the engine
    /// [applies weightings](Engine::applies_weightings).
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
    /// The fence that this rank's [`Engine::enter`] returned.
    pub entered: Fence,
    /// The rank's input, on the host or its device. In an in-place call it overlaps the output.
    pub input: Region,
    /// The rank's output, on the host or its device. Elements that no transfer writes keep their
    /// values.
    pub output: Region,
    /// The number of scratch elements that the engine must allocate on this rank's device.
    pub scratch_len: usize,
}

/// Folds the sources, element by element and in order, and writes the result to each destination.
///
/// A single source is copied bit for bit. With several sources, floats narrower than `f32` are
/// folded in `f32` and rounded once, and the sum for an integer mean must be exact. The
/// [module](crate::engine) gives the rule for a float mean whose sum overflows.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// The index of the member whose device runs the transfer.
    pub member: usize,
    /// The number of elements, never zero.
    pub len: usize,
    /// The number to divide the result by before rounding. It is 1 unless the transfer completes a
    /// mean. A [weighting](Job::weightings) replaces it.
    pub divisor: usize,
    /// Where it reads.
    pub sources: Vec<Place>,
    /// Where it writes.
    pub destinations: Vec<Place>,
}

/// The first element of a transfer's source or destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The index of the member that owns the memory.
    pub member: usize,
    /// Which of that member's buffers.
    pub area: Area,
    /// The offset in elements.
    pub offset: usize,
}

/// One of the three buffers that a rank has during a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Area {
    /// The rank's input buffer.
    Input,
    /// The rank's output buffer.
    Output,
    /// Working space, whose initial contents are undefined.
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
