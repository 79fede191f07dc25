//! The waits that calls are built from. A wait fails if the group ends, if a rank that it needs has
//! left, or at the time limit.

use std::fmt::Display;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use ruccl_core::backend::{Encode, RankList, Site, table};
use ruccl_core::{Error, ErrorKind, Result};

use crate::control::{Attention, Control, Readiness};
use crate::endpoint::Endpoint;
use crate::group::Group;
use crate::order::Turn;
use crate::packet::{Envelope, Signature, Topic};
use crate::raw::{self, Request};
use crate::span::Span;
use crate::survey::Wait;

/// How long a failed rank gives its peers to hear of it and answer.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

/// Why an attempt must be made again. The ranks are the world's.
pub(crate) enum Waiting {
    For(usize),
    ForAll(Vec<usize>),
    ForAny(Vec<usize>),
    /// For every member, by way of this one.
    ForGroup(usize),
}

/// What makes the task of a call due for its next attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// A packet with the context's envelope, or the call's turn in its group's order.
    Packet,
    /// Whatever the attempt has arranged, by posting a receive or by joining a queue of the schedule.
    Other,
}

/// Why an attempt has given no value.
pub(crate) enum Stop {
    Waiting(Waiting),
    Failed(Error),
}

impl From<Waiting> for Stop {
    fn from(waiting: Waiting) -> Self {
        Self::Waiting(waiting)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Waiting {
    fn ranks(&self) -> &[usize] {
        match self {
            Self::For(rank) | Self::ForGroup(rank) => std::slice::from_ref(rank),
            Self::ForAll(ranks) | Self::ForAny(ranks) => ranks,
        }
    }
}

/// One call's connection to its peers, which are named by their ranks in the group.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) group: &'a Group,
    pub(crate) envelope: Envelope,
    /// For a collective. It is 0 for any other call.
    pub(crate) turn: Turn,
    pub(crate) control: &'a Control,
    call: &'a (dyn Display + Sync),
}

impl<'a> Context<'a> {
    pub(crate) fn new(
        group: &'a Group,
        control: &'a Control,
        call: &'a (dyn Display + Sync),
    ) -> Self {
        let envelope = Envelope { group: group.id, topic: Topic::Collective, number: 0 };
        Self { group, envelope, turn: Turn::default(), control, call }
    }

    /// The context for the collective that has this place in its group's order.
    pub(crate) fn at(self, turn: Turn) -> Self {
        Self { turn, ..self.on(Topic::Collective, turn.number) }
    }

    /// The same call's context for packets on another topic.
    pub(crate) fn on(self, topic: Topic, number: u64) -> Self {
        Self { envelope: Envelope { topic, number, ..self.envelope }, ..self }
    }

    /// Fails if the group has ended, or if this rank has left.
    #[inline]
    pub(crate) fn check(&self, endpoint: &Endpoint) -> Result<()> {
        if endpoint.is_untroubled() { Ok(()) } else { self.report_failure(endpoint) }
    }

    fn report_failure(&self, endpoint: &Endpoint) -> Result<()> {
        // A shrink is how one goes on from a group that has ended.
        let ended =
            endpoint.failures.of(self.group.id).filter(|_| self.envelope.topic != Topic::Shrink);
        ended.cloned().map_or(Ok(()), Err)?;
        self.check_present(endpoint, &[self.group.world_rank()])
    }

    #[inline]
    pub(crate) fn check_present(&self, endpoint: &Endpoint, ranks: &[usize]) -> Result<()> {
        if endpoint.has_any_left() { self.report_lost(endpoint, ranks) } else { Ok(()) }
    }

    fn report_lost(&self, endpoint: &Endpoint, ranks: &[usize]) -> Result<()> {
        let lost: Vec<_> =
            ranks.iter().filter_map(|&r| Some((r, endpoint.departure(r)?.text()))).collect();
        if lost.is_empty() {
            return Ok(());
        }
        let report =
            format!("{} cannot finish{}", self.rank_and_call(), table(lost.iter().copied()));
        Err(Error::new(ErrorKind::RankLost, report).with_ranks(lost.iter().map(|&(rank, _)| rank)))
    }

    pub(crate) fn rank_and_call(&self) -> String {
        format!("rank {}, {}", self.group.world_rank(), self.call)
    }

    /// The other members, as ranks of the world.
    pub(crate) fn others(&self) -> Vec<usize> {
        self.group.peers().map(|peer| self.group.members[peer]).collect()
    }

    /// Makes `attempt`, which looks for packets with this envelope, until it succeeds or fails.
    #[inline]
    pub(crate) fn until<T>(
        &self,
        attempt: impl FnMut(&mut Endpoint) -> Result<T, Stop>,
    ) -> impl Future<Output = Result<T>> {
        self.retry(Trigger::Packet, attempt)
    }

