//! Turning each of a communicator's calls into a future, and waiting for it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Message, Operation, Outcome, Pending, Shares, Site,
};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};

use crate::agreement::compare_calls;
use crate::collectives::Run;
use crate::context::{Context, TimeLimit, Waiting};
use crate::group::Group;
use crate::native::Native;
use crate::packet::{GroupId, Topic};
use crate::progress::Completion;
use crate::span::Span;
use crate::staging::Staging;
use crate::{messages, regroup};

/// A handle on a group.
#[derive(Clone)]
pub(crate) struct MpiBackend {
    pub(crate) group: Arc<Group>,
    pub(crate) limit: Option<Duration>,
}

/// A call that is being advanced.
struct Started<T> {
    group: Arc<Group>,
    time_limit: Arc<TimeLimit>,
    completion: Completion<Result<T>>,
}

impl<T> Started<T> {
    fn wait(self) -> Result<T> {
        self.time_limit.limit.map(|_| self.time_limit.since.set(Instant::now()));
        self.group.progress.wait(&self.completion)
    }
}

/// A call with buffers. The future owns their staging, and gives it back.
impl Pending for Started<(Outcome, Staging)> {
    fn test(&mut self) -> bool {
        self.group.progress.pass();
        self.completion.is_filled()
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        self.finish()
    }
}

impl Started<(Outcome, Staging)> {
    fn finish(self) -> Result<Outcome> {
        let group = Arc::clone(&self.group);
        let (outcome, staging) = self.wait()?;
        staging.finish().map(|()| outcome).map_err(|error| {
            let rank = group.world_rank();
            let error = error.context(format!("rank {rank}, storing a result")).with_ranks([rank]);
            group.end(&error);
            error
        })
    }

    /// Sends its first packets now, and leaves the rest to the background thread.
    fn in_background(self) -> Box<dyn Pending> {
        self.group.progress.pass();
        self.group.progress.unpark_background();
        Box::new(self)
    }
}

impl MpiBackend {
    fn launch<T, F>(&self, call: impl FnOnce(Arc<Group>, Arc<TimeLimit>) -> F) -> Started<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let time_limit = Arc::new(TimeLimit { limit: self.limit, since: OnceLock::new() });
        let (group, call) =
            (Arc::clone(&self.group), call(Arc::clone(&self.group), Arc::clone(&time_limit)));
        let completion = self.group.progress.spawn(async move {
            call.await.inspect_err(|error| {
                if error.kind().is_fatal() {
                    group.end(error);
                }
            })
        });
        Started { group: Arc::clone(&self.group), time_limit, completion }
    }

    /// # Safety
    ///
    /// As for [`Backend::start`].
    unsafe fn collective(&self, mut call: Call<'static>) -> Started<(Outcome, Staging)> {
        call.refusal = call.refusal.take().or_else(|| unsupported(&call));
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let staging = unsafe { Staging::new(&mut call) };
        let number = self.group.order.join();
        self.launch(|group, time_limit| async move {
            let context = Context::new(&group, &time_limit, &call).on(Topic::Collective, number);
            let stats = take_part(context, &call, staging.spans).await;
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

/// This rank's part in a collective, from the comparison to the last byte.
async fn take_part(
    context: Context<'_>,
    call: &Call<'_>,
    spans: [Span; 2],
) -> Result<CollectiveStats> {
    let group = context.group;
    context.check(&group.progress.endpoint())?;
    let (collective, native) = (call.form.collective(), Native::choose(group, call));
    // A barrier is only a comparison, pairwise counts are known to no rank without one, and MPI's own
    // reductions may overrun a buffer if ranks disagree.
    let compares = group.checked
        || collective.is_none()
        || matches!(call.form.shares, Shares::Pairwise { .. })
        || native.is_some();
    let summaries = if compares { compare_calls(&context, call).await? } else { Vec::new() };
    if let Some(refusal) = &call.refusal {
        return Err(group.abort(format!(
            "rank {}, {call}: {refusal}; without the mismatch check, that ends the group",
            group.world_rank()
        )));
    }
    let Some(collective) = collective else { return Ok(CollectiveStats::default()) };

    let its_turn = || group.order.is_next(context.envelope.number).then_some(());
    context.until(|_| its_turn().ok_or_else(|| Waiting::ForAny(context.others()))).await?;
    match native {
        // SAFETY: the ranks agree on the call, and it is the call's turn.
        Some(native) => unsafe { native.perform(&context, spans) }.await,
        None => Run::new(context, call, spans).perform(collective, &summaries).await,
    }
}

impl Backend for MpiBackend {
    fn rank(&self) -> usize {
        self.group.rank
    }

    fn members(&self) -> &[usize] {
        &self.group.members
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the loans last until this returns, and the call is waited for before that.
        Ok(unsafe { self.collective(call.clone().into_owned()) }.finish()?.stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the loans last until the returned call has been waited for.
        unsafe { self.collective(call) }.in_background()
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        let mut call = message.to_call();
        (call.refusal, message.entered) = (message.refusal.take(), None);
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let staging = unsafe { Staging::new(&mut call) };
        message.refusal = call.refusal;
        let data = staging.spans[usize::from(message.direction != Direction::Send)];
        let background = message.background;
        let started = self.launch(|group, time_limit| async move {
            let context = Context::new(&group, &time_limit, &message);
            Ok((messages::perform(context, &message, data).await?, staging))
        });
        if background { started.in_background() } else { Box::new(started) }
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
        let started = self.launch(|group, time_limit| async move {
            let context = Context::new(&group, &time_limit, &call).on(Topic::Collective, number);
            regroup::split(context, &call, color, key).await
        });
        Ok(started.wait()?.map(|(id, ranks)| self.subgroup(id, &ranks)))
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
        self.group.progress.endpoint().abort(error);
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let call = format!("shrink() at {}:{}", site.file(), site.line());
        let rank = self.group.world_rank();
        self.group.end(&self.group.abort(format!("rank {rank} ended the group with {call}")));
        let started = self.launch(|group, time_limit| async move {
            regroup::shrink(Context::new(&group, &time_limit, &call).on(Topic::Shrink, 0)).await
        });
        started.wait().map(|(id, ranks)| self.subgroup(id, &ranks))
    }

    fn device_failed(&self, error: &Error) {
        self.group.end(error);
    }
}

impl fmt::Debug for MpiBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(rank {} of {})", self.group.rank, self.group.size())
    }
}
