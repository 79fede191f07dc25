//! Turning each of a communicator's calls into a future, and waiting for it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Message, Operation, Outcome, Pending, Shares, Site,
};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use crate::collectives::Run;
use crate::group::Group;
use crate::hub::Slot;
use crate::line::{Clock, Line, Waiting};
use crate::meeting::meet;
use crate::native::Native;
use crate::post::{GroupId, Topic};
use crate::span::Span;
use crate::staging::Staging;
use crate::{regroup, transfer};

/// A handle on a group.
#[derive(Clone)]
pub(crate) struct Mpi {
    pub(crate) group: Arc<Group>,
    pub(crate) limit: Option<Duration>,
}

/// A call that the hub is advancing.
struct Flight<T> {
    group: Arc<Group>,
    clock: Arc<Clock>,
    slot: Slot<Result<T>>,
}

impl<T> Flight<T> {
    fn wait(self) -> Result<T> {
        self.clock.limit.map(|_| self.clock.since.set(Instant::now()));
        self.group.hub.wait(&self.slot)
    }
}

/// A call with buffers. The future owns their staging, and gives it back.
impl Pending for Flight<(Outcome, Staging)> {
    fn test(&mut self) -> bool {
        self.group.hub.pass();
        self.slot.is_filled()
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.land()
    }
}

impl Flight<(Outcome, Staging)> {
    fn land(self) -> Result<Outcome> {
        let group = Arc::clone(&self.group);
        let (outcome, staging) = self.wait()?;
        staging.finish().map(|()| outcome).map_err(|error| {
            let rank = group.world_rank();
            let error = error.context(format!("rank {rank}, storing a result")).with_ranks([rank]);
            group.end(&error);
            error
        })
    }

    /// Sends its first letters now, and leaves the rest to the background thread.
    fn release(self) -> Box<dyn Pending> {
        self.group.hub.pass();
        self.group.hub.rouse();
        Box::new(self)
    }
}

/// Stages the buffers of `call`. If that fails, it is one more reason for a `refusal`.
///
/// # Safety
///
/// As for [`Staging::new`], unless there is a refusal already.
unsafe fn stage(call: &Call<'_>, refusal: &mut Option<Error>) -> Staging {
    // SAFETY: the caller's promise.
    let staged = refusal.take().map_or_else(|| unsafe { Staging::new(call) }, Err);
    staged.unwrap_or_else(|error| {
        *refusal = Some(error);
        Staging::empty()
    })
}

impl Mpi {
    fn launch<T, F>(&self, call: impl FnOnce(Arc<Group>, Arc<Clock>) -> F) -> Flight<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let clock = Arc::new(Clock { limit: self.limit, since: OnceLock::new() });
        let (group, call) =
            (Arc::clone(&self.group), call(Arc::clone(&self.group), Arc::clone(&clock)));
        let slot = self.group.hub.spawn(async move {
            call.await.inspect_err(|error| {
                if error.kind().is_fatal() {
                    group.end(error);
                }
            })
        });
        Flight { group: Arc::clone(&self.group), clock, slot }
    }

    /// # Safety
    ///
    /// As for [`Backend::start`].
    unsafe fn collective(&self, mut call: Call<'static>) -> Flight<(Outcome, Staging)> {
        let mut refusal = call.refusal.take().or_else(|| unsupported(&call));
        // SAFETY: the loans last until the flight has landed, and the future owns the staging.
        let staging = unsafe { stage(&call, &mut refusal) };
        call.refusal = refusal;
        let number = self.group.order.join();
        self.launch(|group, clock| async move {
            let line = Line::new(&group, &clock, &call).on(Topic::Collective, number);
            let stats = take_part(line, &call, staging.spans).await;
            group.order.leave(number);
            let mut outcome = Outcome::default();
            outcome.stats = stats?;
            Ok((outcome, staging))
        })
    }

    fn subgroup(&self, id: GroupId, ranks: &[usize]) -> Arc<dyn Backend> {
        Arc::new(Self { group: Arc::new(self.group.subgroup(id, ranks)), limit: self.limit })
    }
}

