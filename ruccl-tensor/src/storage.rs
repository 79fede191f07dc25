//! How a framework lends its elements to a communicator.

use std::ops::Range;

use ruccl_core::{Buffer, BufferMut, Communicator, ReduceOp, Result};

/// A tensor's flat storage, whose elements a communicator can use in place.
///
/// `A` is any type of the adapter's own, which lets it implement this for its framework's types.
pub trait Storage<A>: Sized {
    /// Runs `step` on these ranges of two storages of one type.
    fn lend(
        comm: &impl Communicator,
        step: Step<'_>,
        input: (&Self, Range<usize>),
        output: (&mut Self, Range<usize>),
    ) -> Result<()>;

    /// At least `len` zeros of this one's type, on its device.
    fn new_zeros(&self, len: usize) -> Result<Self>;

    /// Copies `runs` to a storage of the same type.
    fn copy_runs(&self, to: &mut Self, runs: Runs) -> Result<()>;
}

/// Evenly spaced runs of elements to copy. Each pair is for the source and the destination.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    /// How many there are.
    pub count: usize,
    /// The length of each.
    pub len: usize,
    /// Where the first starts.
    pub starts: [usize; 2],
    /// The distance from the start of one to that of the next.
    pub strides: [usize; 2],
}

/// One call on a communicator. Counts are in elements, and are absent where shares are even.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the method of its name")]
pub enum Step<'a> {
    Broadcast { root: usize },
    AllReduce { op: ReduceOp },
    AllGather { counts: Option<&'a [usize]> },
    ReduceScatter { op: ReduceOp, counts: Option<&'a [usize]> },
    AllToAll { counts: Option<[&'a [usize]; 2]> },
    CheckReplicated,
    Send { peer: usize, tag: u32 },
    Recv { peer: usize, tag: u32 },
}

impl Step<'_> {
    /// Makes the call, with whichever of the two buffers it takes.
    pub fn run<C: Communicator, I: Buffer<C::Device> + ?Sized>(
        self,
        comm: &C,
        input: &I,
        output: &mut (impl BufferMut<C::Device, Element = I::Element> + ?Sized),
    ) -> Result<()> {
        match self {
            Self::Broadcast { root } => comm.broadcast(output, root),
            Self::AllReduce { op } => comm.all_reduce_into(input, output, op),
            Self::AllGather { counts: None } => comm.all_gather(input, output),
            Self::AllGather { counts: Some(counts) } => comm.all_gather_v(input, output, counts),
            Self::ReduceScatter { op, counts: None } => comm.reduce_scatter(input, output, op),
            Self::ReduceScatter { op, counts: Some(counts) } => {
                comm.reduce_scatter_v(input, output, counts, op)
            }
            Self::AllToAll { counts: None } => comm.all_to_all(input, output),
            Self::AllToAll { counts: Some([send, recv]) } => {
                comm.all_to_all_v(input, output, send, recv)
            }
            Self::CheckReplicated => return comm.check_replicated(input),
            Self::Send { peer, tag } => comm.send(input, peer, tag),
            Self::Recv { peer, tag } => comm.recv(output, peer, tag),
        }
        .map(drop)
    }
}
