//! Handing borrowed buffers to a back end, for exactly as long as it uses them.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use super::context::Context;
use super::span::Span;
use crate::backend::{
    Backend, Call, Direction, Dropped, Form, Loans, Message, Operation, Operator, Outcome,
    Participant, Pending, PhasedReduction, Site, abort_on_unwind,
};
use crate::{
    Buffer, BufferMut, Collective, CollectiveStats, Element, Error, ErrorKind, InProcessDevice,
    Result,
};

/// The parts of a communicator that a call uses.
pub(super) struct Link<'a, D> {
    pub(super) backend: &'a dyn Backend,
    pub(super) device: &'a D,
    pub(super) context: &'a Context,
}

impl<'a, D: InProcessDevice> Link<'a, D> {
    #[inline]
    pub(super) fn participant(&self) -> Participant<'a, D> {
        Participant {
            rank: self.backend.rank(),
            ranks: self.backend.members().len(),
            device: self.device,
        }
    }

    #[inline]
    pub(super) fn meet(self, form: Form<'_>) -> Result<CollectiveStats> {
        self.lend_and_run(form, |_, _, _| ())
    }

    pub(super) fn meet_or_refuse(
        self,
        form: Form<'_>,
        refusal: Option<Error>,
    ) -> Result<CollectiveStats> {
        self.lend_and_run(form, |_, call, _| call.refusal = refusal)
    }

    /// Runs `regroup`, in which the back end makes a new group, as the call named `method`.
    #[track_caller]
    pub(super) fn regroup<T>(
        &self,
        method: &'static str,
        regroup: impl FnOnce(Form<'static>) -> Result<T>,
    ) -> Result<T> {
        let mut call = Call::new(Form::new(method, Operation::Split));
        self.context.stamp(&mut call.form);
        Span::of_call(self.backend, &call).around(|| regroup(call.form))
    }

    /// [`Communicator::split`](crate::Communicator::split).
    #[track_caller]
    pub(super) fn split(&self, color: usize, key: usize) -> Result<Arc<dyn Backend>> {
        let group = self.regroup("split", |form| self.backend.split(form, Some(color), key))?;
        group.ok_or_else(|| Error::new(ErrorKind::Unsupported, "the back end made no group"))
    }

    #[inline(always)]
    pub(super) fn in_place<B: BufferMut<D> + ?Sized>(
        self,
        form: Form<'_>,
        buffer: &'a mut B,
    ) -> Result<CollectiveStats> {
        self.lend_and_run(
            form,
            #[inline(always)]
            |loans, call, participant| loans.in_place(call, participant, buffer),
        )
    }

    #[inline(always)]
    pub(super) fn out_of_place<I: Buffer<D> + ?Sized>(
        self,
        form: Form<'_>,
        input: &'a I,
        output: &'a mut (impl BufferMut<D, Element = I::Element> + ?Sized),
    ) -> Result<CollectiveStats> {
        self.lend_and_run(
            form,
            #[inline(always)]
            |loans, call, participant| loans.out_of_place(call, participant, input, output),
        )
    }

    /// [`in_place`](Self::in_place), for a reduction that this thread folds.
    pub(super) fn fold_in_place(
        self,
        form: Form<'_>,
        buffer: &'a mut (impl BufferMut<D> + ?Sized),
        operator: Operator<'_>,
    ) -> Result<CollectiveStats> {
        let (mut call, mut loans) = (Call::new(form), Loans::default());
        loans.in_place(&mut call, self.participant(), buffer);
        fold_between_calls((self.backend, self.context), call, loans, operator)
    }

    /// [`out_of_place`](Self::out_of_place), for a reduction that this thread folds.
    pub(super) fn fold_out_of_place<I: Buffer<D> + ?Sized>(
        self,
        form: Form<'_>,
        input: &'a I,
        output: &'a mut (impl BufferMut<D, Element = I::Element> + ?Sized),
        operator: Operator<'_>,
    ) -> Result<CollectiveStats> {
        let (mut call, mut loans) = (Call::new(form), Loans::default());
        loans.out_of_place(&mut call, self.participant(), input, output);
        fold_between_calls((self.backend, self.context), call, loans, operator)
    }

    #[inline]
    #[track_caller]
    pub(super) fn send(
        &self,
        input: &'a (impl Buffer<D> + ?Sized),
        peer: usize,
        tag: u32,
    ) -> Lent<'a> {
        let mut loans = Loans::default();
        Lent(loans.send(self.participant(), input, peer, tag), loans)
    }

    #[inline]
    #[track_caller]
    pub(super) fn recv(
        &self,
        output: &'a mut (impl BufferMut<D> + ?Sized),
        peer: Option<usize>,
        tag: u32,
    ) -> Lent<'a> {
        let mut loans = Loans::default();
        Lent(loans.recv(self.participant(), output, peer, tag), loans)
    }

    #[track_caller]
    pub(super) fn probe<T: Element>(&self, peer: Option<usize>, tag: u32) -> Lent<'a> {
        Lent(Message::probe::<T>(peer, tag, self.participant().ranks), Loans::default())
    }

    /// Fails unless the back end supports wildcards. One that does not would treat them as tag 0
    /// and an exact length.
    pub(super) fn check_wildcards(&self) -> Result<()> {
        let problem = "this back end cannot match any tag, or receive a shorter message";
        self.backend
            .has_wildcards()
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, problem))
    }

    /// Posts every message, and then waits for them all. Returns the last message's outcome, with
    /// the traffic of all.
    #[inline]
    pub(super) fn exchange(
        &self,
        mut messages: impl AsMut<[Lent<'a>]> + IntoIterator<Item = Lent<'a>>,
    ) -> Result<Outcome> {
        if !self.context.is_empty() {
            messages.as_mut().iter_mut().for_each(|lent| self.context.stamp_message(&mut lent.0));
        }
        match exchange_simple(self.backend, messages.as_mut()) {
            Some(result) => result,
            None => self.post_and_wait(messages),
        }
    }

    /// The `messages` have their context already.
    #[inline(never)]
    fn post_and_wait(&self, messages: impl IntoIterator<Item = Lent<'a>>) -> Result<Outcome> {
        let post = |Lent(message, loans)| {
            // SAFETY: the loans made the message, and it is finished or dropped in this function.
            unsafe {
                InFlight::new(
                    (self.backend, &Context::default()),
                    Start::Message(message),
                    loans,
                    self.backend,
                )
            }
        };
        let mut in_flight: SmallVec<[_; 8]> = messages.into_iter().map(post).collect();
        // They stay in the vector, whose destructor reaches them all even if one of theirs panics.
        let mut total = Ok(Outcome::default());
        for message in &mut in_flight {
            // The first error stands for them all.
            let ended = message.wait(total.is_err().then(Dropped::default));
            total = total.and_then(|total| {
                let mut outcome = ended?;
                outcome.stats.include(&total.stats);
                Ok(outcome)
            });
        }
        total
    }

    /// `call` must have been made by `loans`.
    #[inline(always)]
    fn run(self, call: &Call<'_>, loans: Loans<'a>) -> Result<CollectiveStats> {
        Span::of_call(self.backend, call).around(
            #[inline(always)]
            || {
                // SAFETY: the loans that made the call are alive until after it returns.
                let stats = abort_on_unwind(call.lends(), || unsafe { self.backend.run(call) })?;
                settle(self.backend, loans)?;
                Ok(stats)
            },
        )
    }

    /// Runs the call that `lend` makes of `form`.
    #[inline(always)]
    fn lend_and_run(
        self,
        form: Form<'_>,
        lend: impl FnOnce(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>),
    ) -> Result<CollectiveStats> {
        // Most checks of a known form fold away, as long as the back end is asked first, and its panic
        // has no form to drop.
        let form = ManuallyDrop::new(form);
        let (participant, mut loans) = (self.participant(), Loans::default());
        let mut call = Call::new(ManuallyDrop::into_inner(form));
        lend(&mut loans, &mut call, participant);
        let is_bare = call.is_bare() && self.context.is_empty();
        if !is_bare {
            complete((self.backend, self.context), &mut call);
        }
        let result = self.run(&call, loans);
        if is_bare {
            std::mem::forget(call);
        }
        result
    }
}