fn unsupported(call: &Call<'_>) -> Option<Error> {
    let Operation::Custom(plan) = &call.form.operation else { return None };
    let problem = format!("plans run on threads only, so MPI cannot run {plan:?}");
    Some(Error::new(ErrorKind::Unsupported, problem))
}

/// This rank's part in a collective, from the meeting to the last byte.
async fn take_part(line: Line<'_>, call: &Call<'_>, spans: [Span; 2]) -> Result<CollectiveStats> {
    let group = line.group;
    line.check(&group.hub.post())?;
    let (collective, native) = (call.form.collective(), Native::choose(group, call));
    // A barrier is only a meeting, pairwise counts are known to no rank without one, and MPI's own
    // reductions may overrun a buffer if ranks disagree.
    let meets = group.checked
        || collective.is_none()
        || matches!(call.form.shares, Shares::Pairwise { .. })
        || native.is_some();
    let summaries = if meets { meet(&line, call).await? } else { Vec::new() };
    if let Some(refusal) = &call.refusal {
        return Err(group.abort(format!(
            "rank {}, {call}: {refusal}; without the mismatch check, that ends the group",
            group.world_rank()
        )));
    }
    let Some(collective) = collective else { return Ok(CollectiveStats::default()) };

    let its_turn = || group.order.is_next(line.address.number).then_some(());
    line.until(|_| its_turn().ok_or_else(|| Waiting::ForAny(line.others()))).await?;
    match native {
        // SAFETY: the ranks have met, and it is the call's turn.
        Some(native) => unsafe { native.perform(&line, spans) }.await,
        None => Run::new(line, call, spans).perform(collective, &summaries).await,
    }
}

impl Backend for Mpi {
    fn rank(&self) -> usize {
        self.group.rank
    }

    fn members(&self) -> &[usize] {
        &self.group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the loans last until this returns, and the flight lands before that.
        Ok(unsafe { self.collective(call.clone().into_owned()) }.land()?.stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the caller's promise.
        unsafe { self.collective(call) }.release()
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        // SAFETY: the loans last until the flight has landed, and the future owns the staging.
        let staging = unsafe { stage(&message.to_call(), &mut message.refusal) };
        let data = staging.spans[usize::from(message.direction != Direction::Send)];
        let background = message.background;
        let flight = self.launch(|group, clock| async move {
            let line = Line::new(&group, &clock, &message);
            Ok((transfer::perform(line, &message, data).await?, staging))
        });
        if background { flight.release() } else { Box::new(flight) }
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let mut call = Call::new(Form::new("split", Operation::Split));
        call.form.site = site;
        let number = self.group.order.join();
        self.group.order.leave(number);
        let flight = self.launch(|group, clock| async move {
            let line = Line::new(&group, &clock, &call).on(Topic::Collective, number);
            regroup::split(line, &call, color, key).await
        });
        Ok(flight.wait()?.map(|(id, ranks)| self.subgroup(id, &ranks)))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self { limit: Some(limit), ..self.clone() })
    }

    fn abort(&self, reason: &str, site: Site) {
        let (rank, file, line) = (self.group.world_rank(), site.file(), site.line());
        let error = self.group.abort(format!("rank {rank} aborted at {file}:{line}: {reason}"));
        self.group.hub.post().abort(error);
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let call = format!("shrink() at {}:{}", site.file(), site.line());
        let rank = self.group.world_rank();
        self.group.end(&self.group.abort(format!("rank {rank} ended the group with {call}")));
        let flight = self.launch(|group, clock| async move {
            regroup::shrink(Line::new(&group, &clock, &call).on(Topic::Shrink, 0)).await
        });
        flight.wait().map(|(id, ranks)| self.subgroup(id, &ranks))
    }

    fn device_failed(&self, error: &Error) {
        self.group.end(error);
    }
}

impl fmt::Debug for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(rank {} of {})", self.group.rank, self.group.size())
    }
}
