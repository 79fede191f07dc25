//! The call on flat buffers that a call on tensors comes down to.

use ruccl_core::{
    Buffer, BufferMut, Comm, Communicator, Error, InProcessDevice, Loan, LoanMut, ReduceOp,
    Request, Result,
};

/// One call on a communicator, which an adapter makes once it knows the type of the elements.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a>(pub(crate) Flat<'a>);

/// Counts are in elements, and are absent where shares are even.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flat<'a> {
    Barrier,
    Broadcast { root: usize },
    AllReduce { op: ReduceOp },
    AllReduceInto { op: ReduceOp },
    AllGather { counts: Option<&'a [usize]> },
    ReduceScatter { op: ReduceOp, counts: Option<&'a [usize]> },
    AllToAll { counts: Option<[&'a [usize]; 2]> },
    CheckReplicated,
    Send { peer: usize, tag: u32 },
    Recv { peer: usize, tag: u32 },
}

impl Step<'_> {
    /// Makes the call, with whichever of the two buffers it takes.
    pub fn run<D: InProcessDevice, I: Buffer<D> + ?Sized>(
        self,
        comm: &Comm<D>,
        input: &I,
        output: &mut (impl BufferMut<D, Element = I::Element> + ?Sized),
    ) -> Result<()> {
        match self.0 {
            Flat::Barrier => comm.barrier(),
            Flat::Broadcast { root } => comm.broadcast(output, root),
            Flat::AllReduce { op } => comm.all_reduce(output, op),
            Flat::AllReduceInto { op } => comm.all_reduce_into(input, output, op),
            Flat::AllGather { counts: None } => comm.all_gather(input, output),
            Flat::AllGather { counts: Some(counts) } => comm.all_gather_v(input, output, counts),
            Flat::ReduceScatter { op, counts: None } => comm.reduce_scatter(input, output, op),
            Flat::ReduceScatter { op, counts: Some(counts) } => {
                comm.reduce_scatter_v(input, output, counts, op)
            }
            Flat::AllToAll { counts: None } => comm.all_to_all(input, output),
            Flat::AllToAll { counts: Some([send, recv]) } => {
                comm.all_to_all_v(input, output, send, recv)
            }
            Flat::CheckReplicated => return comm.check_replicated(input),
            Flat::Send { peer, tag } => comm.send(input, peer, tag),
            Flat::Recv { peer, tag } => comm.recv(output, peer, tag),
        }
        .map(drop)
    }

    /// Starts the call, and gives `output` back when it has ended. Each buffer comes with its length.
    /// One whose length is given as 0 is not lent, since some devices cannot allocate nothing.
    pub fn start<D: InProcessDevice, B: BufferMut<D> + Send + 'static>(
        self,
        comm: &Comm<D>,
        input: (B, usize),
        output: (B, usize),
    ) -> Request<'static, B> {
        let [input, output] = [input, output].map(|(buffer, len)| Owned { buffer, len });
        let calls = comm.nonblocking();
        let in_place = |request: Request<'static, Owned<B>>| request.map(|it| it.buffer);
        match self.0 {
            Flat::Barrier | Flat::CheckReplicated | Flat::AllReduceInto { .. } => {
                unreachable!("only blocking calls have this step")
            }
            Flat::Broadcast { root } => return in_place(calls.broadcast(output, root)),
            Flat::AllReduce { op } => return in_place(calls.all_reduce(output, op)),
            Flat::Send { peer, tag } => return calls.send(input, peer, tag).map(|_| output.buffer),
            Flat::Recv { peer, tag } => return in_place(calls.recv(output, peer, tag)),
            Flat::AllGather { counts: None } => calls.all_gather(input, output),
            Flat::AllGather { counts: Some(counts) } => calls.all_gather_v(input, output, counts),
            Flat::ReduceScatter { op, counts: None } => calls.reduce_scatter(input, output, op),
            Flat::ReduceScatter { op, counts: Some(counts) } => {
                calls.reduce_scatter_v(input, output, counts, op)
            }
            Flat::AllToAll { counts: None } => calls.all_to_all(input, output),
            Flat::AllToAll { counts: Some([send, recv]) } => {
                calls.all_to_all_v(input, output, send, recv)
            }
        }
        .map(|(_, output)| output.buffer)
    }
}

struct Owned<B> {
    buffer: B,
    len: usize,
}

impl<D: InProcessDevice, B: Buffer<D>> Buffer<D> for Owned<B> {
    type Element = B::Element;

    fn lend<'a>(&'a self, device: &'a D) -> Result<Loan<'a, B::Element>> {
        if self.len == 0 { Ok(Loan::host(&[])) } else { self.buffer.lend(device) }
    }
}

impl<D: InProcessDevice, B: BufferMut<D>> BufferMut<D> for Owned<B> {
    fn lend_mut<'a>(&'a mut self, device: &'a D) -> Result<LoanMut<'a, B::Element>> {
        if self.len == 0 { Ok(LoanMut::host(&mut [])) } else { self.buffer.lend_mut(device) }
    }

    fn owns_elements(&self) -> bool {
        true
    }
}

/// Stands in for the buffers of a rank that cannot make its call. The call then fails on all its ranks.
pub(crate) struct Refused(pub(crate) Error);

impl Refused {
    /// Meets whatever collective the other ranks of `comm` make, and returns the error that all get.
    pub(crate) fn meet(mut self, comm: &Comm<impl InProcessDevice>) -> Error {
        comm.all_reduce(&mut self, ReduceOp::Sum).err().unwrap_or(self.0)
    }
}

impl<D: InProcessDevice> Buffer<D> for Refused {
    type Element = u8;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, u8>> {
        Err(self.0.clone())
    }
}

impl<D: InProcessDevice> BufferMut<D> for Refused {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, u8>> {
        Err(self.0.clone())
    }
}

/// Meets the other ranks, and fails on all if `own` is an error on any.
pub(crate) fn all_or_none<T>(comm: &Comm<impl InProcessDevice>, own: Result<T>) -> Result<T> {
    match own {
        Ok(value) => comm.barrier().map(|_| value),
        Err(error) => Err(Refused(error).meet(comm)),
    }
}
