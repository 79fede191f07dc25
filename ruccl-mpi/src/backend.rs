//! Turning each of a communicator's calls into a future.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{
    Backend, Call, Direction, Form, Message, Operation, Outcome, Pending, Shares, Site,
    SpawnedThread,
};
use ruccl_core::{CollectiveStats, ElementType, Error, ErrorKind, Result};

use crate::agreement::compare_calls;
use crate::collectives::Run;
use crate::context::{Context, Waiting};
use crate::control::{Control, Stage};
use crate::group::{Group, Lineage, Membership, Turn};
use crate::native::Native;
use crate::packet::Topic;
use crate::pending::{self, Staged, Started};
use crate::process::Thread;
use crate::progress::lock;
use crate::span::Span;
use crate::staging::Staging;
use crate::{messages, regroup};

/// A handle on a group.
#[derive(Clone)]
pub(crate) struct MpiBackend {
    pub(crate) group: Arc<Group>,
    pub(crate) limit: Option<Duration>,
}

impl MpiBackend {
    /// Starts a call that cannot be cancelled.
    fn launch<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        call: impl FnOnce(Arc<Group>, Arc<Control>) -> F,
    ) -> Started<T> {
        Started::new(&self.group, Control::new(self.limit, Stage::Committed), call)
    }

    /// # Safety
    ///
    /// The call is as `Loans` made it, and those loans last until the result has been waited for.
    unsafe fn collective(&self, mut call: Call<'static>) -> Staged {
        call.refusal = call.refusal.take().or_else(|| unsupported(&call));
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let staging = unsafe { Staging::new(&mut call) };
        let turn = self.group.order.join(&call.form);
        self.launch(|group, control| async move {
            let context = Context::new(&group, &control, &call).on(Topic::Collective, turn.number);
            let stats = take_part(context, (&call, turn), staging.spans).await;
            group.order.leave(turn);
            let mut outcome = Outcome::default();
            outcome.stats = stats?;
            Ok((outcome, staging))
        })
    }

    fn join(&self, membership: Membership, lineage: Option<Arc<Lineage>>) -> Arc<dyn Backend> {
        let group = Group::new(&self.group.process, membership, lineage);
        Arc::new(Self { group: Arc::new(group), limit: self.limit })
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
    (call, turn): (&Call<'_>, Turn),
    spans: [Span; 2],
) -> Result<CollectiveStats> {
    let group = context.group;
    context.check(&group.progress().endpoint())?;
    let (collective, native) = (call.form.collective(), Native::choose(group, call));
    // A barrier is only a comparison, pairwise counts are known to no rank without one, and MPI's own
    // reductions may overrun a buffer if ranks disagree.
    let compares = group.process.checked
        || collective.is_none()
        || matches!(call.form.shares, Shares::Pairwise { .. })
        || native.is_some();
    let summaries = if compares { compare_calls(&context, call, turn).await? } else { Vec::new() };
    if let Some(refusal) = &call.refusal {
        return Err(group.aborted(format!(
            "rank {}, {call}: {refusal}; without the mismatch check, that ends the group",
            group.world_rank()
        )));
    }
    let Some(collective) = collective else { return Ok(CollectiveStats::default()) };

    let its_turn = || group.order.is_next(turn).then_some(());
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
        Ok(unsafe { self.collective(call.clone().into_owned()) }.finish(false)?.stats)
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the loans last until the returned call has been waited for.
        unsafe { self.collective(call) }.in_background()
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        let mut call = message.to_call();
        (call.refusal, message.entered) = (message.refusal.take(), None);
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let mut staging = unsafe { Staging::new(&mut call) };
        message.refusal = call.refusal;
        let data = staging.spans[usize::from(message.direction != Direction::Send)];
        let background = message.background;
        let stage = if background { Stage::Unmatched } else { Stage::Committed };
        let control = Control::new(self.limit, stage);
        let started = Started::new(&self.group, control, |group, control| async move {
            let context = Context::new(&group, &control, &message);
            let outcome = messages::perform(context, &message, data).await?;
            staging.truncate_output(outcome.len);
            Ok((outcome, staging))
        });
        if background { started.in_background() } else { Box::new(started) }
    }

    fn has_element(&self, _: ElementType) -> bool {
        true
    }

    fn has_wildcards(&self) -> bool {
        true
    }

    /// It is a call like any other, so that earlier receives have taken their messages first.
    fn try_probe(&self, probe: Message) -> Result<Option<Outcome>> {
        let probing = self.group.process.time_spent_probing();
        let expired = self.limit.filter(|&limit| probing >= limit);
        let started = self.launch(|group, control| async move {
            messages::try_probe(Context::new(&group, &control, &probe), &probe, expired)
        });
        started.into_result()
    }

    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        pending::wait_any(self.group.progress(), pending)
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let mut form = Form::new("split", Operation::Split);
        form.site = site;
        self.split_as(form, color, key)
    }

    fn split_as(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let (turn, call) = (self.group.order.join(&form), Call::new(form));
        self.group.order.leave(turn);
        let started = self.launch(|group, control| async move {
            let context = Context::new(&group, &control, &call).on(Topic::Collective, turn.number);
            regroup::split(context, (&call, turn), color, key).await
        });
        Ok(started.into_result()?.map(|membership| self.join(membership, None)))
    }

    fn group(&self, form: Form<'static>, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        // A panic in the future would abort the process, and anyone can call this method.
        let (own, size) = (self.group.rank, self.group.size());
        let mut distinct = ranks.iter().filter(|&&rank| rank < size).collect::<Vec<_>>();
        distinct.sort_unstable();
        distinct.dedup();
        if distinct.len() != ranks.len() || !ranks.contains(&own) {
            let problem = format!("rank {own} of {size} cannot make a group of {ranks:?}");
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
        let (call, ranks) = (Call::new(form), ranks.to_vec());
        let started = self.launch(|group, control| async move {
            regroup::from_list(Context::new(&group, &control, &call), &call, &ranks).await
        });
        Ok(self.join(started.into_result()?, None))
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let (group, call) = (&self.group, format!("shrink() at {}:{}", site.file(), site.line()));
        let error =
            group.aborted(format!("rank {} ended the group with {call}", group.world_rank()));
        let (_, latest) = lock(&group.lineage.latest).clone();
        group.progress().endpoint().end(latest.id, &latest.members, &error);
        group.process.unseen.mark_seen(&error);
        let started = self.launch(|group, control| async move {
            regroup::shrink(Context::new(&group, &control, &call)).await
        });
        Ok(self.join(started.into_result()?, Some(Arc::clone(&group.lineage))))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }

    fn begin_thread(&self, site: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        (self.fork(), Some(Arc::new(Thread::new(&self.group.process, self.limit, site))))
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self { limit: Some(limit), ..self.clone() })
    }

    fn abort(&self, reason: &str, site: Site) {
        let (rank, file, line) = (self.group.world_rank(), site.file(), site.line());
        let error = self.group.aborted(format!("rank {rank} aborted at {file}:{line}: {reason}"));
        self.group.process.unseen.mark_seen(&error);
        self.group.progress().endpoint().abort(error);
    }

    fn device_failed(&self, error: &Error) {
        self.group.process.unseen.mark_seen(error);
        self.group.end(error);
    }
}

impl fmt::Debug for MpiBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(rank {} of {})", self.group.rank, self.group.size())
    }
}