/// Adds the handle's context to `call`.
#[inline(never)]
fn complete((backend, context): (&dyn Backend, &Context), call: &mut Call<'_>) {
    context.stamp(&mut call.form);
    if call.refusal.is_some() {
        call.explain_root(backend.members());
    }
}

/// Has the back end run `messages` in one call, if they are simple and it can.
#[inline]
fn exchange_simple(backend: &dyn Backend, messages: &[Lent<'_>]) -> Option<Result<Outcome>> {
    const MOST: usize = 8;
    let is_simple = |Lent(message, loans): &Lent<'_>| message.is_simple() && loans.is_settled();
    if messages.len() > MOST || Span::is_wanted() || !messages.iter().all(is_simple) {
        return None;
    }
    let mut simple = [messages.first()?.message(); MOST];
    simple.iter_mut().zip(messages).for_each(|(place, lent)| *place = lent.message());
    // SAFETY: the loans that made them are alive until after it returns.
    abort_on_unwind(true, || unsafe { backend.exchange(&simple[..messages.len()]) })
}

/// Runs the reduction `whole`, which `loans` made, with the fold on this thread.
fn fold_between_calls(
    (backend, context): (&dyn Backend, &Context),
    mut whole: Call<'_>,
    loans: Loans<'_>,
    mut operator: Operator<'_>,
) -> Result<CollectiveStats> {
    whole.explain_root(backend.members());
    let run = |mut call: Call<'_>| {
        context.stamp(&mut call.form);
        // SAFETY: each call's regions are the loans' or the reduction's, which both outlive it.
        let run = || abort_on_unwind(call.lends(), || unsafe { backend.run(&call) });
        Span::of_call(backend, &call).around(run)
    };
    let mut reduction =
        PhasedReduction::new(whole, &operator, backend.rank(), backend.members().len());
    let exchange = run(reduction.exchange())?;
    reduction.fold(&mut operator);
    let delivery = run(reduction.deliver())?;
    settle(backend, loans)?;
    Ok(PhasedReduction::stats(&exchange, delivery))
}

