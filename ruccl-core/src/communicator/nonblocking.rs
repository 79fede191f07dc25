//! The non-blocking forms of the calls.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, PoisonError};

use super::dispatch::Start;
use super::request::{Detach, StartedCall, finish_in_background};
#[cfg(doc)]
use crate::Communicator;
use crate::backend::{Call, Form, Loans, Message, Operation, Outcome, Participant, Site};
use crate::{
    Buffer, BufferMut, Collective, Comm, Error, InProcessDevice, ReduceOp, Request, Result, Status,
};

/// The non-blocking calls of a communicator. Each starts a call and returns a [`Request`].
///
/// Each call takes its buffers by value, and [`Request::wait`] gives them back. With
/// [`Communicator::nonblocking`] the buffers must be owned, and a request can be stored anywhere.
/// In a [`Communicator::scope`] they may be references that live for `'a`.
///
/// ```
/// # use ruccl_core::{Communicator, ReduceOp, Result};
/// # fn step(comm: &impl Communicator) -> Result<()> {
/// let request = comm.nonblocking().all_reduce(vec![1.0f32; 1024], ReduceOp::Sum);
/// // ... compute ...
/// let (sums, _stats) = request.wait()?;
/// # Ok(()) }
/// ```
///
/// A collective takes its place in the group's order when it starts, and may match a blocking call
/// on another rank.
///
/// Calls advance while the rank computes. In a `World`, ranks that are waiting do the work, along
/// with one background thread that starts on first use.
pub struct Nonblocking<'a, D> {
    comm: Comm<D>,
    // The mutex also makes `'a` invariant, so that it cannot shrink to admit a shorter borrow.
    scope: Option<Mutex<Vec<Arc<dyn StartedCall<'a> + 'a>>>>,
    detach: Option<Detach<'a>>,
}

impl<D: InProcessDevice> Nonblocking<'static, D> {
    pub(super) fn unscoped(comm: Comm<D>) -> Self {
        Self { comm, scope: None, detach: Some(finish_in_background) }
    }
}

impl<D> Nonblocking<'_, D> {
    /// Waits for every call of the scope, and returns the first error. `is_reported` says whether
    /// the program will see that error, which it will not if the scope has already failed.
    fn finish(&mut self, is_reported: bool) -> Result<()> {
        let Some(calls) = &mut self.scope else { return Ok(()) };
        let calls = calls.get_mut().unwrap_or_else(PoisonError::into_inner);
        // All stay listed until all have ended, in case a buffer's own code panics.
        let mut result = Ok(());
        for call in calls.iter() {
            let is_held = Arc::strong_count(call) > 1;
            let finished = call.lock().finish(is_held, is_reported && result.is_ok());
            result = result.and(finished);
        }
        calls.clear();
        result
    }
}

impl<D> Drop for Nonblocking<'_, D> {
    fn drop(&mut self) {
        // Calls remain only during a panic, which matters more than their errors. A second panic
        // here aborts the process, so no call outlives the borrows of its scope.
        let _ = self.finish(false);
    }
}

// The compiler quotes the line of a bound that a borrow fails, so the commonest carry advice.
impl<'a, D: InProcessDevice> Nonblocking<'a, D> {
    pub(super) fn scoped<R, E: From<Error>>(
        comm: Comm<D>,
        body: impl FnOnce(&Self) -> Result<R, E>,
    ) -> Result<R, E> {
        let mut scope = Self { comm, scope: Some(Mutex::default()), detach: None };
        let result = body(&scope);
        let finished = scope.finish(result.is_ok());
        result.and_then(|value| Ok(finished.map(|()| value)?))
    }

