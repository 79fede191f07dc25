//! Leading a meeting: checking its calls against each other, binding them, and publishing the result.

use std::sync::Arc;

use ruccl_core::backend::{Call, Message, agree, catch_panic};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::lines;
use crate::executor::{Bound, Job};
use crate::planner::Planner;
use crate::settings::Settings;
use crate::sync;
use crate::world::diagnosis::Occasion;
use crate::world::rendezvous::mailbox::offer;
use crate::world::rendezvous::meeting::{Meeting, Stage, Success};
use crate::world::rendezvous::posting::{Posting, Resolution};
use crate::world::rendezvous::seats::shown_number;
use crate::world::waiting::Topics;

/// How many meetings a caller keeps for reuse.
const SPARE_MEETINGS: usize = 16;

/// The job of a faulty call is cut into at least this many items, where there are as many elements.
const DOOMED_PIECES: usize = 64;

/// What meets: every member's call with this number, or a send and its receive.
pub(super) enum Parts<'a, F> {
    Calls(u64, F),
    Pair([&'a Posting; 2]),
}

impl<'a> Parts<'a, fn(usize) -> &'a Call<'a>> {
    pub(super) fn pair(send: &'a Posting, recv: &'a Posting) -> Self {
        Self::Pair([send, recv])
    }
}

impl<'a, F: Fn(usize) -> &'a Call<'a>> Parts<'a, F> {
    fn topics(&self) -> Topics {
        match self {
            Self::Calls(..) => Topics::ALL,
            Self::Pair([send, _]) => send.topics(),
        }
    }

    /// Checks that they agree, and binds them.
    ///
    /// # Safety
    ///
    /// Their buffers stay lent until the job has ended.
    #[inline]
    unsafe fn bind(
        &self,
        caller: &Caller,
        planner: &Planner,
        job: &mut Job,
        background: bool,
    ) -> Result<Success> {
        let members = &caller.group.members;
        let annotate = |error: Error, ranks: &[usize]| match error.kind() {
            ErrorKind::Mismatch => {
                caller.shared.monitor.history.annotate(error, ranks.iter().copied())
            }
            _ => error,
        };
        match self {
            Self::Calls(number, calls) => {
                let occasion = Occasion(&caller.group.name, shown_number(*number));
                agree(calls, members, occasion)
                    .and_then(|()| lines::check(&caller.shared, &caller.group, *number, calls))
                    .map_err(|error| annotate(error, members))?;
                // SAFETY: the calls agree, and stay lent until the job has ended.
                let bound = unsafe { job.bind(planner, calls, background) };
                bound.map(Success::from).map_err(|error| error.context(calls(0)))
            }
            Self::Pair(halves) => {
                let (pair, [send, recv]) =
                    (halves.map(|it| it.member), halves.map(Posting::message));
                let ranks = pair.map(|member| members[member]);
                let named = &ranks[..if ranks[0] == ranks[1] { 1 } else { 2 }];
                Message::check_pair(send, recv, ranks).map_err(|error| annotate(error, named))?;
                let calls = [send.to_call(), recv.to_call()];
                // SAFETY: the halves agree, and stay lent until the job has ended.
                let bound = unsafe { job.bind_message(planner, &calls, pair, background) };
                let Bound { stats, launched } = bound.map_err(|error| error.context(send))?;
                let mut outcome = offer(halves[0]);
                outcome.stats = stats;
                Ok(Success { outcome, launched })
            }
        }
    }

    /// Runs half of the job on the host, so that outputs really are half written.
    ///
    /// # Safety
    ///
    /// Their buffers are lent to this thread until it returns.
    #[cold]
    unsafe fn run_half(&self, caller: &Caller) {
        let regions = match self {
            Self::Calls(_, calls) => {
                let calls = (0..caller.group.members.len()).map(calls);
                calls
                    .flat_map(|call| [call.input, call.output].map(|it| (it, call.element)))
                    .collect()
            }
            Self::Pair(halves) => {
                halves.map(|it| (it.message().region, it.message().element)).to_vec()
            }
        };
        // Binding device memory would launch the whole job.
        if regions.iter().any(|(region, _)| region.on_device()) {
            return;
        }
        let bytes = regions.iter().step_by(2).map(|(it, element)| it.len() * element.size()).max();
        let window_bytes = Some((bytes.unwrap_or(0) / DOOMED_PIECES).max(1));
        let settings =
            Arc::new(Settings { window_bytes, ..Settings::clone(&caller.shared.settings) });
        let planner = Planner::new(settings, &caller.group.members, caller.shared.ranks);
        let mut job = Job::default();
        // SAFETY: the buffers are lent to this thread throughout, and it runs each item once.
        unsafe {
            if self.bind(caller, &planner, &mut job, false).is_ok() && job.items() > 1 {
                job.run(0..job.items() / 2);
            }
        }
    }
}

/// Leads `number` of `meeting`, for `ranks` that wait for `topics`, and calls `publish` when it is open or done.
/// A fatal result closes the group before anyone hears of it.
///
/// # Safety
///
/// As for [`Meeting::lead`], except that `bind` may panic.
#[inline]
unsafe fn lead(
    caller: &Caller,
    (meeting, number): (&Meeting, u64),
    (ranks, topics): (&[usize], Topics),
    bind: impl FnOnce(&mut Job) -> Result<Success>,
    publish: impl FnOnce(Stage),
) -> Stage {
    let (settings, waiting) = (&caller.shared.settings, &caller.shared.waiting);
    let (cores, mut has_closed) = (settings.machine.cores, false);
    let bind = |job: &mut Job| {
        // The members can neither leave nor be failed by now, so this must not unwind.
        let result = catch_panic(|| bind(job));
        let result = result.unwrap_or_else(|it| Err(Error::device(format!("it panicked: {it}"))));
        result.inspect_err(|it| has_closed = it.kind().is_fatal() && caller.group.gate.close(it))
    };
    // SAFETY: this function's contract is that one's, and `bind` has been kept from unwinding.
    let (stage, outdated) = unsafe { meeting.lead(number, settings, ranks.len().min(cores), bind) };
    publish(stage);
    // More workers than cores would only take turns. The rest are woken when it is done.
    let is_crowded = stage == Stage::Open && ranks.len() > 2 && {
        // The first to hear of it may have finished it, and woken the rest before they could hear.
        sync::fence(sync::Ordering::SeqCst);
        !meeting.is_done(number)
    };
    waiting.wake_some(ranks, topics, if is_crowded { (cores - 1).max(1) } else { usize::MAX });
    if has_closed {
        caller.group.drain(waiting);
    }
    let _ = catch_panic(|| drop(outdated));
    stage
}

/// Leads the seated call `number`.
///
/// # Safety
///
/// This thread started it at the gate, and each member's call lasts until the meeting is done.
#[inline]
pub(super) unsafe fn lead_seated<'a>(
    caller: &Caller,
    number: u64,
    calls: impl Fn(usize) -> &'a Call<'a>,
) {
    let (group, parts) = (&caller.group, Parts::Calls(number, calls));
    // SAFETY: the gate chose one leader, and every member left the last meeting to come to this.
    unsafe {
        let bind = |job: &mut Job| parts.bind(caller, &group.planner, job, false);
        lead(caller, (&group.meeting, number), (&group.members, Topics::ALL), bind, |_| ());
    }
}