    /// Makes `attempt` until it succeeds or fails.
    #[inline]
    pub(crate) fn retry<T>(
        &self,
        trigger: Trigger,
        mut attempt: impl FnMut(&mut Endpoint) -> Result<T, Stop>,
    ) -> impl Future<Output = Result<T>> {
        let mut is_asleep = false;
        poll_fn(move |_| {
            let mut endpoint = self.group.progress().endpoint();
            if std::mem::take(&mut is_asleep) {
                endpoint.schedule.stop_sleeping(self.envelope);
            }
            match attempt(&mut endpoint) {
                Ok(value) => return Poll::Ready(Ok(value)),
                Err(Stop::Failed(error)) => return Poll::Ready(Err(error)),
                Err(_) if endpoint.is_untroubled() && self.control.limit.is_none() => {}
                Err(Stop::Waiting(waiting)) => self.may_wait(&mut endpoint, &waiting)?,
            }
            if let (Some(task), Trigger::Packet) = (self.control.task, trigger) {
                endpoint.schedule.sleep(task, self.envelope);
                is_asleep = true;
            }
            Poll::Pending
        })
    }

    fn may_wait(&self, endpoint: &mut Endpoint, waiting: &Waiting) -> Result<()> {
        self.check(endpoint)?;
        let ranks = waiting.ranks();
        let one_may_come = matches!(waiting, Waiting::ForAny(_))
            && ranks.iter().any(|&rank| endpoint.departure(rank).is_none());
        if !one_may_come && let Err(error) = self.check_present(endpoint, ranks) {
            if let Waiting::ForGroup(_) = waiting {
                self.check_present(endpoint, &self.group.members)?;
            }
            if !self.control.may_yet_be_cancelled() {
                return Err(error);
            }
            let readiness = match endpoint.has_any_failed(ranks) {
                true => Readiness::PeerFailed,
                false => Readiness::PeersReturned,
            };
            self.group.progress().wake_later(self.control.become_ready(readiness));
            return Ok(());
        }
        if endpoint.questions.are_open() {
            self.note_in_answer(endpoint, waiting);
        }
        let Some((limit, since)) = self.control.running_limit() else { return Ok(()) };
        endpoint.schedule.timed.join(self.control.task);
        self.check_time(endpoint, waiting, (limit, since))
    }

    /// For a call at `site` that returns at once, but that the program may make in a loop. It fails
    /// once such a loop has run out of time.
    pub(crate) fn note_poll(
        &self,
        endpoint: &mut Endpoint,
        waiting: &Waiting,
        site: Site,
    ) -> Result<()> {
        let describe = || Wait { is_polled: true, ..self.describe(waiting) };
        let since = endpoint.watch.note_poll(site, describe);
        self.control.limit.map_or(Ok(()), |it| self.check_time(endpoint, waiting, (it, since)))
    }

    fn check_time(
        &self,
        endpoint: &mut Endpoint,
        waiting: &Waiting,
        (limit, since): (Duration, Instant),
    ) -> Result<()> {
        if !endpoint.has_expired(limit, since) {
            return Ok(());
        }
        let survey = endpoint.survey();
        let (call, absent) = (self.rank_and_call(), survey.absent(&self.describe(waiting)));
        let report = format!("{call} waited {limit:?} for {}{}", RankList(&absent), survey.table());
        Err(Error::new(ErrorKind::TimedOut, report).with_ranks(absent))
    }

    #[cold]
    fn note_in_answer(&self, endpoint: &mut Endpoint, waiting: &Waiting) {
        let (questions, attention) = (&mut endpoint.questions, self.control.attention());
        if self.turn.number > 0 {
            questions.note_collective(self.group.id, self.turn.number);
        }
        if attention.is_blocked() || attention != Attention::None && questions.have_room() {
            questions.note_wait(std::ptr::from_ref(self.control).addr(), self.describe(waiting));
        }
    }

    #[cold]
    fn describe(&self, waiting: &Waiting) -> Wait {
        let (group, Turn { number, call, .. }) = (self.group, self.turn);
        let (mut text, attention) = (self.call.to_string(), self.control.attention());
        match call {
            0 if group.is_world() => {}
            0 => text += &format!(", in {group}"),
            _ => text += &format!(", call {call} of {group}"),
        }
        if attention == Attention::Dropping {
            text += ", whose request has been dropped";
        }
        let members = if let Waiting::ForGroup(_) = waiting { self.others() } else { Vec::new() };
        Wait {
            text,
            is_polled: matches!(attention, Attention::Tested | Attention::Testing),
            ranks: waiting.ranks().to_vec(),
            needs_any: matches!(waiting, Waiting::ForAny(_)),
            collective: (number > 0).then_some((group.id, number)),
            members,
        }
    }

