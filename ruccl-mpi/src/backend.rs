//! Turning each of a communicator's calls into a future.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ruccl_core::backend::{
    Backend, Backlog, Brief, Call, Direction, Form, Message, Outcome, Pending, Site, SpawnedThread,
    Staging,
};
use ruccl_core::{CollectiveStats, Error, ErrorKind, Result};
use ruccl_plan::Part;

use crate::context::Context;
use crate::control::{Control, Stage};
use crate::group::{Group, Lineage, Membership};
use crate::order::Turn;
use crate::pending::{self, Finished, Started};
use crate::progress::{both, lock};
use crate::threads::{Identity, Thread};
use crate::{collectives, messages, regroup};

/// A handle on a group.
#[derive(Clone)]
pub(crate) struct MpiBackend {
    group: Arc<Group>,
    limit: Option<Duration>,
    /// None for the rank's first thread.
    thread: Option<Arc<Identity>>,
}

impl MpiBackend {
    pub(crate) fn new(group: Group) -> Self {
        Self { group: Arc::new(group), limit: None, thread: None }
    }

    #[inline]
    fn blocking(&self) -> Control {
        Control::blocking(self.limit)
    }

    /// Runs a call that this thread waits for from the start. A fatal error of it ends the group.
    #[inline]
    fn block_on<T>(&self, call: Pin<&mut impl Future<Output = Result<T>>>) -> Result<T> {
        let result = self.group.progress().block_on(call);
        self.group.conclude(&result);
        result.inspect_err(|error| self.group.deliver(error))
    }