    fn start<B: Send + 'a>(
        &self,
        buffers: B,
        lend: impl FnOnce(&mut Loans<'a>, Participant<'a, D>, &'a mut B) -> (Start, bool),
    ) -> Request<'a, B> {
        self.start_with((buffers, |_, _| ()), lend)
    }

    fn start_with<B: Send + 'a>(
        &self,
        buffers: (B, fn(&mut B, &Outcome)),
        lend: impl FnOnce(&mut Loans<'a>, Participant<'a, D>, &'a mut B) -> (Start, bool),
    ) -> Request<'a, B> {
        // SAFETY: without a scope `'a` is `'static`. A scope is owned by `scoped`, which runs
        // within `'a` and finishes every call. The closures of this file return what the loans make.
        let (request, call) = unsafe { Request::start(&self.comm, self.detach, buffers, lend) };
        if let Some(calls) = &self.scope {
            let mut calls = calls.lock().unwrap_or_else(PoisonError::into_inner);
            calls.push(call);
            // Pruning only when the list is about to grow keeps this constant on average.
            if calls.len() == calls.capacity() {
                let ended = Vec::from_iter(calls.extract_if(.., |call| is_finished(call)));
                let live = calls.len();
                calls.reserve(live);
                // The destructors of buffers are the user's code, and must not run under the lock.
                drop((calls, ended));
            }
        }
        request
    }

    fn in_place<B: BufferMut<D> + Send + 'a>(&self, form: Form<'_>, buffer: B) -> Request<'a, B> {
        self.start(buffer, |loans, participant, buffer| {
            let (mut call, is_owned) = (Call::new(form.into_owned()), B::owns_elements(buffer));
            loans.in_place(&mut call, participant, buffer);
            (Start::Collective(call), is_owned)
        })
    }

    fn out_of_place<I, O>(&self, form: Form<'_>, input: I, output: O) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.start((input, output), |loans, participant, (input, output)| {
            let (mut call, is_owned) = (Call::new(form.into_owned()), O::owns_elements(output));
            loans.out_of_place(&mut call, participant, input, output);
            (Start::Collective(call), is_owned)
        })
    }

    /// Starts [`Communicator::barrier`].
    #[track_caller]
    pub fn barrier(&self) -> Request<'a, ()> {
        let call = Call::new(Form::new("barrier", Operation::Barrier));
        self.start((), |_, _, ()| (Start::Collective(call), false))
    }

    /// Starts [`Communicator::send`]. To read the input during the send, pass a shared reference or
    /// an `Arc`.
    #[track_caller]
    pub fn send<I>(&self, input: I, peer: usize, tag: u32) -> Request<'a, I>
    where
        I: Buffer<D> + Send + 'a, // to lend a reference, start this in `Communicator::scope`
    {
        let site = Location::caller();
        self.start(input, |loans, participant, input| {
            (background(loans.send(participant, input, peer, tag), site), false)
        })
    }

    /// Starts [`Communicator::recv`].
    #[track_caller]
    pub fn recv<O>(&self, output: O, peer: usize, tag: u32) -> Request<'a, O>
    where
        O: BufferMut<D> + Send + 'a, // to lend a reference, start this in `Communicator::scope`
    {
        let site = Location::caller();
        self.start(output, |loans, participant, output| {
            let is_owned = O::owns_elements(output);
            (background(loans.recv(participant, output, Some(peer), tag), site), is_owned)
        })
    }

    /// Starts [`Communicator::recv_up_to`]. The request gives back the buffer and its [`Status`].
    ///
    /// In a `World`, once all other members are gone, [`Request::test`] returns true for a receive
    /// from any sender, even though this rank could still send to itself.
    #[track_caller]
    pub fn recv_up_to<O>(
        &self,
        output: O,
        peer: Option<usize>,
        tag: Option<u32>,
    ) -> Request<'a, (O, Status)>
    where
        O: BufferMut<D> + Send + 'a, // to lend a reference, start this in `Communicator::scope`
    {
        let site = Location::caller();
        let complete =
            |(_, status): &mut (O, Status), outcome: &Outcome| *status = Status::new(outcome, None);
        self.start_with(
            ((output, Status::default()), complete),
            |loans, participant, (output, _)| {
                if let Err(error) = self.comm.link().check_wildcards() {
                    return (Start::Refused(error), false);
                }
                let is_owned = O::owns_elements(output);
                (background(loans.recv(participant, output, peer, 0).up_to(tag), site), is_owned)
            },
        )
    }

    /// Starts [`Communicator::broadcast`].
    #[track_caller]
    pub fn broadcast<B>(&self, buffer: B, root: usize) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a, // to lend a reference, start this in `Communicator::scope`
    {
        self.in_place(Form::new("broadcast", Collective::Broadcast { root }), buffer)
    }

    /// Starts [`Communicator::reduce_in_place`].
    #[track_caller]
    pub fn reduce_in_place<B>(&self, buffer: B, op: ReduceOp, root: usize) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a,
    {
        self.in_place(Form::new("reduce_in_place", Collective::Reduce { root }).op(op), buffer)
    }

    /// Starts [`Communicator::all_reduce`].
    #[track_caller]
    pub fn all_reduce<B>(&self, buffer: B, op: ReduceOp) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a, // to lend a reference, start this in `Communicator::scope`
    {
        self.in_place(Form::new("all_reduce", Collective::AllReduce).op(op), buffer)
    }

    /// Starts [`Communicator::scan`].
    #[track_caller]
    pub fn scan<B>(&self, buffer: B, op: ReduceOp) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a,
    {
        self.in_place(Form::new("scan", Collective::Scan).op(op), buffer)
    }

    /// Starts [`Communicator::all_gather_in_place`].
    #[track_caller]
    pub fn all_gather_in_place<B>(&self, buffer: B) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a,
    {
        self.in_place(Form::new("all_gather_in_place", Collective::AllGather), buffer)
    }

    /// Starts [`Communicator::reduce_scatter_in_place`].
    #[track_caller]
    pub fn reduce_scatter_in_place<B>(&self, buffer: B, op: ReduceOp) -> Request<'a, B>
    where
        B: BufferMut<D> + Send + 'a,
    {
        self.in_place(
            Form::new("reduce_scatter_in_place", Collective::ReduceScatter).op(op),
            buffer,
        )
    }

    /// Starts [`Communicator::reduce`].
    #[track_caller]
    pub fn reduce<I, O>(
        &self,
        input: I,
        output: O,
        op: ReduceOp,
        root: usize,
    ) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("reduce", Collective::Reduce { root }).op(op), input, output)
    }

    /// Starts [`Communicator::all_reduce_into`].
    #[track_caller]
    pub fn all_reduce_into<I, O>(&self, input: I, output: O, op: ReduceOp) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("all_reduce_into", Collective::AllReduce).op(op), input, output)
    }

    /// Starts [`Communicator::scan_into`].
    #[track_caller]
    pub fn scan_into<I, O>(&self, input: I, output: O, op: ReduceOp) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("scan_into", Collective::Scan).op(op), input, output)
    }

    /// Starts [`Communicator::gather`].
    #[track_caller]
    pub fn gather<I, O>(&self, input: I, output: O, root: usize) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("gather", Collective::Gather { root }), input, output)
    }

    /// Starts [`Communicator::scatter`].
    #[track_caller]
    pub fn scatter<I, O>(&self, input: I, output: O, root: usize) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("scatter", Collective::Scatter { root }), input, output)
    }

    /// Starts [`Communicator::all_gather`].
    #[track_caller]
    pub fn all_gather<I, O>(&self, input: I, output: O) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("all_gather", Collective::AllGather), input, output)
    }

    /// Starts [`Communicator::reduce_scatter`].
    #[track_caller]
    pub fn reduce_scatter<I, O>(&self, input: I, output: O, op: ReduceOp) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("reduce_scatter", Collective::ReduceScatter).op(op),
            input,
            output,
        )
    }

    /// Starts [`Communicator::all_to_all`].
    #[track_caller]
    pub fn all_to_all<I, O>(&self, input: I, output: O) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("all_to_all", Collective::AllToAll), input, output)
    }

    /// Starts [`Communicator::gather_v`].
    #[track_caller]
    pub fn gather_v<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("gather_v", Collective::Gather { root }).counts(counts),
            input,
            output,
        )
    }

    /// Starts [`Communicator::scatter_v`].
    #[track_caller]
    pub fn scatter_v<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("scatter_v", Collective::Scatter { root }).counts(counts),
            input,
            output,
        )
    }

    /// Starts [`Communicator::all_gather_v`].
    #[track_caller]
    pub fn all_gather_v<I, O>(&self, input: I, output: O, counts: &[usize]) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("all_gather_v", Collective::AllGather).counts(counts),
            input,
            output,
        )
    }

    /// Starts [`Communicator::reduce_scatter_v`].
    #[track_caller]
    pub fn reduce_scatter_v<I, O>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("reduce_scatter_v", Collective::ReduceScatter).counts(counts).op(op),
            input,
            output,
        )
    }

    /// Starts [`Communicator::all_to_all_v`].
    #[track_caller]
    pub fn all_to_all_v<I, O>(
        &self,
        input: I,
        output: O,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(
            Form::new("all_to_all_v", Collective::AllToAll).pairwise(send_counts, recv_counts),
            input,
            output,
        )
    }

    /// Starts [`Communicator::custom`].
    #[track_caller]
    pub fn custom<I, O>(&self, input: I, output: O, plan: &str, op: ReduceOp) -> Request<'a, (I, O)>
    where
        I: Buffer<D> + Send + 'a,
        O: BufferMut<D, Element = I::Element> + Send + 'a,
    {
        self.out_of_place(Form::new("custom", Operation::Custom(plan.into())).op(op), input, output)
    }
}

/// Whether a scope has nothing left to do for `call`. One that has succeeded, and whose request has
/// been dropped, is finished here, so that its buffers can be freed.
fn is_finished<'a>(call: &Arc<dyn StartedCall<'a> + 'a>) -> bool {
    call.is_settled()
        || Arc::strong_count(call) == 1
            && call.has_succeeded()
            && call.lock().finish(false, false).is_ok()
}

fn background(mut message: Message, site: Site) -> Start {
    (message.background, message.site) = (true, site);
    Start::Message(message)
}

impl<D> fmt::Debug for Nonblocking<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nonblocking").field(&self.comm).finish()
    }
}

// The device is never pinned.
impl<D> Unpin for Nonblocking<'_, D> {}