    /// For scratch. It ends the group, whose other ranks would wait for this one.
    pub(crate) fn no_room(&self, bytes: usize) -> Error {
        self.group.aborted(format!("{}: cannot allocate {bytes} bytes", self.rank_and_call()))
    }

    pub(crate) fn wrong_signature(&self, sender: usize) -> Error {
        self.group.aborted(format!(
            "{}: rank {sender} made a different call; without the mismatch check, which would say \
             how, that ends the group",
            self.rank_and_call()
        ))
    }

    pub(crate) fn write(&self, peer: usize, value: &impl Encode) {
        self.group.progress().endpoint().write(self.group.members[peer], self.envelope, value);
    }

    /// Waits for the next value that `peer` writes.
    pub(crate) async fn read<T: Encode>(&self, peer: usize) -> Result<T> {
        let from = self.group.members[peer];
        self.until(|endpoint| {
            Ok(endpoint.inbox.take(self.envelope, from).ok_or(Waiting::For(from))?.decode()?)
        })
        .await
    }

    /// The most bytes in one packet of data. It keeps counts far below 2^31, and bounds
    /// both the scratch of a reduction and what must be drained after a failure.
    pub(crate) fn window(&self) -> usize {
        ((64 << 20) / self.group.size().next_power_of_two()).clamp(32 << 10, 512 << 10)
    }

    /// Sends and receives spans that are not empty and fit in a window. Those between two ranks
    /// meet in order.
    pub(crate) async fn exchange(
        &self,
        signature: Signature,
        sends: &[(usize, Span)],
        mut receives: Vec<(usize, Span)>,
    ) -> Result<()> {
        let members = &self.group.members;
        let mut requests: Vec<Request> = {
            let mut endpoint = self.group.progress().endpoint();
            self.check(&endpoint)?;
            let send = |&(peer, data): &(usize, Span)| {
                endpoint.send(members[peer], (self.envelope, signature), data)
            };
            sends.iter().filter_map(send).collect()
        };
        let received = self.until(|endpoint| {
            let mut stranger = None;
            receives.retain(|&(peer, span)| {
                let Some(packet) = endpoint.inbox.take(self.envelope, members[peer]) else {
                    return true;
                };
                if stranger.is_none()
                    && (packet.header.signature, packet.len()) == (signature, span.len())
                {
                    requests.extend(packet.receive(span));
                } else {
                    stranger = stranger.or(Some(members[peer]));
                    endpoint.discard(*packet);
                }
                false
            });
            match stranger {
                Some(sender) => Err(self.wrong_signature(sender).into()),
                None if receives.is_empty() => Ok(()),
                None => {
                    Err(Waiting::ForAll(self.world_ranks(receives.iter().map(|it| it.0))).into())
                }
            }
        });
        let received = received.await;
        self.complete(requests, &Vec::from_iter(sends.iter().map(|it| it.0)), received).await
    }

    /// `peers` as ranks of the world, each once.
    fn world_ranks(&self, peers: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut ranks = Vec::from_iter(peers.map(|peer| self.group.members[peer]));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// Waits until MPI has finished with the memory of `requests`, which `peers` must help with,
    /// however the call has fared `so_far`.
    pub(crate) async fn complete(
        &self,
        mut requests: Vec<Request>,
        peers: &[usize],
        so_far: Result<()>,
    ) -> Result<()> {
        let mut finished = |endpoint: &mut Endpoint| {
            requests.retain_mut(|request| !request.test());
            endpoint.is_busy |= !requests.is_empty();
            endpoint.schedule.polling.join(self.control.task.filter(|_| !requests.is_empty()));
            requests.is_empty()
        };
        // A peer that has left may have done its part, and if not it still discards what it is sent.
        let awaited = |endpoint: &Endpoint| {
            let ranks = self.world_ranks(peers.iter().copied()).into_iter();
            Waiting::ForAll(ranks.filter(|&rank| endpoint.departure(rank).is_none()).collect())
        };
        let attempt = |endpoint: &mut Endpoint| {
            if finished(endpoint) { Ok(()) } else { Err(awaited(endpoint).into()) }
        };
        let result =
            if so_far.is_ok() { self.retry(Trigger::Other, attempt).await } else { so_far };
        let Err(error) = &result else { return result };

        self.group.end(error);
        let since = Instant::now();
        poll_fn(|_| match finished(&mut self.group.progress().endpoint()) {
            true => Poll::Ready(()),
            false if since.elapsed() < GRACE => Poll::Pending,
            false => raw::end_job(&format!("{error}\nMPI still holds the call's buffers")),
        })
        .await;
        result
    }
}