#[inline]
fn settle(backend: &dyn Backend, loans: Loans<'_>) -> Result<()> {
    loans.settle().map_err(|error| {
        let rank = backend.members()[backend.rank()];
        let error = error.context(format!("rank {rank}, storing a result")).with_ranks([rank]);
        backend.device_failed(&error);
        error
    })
}

/// A message, and the loans that made it.
pub(super) struct Lent<'a>(Message, Loans<'a>);

impl Lent<'_> {
    /// Changes how the message is matched or described, and not what it lends.
    pub(super) fn map(self, change: impl FnOnce(Message) -> Message) -> Self {
        Self(change(self.0), self.1)
    }

    pub(super) fn message(&self) -> &Message {
        &self.0
    }
}

/// The collective or message that a non-blocking call starts.
pub(super) enum Start {
    Collective(Call<'static>),
    Message(Message),
    /// A call that the back end must not see.
    Refused(Error),
}

impl Start {
    /// Whether the call writes a result on `rank`.
    pub(super) fn has_result(&self, rank: usize) -> bool {
        match self {
            Self::Collective(call) => {
                !call.output.is_empty()
                    && call.form.collective() != Some(Collective::Broadcast { root: rank })
            }
            Self::Message(it) => it.direction == Direction::Recv && !it.region.is_empty(),
            Self::Refused(_) => false,
        }
    }
}

/// A started call or message, with the loans that it uses. Dropping it waits.
pub(super) struct InFlight<'a> {
    pending: Option<Box<dyn Pending>>,
    is_lending: bool,
    /// The call site, if this is a receive.
    receive: Option<Site>,
    /// Whether it is a receive whose message nobody is going to see.
    loses_message: bool,
    loans: Loans<'a>,
    backend: &'a dyn Backend,
    span: Span,
}