    /// Gives `call` its place in the group's order. It must end that turn.
    #[inline]
    fn take_turn(&self, call: &Call<'_>, blocks: bool) -> Result<Turn> {
        let thread = self.thread.as_ref().map(|it| it.name).unwrap_or_default();
        self.group.order.join(&call.form, thread, blocks).ok_or_else(|| {
            let problem = "another thread of this rank is in a collective of the same group, so \
                           their order is undefined";
            let error = self.group.shared_by_threads(call, problem);
            self.group.end(&error);
            // A non-blocking call may never be waited for.
            self.group.deliver(&error);
            error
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
        let (control, turn) = (self.blocking(), self.take_turn(call, true)?);
        let context = Context::new(&self.group, &control, call).at(turn);
        // SAFETY: the regions are on the host and lent until the future is complete.
        let stats = self.block_on(pin!(unsafe { collectives::perform(&context, call, part) }));
        self.group.end_turn(turn);
        stats
    }

    fn join(&self, membership: Membership, lineage: Option<Arc<Lineage>>) -> Arc<dyn Backend> {
        let group = Group::new(&self.group.process, membership, lineage);
        Arc::new(Self { group: Arc::new(group), ..self.clone() })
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
        pending::store(group, staging, usize::MAX).inspect_err(|error| group.deliver(error))?;
        Ok(stats)
    }

    unsafe fn start(&self, mut call: Call<'static>) -> Box<dyn Pending> {
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let (staging, part) = unsafe { self.prepare(&mut call) };
        let turn = match self.take_turn(&call, false) {
            Ok(turn) => turn,
            Err(error) => return Box::new(Err(error)),
        };
        let brief = Brief::from(&call);
        let perform = move |group: Arc<Group>, control: Arc<Control>| async move {
            let context = Context::new(&group, &control, &call).at(turn);
            // SAFETY: the staging has put the regions on the host, and this future owns it.
            let stats = unsafe { collectives::perform(&context, &call, part.as_ref()) }.await;
            group.end_turn(turn);
            let mut outcome = Outcome::default();
            (outcome.stats, outcome.len) = (stats?, call.output.len());
            Ok(Finished { outcome, staging, receive: None })
        };
        Started::new(&self.group, (self.limit, Stage::Committed), brief, perform).in_background()
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        // SAFETY: the loans last until the call has been waited for, and the future owns the staging.
        let staging = unsafe { Staging::of_message(&mut message) };
        let (background, brief) = (message.background, Brief::from(&message));
        let sends = usize::from(background && message.direction == Direction::Send);
        self.group.process.open_sends.fetch_add(sends, Ordering::Relaxed);
        let perform = move |group: Arc<Group>, control: Arc<Control>| async move {
            let context = Context::new(&group, &control, &message);
            // SAFETY: the staging has put the region on the host, and this future owns it.
            let outcome = unsafe { messages::perform(context, &message) }.await;
            group.process.open_sends.fetch_sub(sends, Ordering::Relaxed);
            let receive = control.taken.get().map(|_| Box::new(message));
            Ok(Finished { outcome: outcome?, staging, receive })
        };
        let stage = if background { Stage::Unmatched } else { Stage::Committed };
        let started = Started::new(&self.group, (self.limit, stage), brief, perform);
        if background { started.in_background() } else { Box::new(started) }
    }

    /// One message, or the two of `send_recv`, need no tasks, since this thread can poll them itself.
    unsafe fn exchange(&self, messages: &[&Message]) -> Option<Result<Outcome>> {
        let perform = async |message: &Message| {
            let control = self.blocking();
            let context = Context::new(&self.group, &control, message);
            // SAFETY: a simple message is on the host, and its loan lasts until this returns.
            let result = unsafe { messages::perform(context, message) }.await;
            self.group.conclude(&result);
            result.inspect_err(|error| self.group.deliver(error))
        };
        let progress = self.group.progress();
        match *messages {
            [message] => Some(progress.block_on(pin!(perform(message)))),
            [first, last] => {
                let (first, last) = (pin!(perform(first)), pin!(perform(last)));
                let [first, last] = progress.block_on(pin!(both([first, last])));
                Some(first.and_then(|first| Ok(messages::total(&first, last?))))
            }
            _ => None,
        }
    }

    fn last_collective(&self) -> Option<u64> {
        Some(self.group.order.last())
    }

    fn has_wildcards(&self) -> bool {
        true
    }

    /// It never counts as a call that has ended, or a loop of them would hide a stall.
    fn try_probe(&self, probe: Message) -> Result<Option<Outcome>> {
        // Earlier receives take their messages first.
        self.group.progress().pass();
        let control = self.blocking();
        let context = Context::new(&self.group, &control, &probe);
        messages::try_probe(context, &probe).inspect_err(|error| {
            if error.kind().is_fatal() {
                self.group.end(error);
            }
            self.group.deliver(error);
        })
    }

    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        pending::wait_any(self.group.progress(), pending)
    }

    fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        let call = Call::new(form);
        let (control, turn) = (self.blocking(), self.take_turn(&call, true)?);
        let context = Context::new(&self.group, &control, &call).at(turn);
        let membership = self.block_on(pin!(regroup::split(context, &call, color, key)));
        self.group.end_turn(turn);
        Ok(membership?.map(|membership| self.join(membership, None)))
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
        group.process.deliver(None, &error);
        let control = self.blocking();
        let survivors =
            self.block_on(pin!(regroup::shrink(Context::new(group, &control, &call))))?;
        Ok(self.join(survivors, Some(Arc::clone(&group.lineage))))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        Arc::new(Self { thread: Some(Identity::new(&self.group.process, None)), ..self.clone() })
    }

    fn begin_thread(&self, site: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        let identity = Identity::new(&self.group.process, Some(site));
        let handle = Self { thread: Some(Arc::clone(&identity)), ..self.clone() };
        (Arc::new(handle), Some(Arc::new(Thread::new(identity, self.limit, site))))
    }

    fn backlog(&self) -> Option<Arc<Backlog>> {
        Some(Arc::clone(&self.group.process.backlog))
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        Arc::new(Self { limit: Some(limit), ..self.clone() })
    }

    fn abort(&self, reason: &str, site: Site) {
        let (rank, file, line) = (self.group.world_rank(), site.file(), site.line());
        let error = self.group.aborted(format!("rank {rank} aborted at {file}:{line}: {reason}"));
        self.group.progress().endpoint().abort(&error);
        self.group.process.deliver(None, &error);
    }

    fn device_failed(&self, error: &Error) {
        self.group.end(error);
        self.group.process.deliver(None, error);
    }
}

impl fmt::Debug for MpiBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mpi(rank {} of {})", self.group.rank, self.group.size())
    }
}
