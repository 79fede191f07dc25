//! Handing borrowed buffers to a back end, for exactly as long as it uses them.

use crate::backend::{Backend, Call, Form, Loans, Message, Outcome, Pending, Seat};
use crate::{Buffer, BufferMut, CollectiveStats, Communicator, InProcessDevice, Result};

/// What a call needs of its communicator.
pub(super) struct Link<'a, D> {
    pub(super) backend: &'a dyn Backend,
    pub(super) device: &'a D,
}

impl<'a, D: InProcessDevice> Link<'a, D> {
    #[inline]
    pub(super) fn of(comm: &'a impl Communicator<Device = D>) -> Self {
        Self { backend: &**comm.backend(), device: comm.device() }
    }

    #[inline]
    pub(super) fn seat(&self) -> Seat<'a, D> {
        Seat { rank: self.backend.rank(), ranks: self.backend.members().len(), device: self.device }
    }

    #[inline]
    pub(super) fn meet(self, form: Form<'_>) -> Result<CollectiveStats> {
        self.run(&Call::new(form), Loans::default())
    }

    #[inline(always)]
    pub(super) fn in_place(
        self,
        form: Form<'_>,
        buffer: &'a mut (impl BufferMut<D> + ?Sized),
    ) -> Result<CollectiveStats> {
        let (mut call, mut loans) = (Call::new(form), Loans::default());
        loans.in_place(&mut call, self.seat(), buffer);
        self.run(&call, loans)
    }

    #[inline(always)]
    pub(super) fn out_of_place<I: Buffer<D> + ?Sized>(
        self,
        form: Form<'_>,
        input: &'a I,
        output: &'a mut (impl BufferMut<D, Element = I::Element> + ?Sized),
    ) -> Result<CollectiveStats> {
        let (mut call, mut loans) = (Call::new(form), Loans::default());
        loans.out_of_place(&mut call, self.seat(), input, output);
        self.run(&call, loans)
    }

    /// `call` must have been made by `loans`.
    #[inline(always)]
    fn run(self, call: &Call<'_>, loans: Loans<'a>) -> Result<CollectiveStats> {
        // SAFETY: the loans that made the call are alive until after it returns.
        let stats = unsafe { self.backend.run(call) }?;
        settle(self.backend, loans)?;
        Ok(stats)
    }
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

/// What a non-blocking call hands to the back end.
pub(super) enum Start<'f> {
    Collective(Call<'f>),
    Message(Message),
}

/// Something started, with the loans that it uses. Dropping it waits.
pub(super) struct InFlight<'a> {
    pending: Option<Box<dyn Pending>>,
    loans: Loans<'a>,
    backend: &'a dyn Backend,
}

impl<'a> InFlight<'a> {
    /// # Safety
    ///
    /// `loans` made `start`. The result is finished or dropped within `'a`, or else all that it
    /// borrows is leaked with it.
    pub(super) unsafe fn new(backend: &'a dyn Backend, start: Start<'_>, loans: Loans<'a>) -> Self {
        // SAFETY: the loans are kept until the wait has returned, as the caller lets them be.
        let pending = unsafe {
            match start {
                Start::Collective(call) => backend.start(call.into_owned()),
                Start::Message(message) => backend.post(message),
            }
        };
        Self { pending: Some(pending), loans, backend }
    }

    pub(super) fn test(&mut self) -> bool {
        self.pending.as_mut().is_none_or(|pending| pending.test())
    }

    pub(super) fn finish(mut self) -> Result<Outcome> {
        self.wait()
    }

    fn wait(&mut self) -> Result<Outcome> {
        let outcome = self.pending.take().map_or(Ok(Outcome::default()), Pending::wait)?;
        settle(self.backend, std::mem::take(&mut self.loans))?;
        Ok(outcome)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure.
        let _ = self.wait();
    }
}

/// Posts every message, each made by the loans beside it, and then waits for them all.
pub(super) fn exchange<'a>(
    backend: &'a dyn Backend,
    messages: Vec<(Message, Loans<'a>)>,
) -> Result<Outcome> {
    let post = |(message, loans)| {
        // SAFETY: every flight is finished, or dropped, before this function returns.
        unsafe { InFlight::new(backend, Start::Message(message), loans) }
    };
    let flights: Vec<_> = messages.into_iter().map(post).collect();
    let mut total = Outcome::default();
    for flight in flights {
        let Outcome { stats, sender, len } = flight.finish()?;
        total.stats.include(&stats);
        (total.sender, total.len) = (sender, len);
    }
    Ok(total)
}