/// Leads `postings`, of the world's `ranks`, whose calls or messages are `parts`.
///
/// # Safety
///
/// This thread has taken them off the board or out of the mailbox, so all stay lent.
pub(super) unsafe fn lead_posted<'a>(
    caller: &Caller,
    postings: impl Iterator<Item = &'a Posting> + Clone,
    parts: &Parts<'a, impl Fn(usize) -> &'a Call<'a>>,
    ranks: &[usize],
    background: bool,
) {
    let mut spares = caller.meetings.lock();
    let unused =
        spares.iter_mut().position(|it| sync::Arc::get_mut(it).map(Meeting::reset).is_some());
    let spare = unused.map(|index| spares.swap_remove(index));
    drop(spares);
    let meeting = spare.unwrap_or_else(|| sync::Arc::new(Meeting::new()));

    let faulty = postings.clone().find_map(|it| Some((it, it.injected_error.clone()?)));
    let mut traffic = 0;
    let bind = |job: &mut Job| match faulty {
        // SAFETY: no posting is resolved before the meeting is open or done, and none can leave an
        // open one.
        None => unsafe { parts.bind(caller, &caller.group.planner, job, background) }
            .inspect(|_| traffic = job.traffic()),
        Some((posting, injected_error)) => {
            // SAFETY: no posting has been resolved yet.
            unsafe { parts.run_half(caller) };
            Err(injected_error.context(format!(
                "rank {}, {}",
                caller.group.members[posting.member],
                posting.brief()
            )))
        }
    };
    let publish = |stage| {
        let resolution = match stage {
            Stage::Open => Resolution::Open(sync::Arc::clone(&meeting)),
            // SAFETY: it has been led, and only this thread knows of it.
            Stage::Done => Resolution::Ended(unsafe { meeting.result() }),
        };
        postings.clone().for_each(|posting| posting.resolve(resolution.clone()));
    };
    // SAFETY: nobody else holds the meeting, which is new or has been reset.
    let stage =
        unsafe { lead(caller, (&meeting, Meeting::ONCE), (ranks, parts.topics()), bind, publish) };
    caller.wake_tasks(postings);
    if stage == Stage::Open && background {
        if caller.shared.settings.is_worth_a_thread(traffic) {
            let work = (sync::Arc::clone(&meeting), Arc::clone(&caller.group.members));
            caller.shared.progress.adopt(work);
        } else {
            // SAFETY: it has been led, and is not reused while this holds it.
            unsafe { caller.help(&meeting, Meeting::ONCE) };
        }
    }
    let mut spares = caller.meetings.lock();
    if spares.len() < SPARE_MEETINGS {
        spares.push(meeting);
    }
}
