//! Turning each of a communicator's calls into a future.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::backend::{
    Backend, Call, Form, Message, Operation, Outcome, Pending, Site, SpawnedThread, Staging,
};
use ruccl_core::{CollectiveStats, ElementType, Error, ErrorKind, Result};
use ruccl_plan::Part;

use crate::context::Context;
use crate::control::{Attention, Control, Stage};
use crate::group::{Group, Lineage, Membership};
use crate::pending::{self, Started};
use crate::process::Thread;
use crate::progress::lock;
use crate::{collectives, messages, regroup};

/// A handle on a group.
#[derive(Clone)]
pub(crate) struct MpiBackend {
    pub(crate) group: Arc<Group>,
    pub(crate) limit: Option<Duration>,
}

impl MpiBackend {
    /// For a call that this thread waits for from the start.
    #[inline]
    fn blocking(&self) -> Control {
        Control::new(self.limit, Stage::Committed, Attention::Waiting)
    }

    /// Runs such a call. A fatal error of it ends the group.
    #[inline]
    fn block_on<T>(&self, call: Pin<&mut impl Future<Output = Result<T>>>) -> Result<T> {
        let process = &self.group.process;
        process.count_call();
        process.progress.block_on(call).inspect_err(|error| {
            if error.kind().is_fatal() {
                self.group.end(error);
            }
            process.unseen.mark_seen(error);
        })
    }

    /// Stages `call` and chooses its plan. If either fails, the call gets a refusal.
    ///
    /// # Safety
    ///
    /// As for [`Staging::of_call`].
    unsafe fn prepare(&self, call: &mut Call<'_>) -> (Staging, Option<Arc<Part>>) {
        // SAFETY: the call's loans outlive the staging, which outlives every use of its regions.
        let staging = unsafe { Staging::of_call(call) };
        let part = collectives::plan(&self.group, call).map_err(|error| call.refusal = Some(error));
        (staging, part.unwrap_or_default())
    }

    /// # Safety
    ///
    /// The call's regions are on the host, and stay lent until this returns.
    #[inline]
    unsafe fn run_on_host(
        &self,
        call: &Call<'_>,
        part: Option<&Arc<Part>>,
    ) -> Result<CollectiveStats> {
        let (control, turn) = (self.blocking(), self.group.order.join(&call.form));
        let context = Context::new(&self.group, &control, call).at(turn);
        // SAFETY: the regions are on the host and lent until the future is complete.
        let stats = self.block_on(pin!(unsafe { collectives::perform(&context, call, part) }));
        self.group.order.leave(turn);
        stats
    }

    fn join(&self, membership: Membership, lineage: Option<Arc<Lineage>>) -> Arc<dyn Backend> {
        let group = Group::new(&self.group.process, membership, lineage);
        Arc::new(Self { group: Arc::new(group), limit: self.limit })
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
        let group = &*self.group;
        if let (None, None, Ok(part)) =
            (&call.entered, &call.refusal, collectives::plan(group, call))
        {
            // SAFETY: a call without an engine is on the host, and its loans last until this returns.
            return unsafe { self.run_on_host(call, part.as_ref()) };
        }
        let mut call = call.clone();
        // SAFETY: the loans last until this returns, and the staging is finished before that.
        let (staging, part) = unsafe { self.prepare(&mut call) };
        // SAFETY: the staging has put the regions on the host, and lives until the call has ended.
        let stats = unsafe { self.run_on_host(&call, part.as_ref()) }?;
        pending::store(group, staging, usize::MAX)
            .inspect_err(|error| group.process.unseen.mark_seen(error))?;
        Ok(stats)
    }

    unsafe fn start(&self, mut call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let (staging, part) = unsafe { self.prepare(&mut call) };
        let turn = self.group.order.join(&call.form);
        let control = Control::new(self.limit, Stage::Committed, Attention::None);
        let started = Started::new(&self.group, control, move |group, control| async move {
            let context = Context::new(&group, &control, &call).at(turn);
            // SAFETY: the staging has put the regions on the host, and this future owns it.
            let stats = unsafe { collectives::perform(&context, &call, part.as_ref()) }.await;
            group.order.leave(turn);
            let mut outcome = Outcome::default();
            (outcome.stats, outcome.len) = (stats?, call.output.len());
            Ok((outcome, staging))
        });
        started.in_background()
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let staging = unsafe { Staging::of_message(&mut message) };
        let background = message.background;
        let stage = if background { Stage::Unmatched } else { Stage::Committed };
        let control = Control::new(self.limit, stage, Attention::None);
        let started = Started::new(&self.group, control, move |group, control| async move {
            let context = Context::new(&group, &control, &message);
            // SAFETY: the staging has put the region on the host, and this future owns it.
            Ok((unsafe { messages::perform(context, &message) }.await?, staging))
        });
        if background { started.in_background() } else { Box::new(started) }
    }

    /// A single message needs no task, since nothing else of this thread's has to advance beside it.
    unsafe fn exchange(&self, messages: &[&Message]) -> Option<Result<Outcome>> {
        let (&[message], control) = (messages, self.blocking()) else { return None };
        let context = Context::new(&self.group, &control, message);
        // SAFETY: a plain message is on the host, and its loan lasts until this returns.
        Some(self.block_on(pin!(unsafe { messages::perform(context, message) })))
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
        self.group.progress().pass();
        let control = self.blocking();
        let context = Context::new(&self.group, &control, &probe);
        self.block_on(pin!(messages::try_probe(context, &probe, expired)))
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
        let control = self.blocking();
        let context = Context::new(&self.group, &control, &call).at(turn);
        let membership = self.block_on(pin!(regroup::split(context, &call, color, key)))?;
        Ok(membership.map(|membership| self.join(membership, None)))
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
        let (call, control) = (Call::new(form), self.blocking());
        let context = Context::new(&self.group, &control, &call);
        Ok(self.join(self.block_on(pin!(regroup::from_list(context, &call, ranks)))?, None))
    }

    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let (group, call) = (&self.group, format!("shrink() at {}:{}", site.file(), site.line()));
        let error =
            group.aborted(format!("rank {} ended the group with {call}", group.world_rank()));
        let (_, latest) = lock(&group.lineage.latest).clone();
        group.progress().endpoint().end(latest.id, &latest.members, &error);
        group.process.unseen.mark_seen(&error);
        let control = self.blocking();
        let survivors =
            self.block_on(pin!(regroup::shrink(Context::new(group, &control, &call))))?;
        Ok(self.join(survivors, Some(Arc::clone(&group.lineage))))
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