impl<'a> InFlight<'a> {
    /// Starts `start` on `backend`. If the result cannot be stored later, `kept` is told.
    ///
    /// # Safety
    ///
    /// `loans` made `start` for `backend`. The result is finished or dropped within `'a`, or else all
    /// that it borrows is leaked with it.
    pub(super) unsafe fn new(
        (backend, context): (&dyn Backend, &Context),
        mut start: Start,
        loans: Loans<'a>,
        kept: &'a dyn Backend,
    ) -> Self {
        let mut receive = None;
        match &mut start {
            Start::Collective(call) if call.refusal.is_none() && context.is_empty() => {}
            Start::Collective(call) => complete((backend, context), call),
            Start::Message(message) => {
                context.stamp_message(message);
                if message.refusal.is_some() {
                    message.explain_peer(backend.members());
                }
                receive = (message.direction == Direction::Recv).then_some(message.site);
            }
            Start::Refused(_) => {}
        }
        let (is_lending, span) = match &start {
            Start::Collective(call) => (call.lends(), Span::of_call(backend, call)),
            Start::Message(it) => (!it.region.is_empty(), Span::of_message(backend, it)),
            Start::Refused(_) => (false, Span::default()),
        };
        // SAFETY: the result keeps the loans until its wait has returned, which is within `'a`.
        let pending = abort_on_unwind(is_lending, || unsafe {
            match start {
                Start::Collective(call) => backend.start(call),
                Start::Message(message) => backend.post(message),
                Start::Refused(error) => Box::new(Err(error)),
            }
        });
        Self {
            pending: Some(pending),
            is_lending,
            receive,
            loses_message: false,
            loans,
            backend: kept,
            span,
        }
    }

    /// Returns the back end's request. Its methods may unwind, since the call is still waited for
    /// after a panic.
    pub(super) fn pending(&mut self) -> &mut dyn Pending {
        self.pending.as_deref_mut().expect("it is taken only to finish")
    }

    pub(super) fn finish(mut self, dropped: Option<Dropped>) -> Result<Outcome> {
        self.wait(dropped)
    }

    /// If it is a receive, has the back end put its message back. Returns whether it did.
    pub(super) fn give_back(&mut self) -> bool {
        let is_given_back = self.receive.is_some() && self.pending().give_back();
        self.loses_message = self.receive.is_some() && !is_given_back;
        is_given_back
    }

    /// Ends a message that was withdrawn or given back, without writing anything back.
    pub(super) fn discard(mut self) {
        let _ = self.wait_for_backend(None);
    }

    fn wait_for_backend(&mut self, dropped: Option<Dropped>) -> Option<Result<Outcome>> {
        let pending = self.pending.take()?;
        Some(abort_on_unwind(self.is_lending, || match dropped {
            Some(dropped) => pending.wait_dropped(dropped),
            None => pending.wait(),
        }))
    }

    fn wait(&mut self, dropped: Option<Dropped>) -> Result<Outcome> {
        // The span is taken, so that if its subscriber panics, the destructor waits without it.
        std::mem::take(&mut self.span).around(|| {
            let Some(outcome) = self.wait_for_backend(dropped).transpose()? else {
                return Ok(Outcome::default());
            };
            if let Some(site) = self.receive.filter(|_| self.loses_message) {
                let reason = "the future of this receive was dropped, and the back end could not put its message back";
                self.backend.abort(reason, site);
            }
            settle(self.backend, std::mem::take(&mut self.loans))?;
            Ok(outcome)
        })
    }
}

impl Drop for InFlight<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.pending.is_some() {
            // The back end is told that nobody will see this error.
            let _ = self.wait(Some(Dropped { loses_error: true, loses_result: false }));
        }
    }
}
