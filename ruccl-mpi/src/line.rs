//! The waits that calls are made of. Each ends with an error if the group does, if a rank that it
//! needs has left, or at the time limit.

use std::fmt::Display;
use std::future::poll_fn;
use std::sync::OnceLock;
use std::task::Poll;
use std::time::{Duration, Instant};

use ruccl_core::backend::{RankList, table};
use ruccl_core::{Error, ErrorKind, Result};

use crate::group::Group;
use crate::post::{Address, Letter, NOTE, Post, Stamp, Topic};
use crate::span::Span;
use crate::wire::{self, Request};

/// How long a failed rank gives its peers to hear of it and answer.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

/// A call's time limit, which runs from when somebody starts to wait for the call.
pub(crate) struct Clock {
    pub(crate) limit: Option<Duration>,
    pub(crate) since: OnceLock<Instant>,
}

impl Clock {
    fn expired(&self) -> Option<Duration> {
        self.limit.filter(|&limit| self.since.get().is_some_and(|since| since.elapsed() >= limit))
    }
}

/// Why an attempt must be made again. The ranks are the world's.
pub(crate) enum Waiting {
    ForAll(Vec<usize>),
    ForAny(Vec<usize>),
}

/// One call's connection to its peers, which are named by their ranks in the group.
#[derive(Clone, Copy)]
pub(crate) struct Line<'a> {
    pub(crate) group: &'a Group,
    pub(crate) address: Address,
    clock: &'a Clock,
    call: &'a (dyn Display + Sync),
}

impl<'a> Line<'a> {
    pub(crate) fn new(group: &'a Group, clock: &'a Clock, call: &'a (dyn Display + Sync)) -> Self {
        let address = Address { group: group.id, topic: Topic::Collective, number: 0 };
        Self { group, address, clock, call }
    }

    /// The same call's line for letters on another topic.
    pub(crate) fn on(self, topic: Topic, number: u64) -> Self {
        Self { address: Address { topic, number, ..self.address }, ..self }
    }

    /// Fails if the group has ended, or if this rank has left.
    pub(crate) fn check(&self, post: &Post) -> Result<()> {
        // A shrink is how one goes on from a group that has ended.
        let ended = post.failure(self.group.id).filter(|_| self.address.topic != Topic::Shrink);
        ended.cloned().map_or(Ok(()), Err)?;
        self.check_present(post, &[self.group.world_rank()])
    }

    fn check_present(&self, post: &Post, ranks: &[usize]) -> Result<()> {
        let lost: Vec<_> = ranks.iter().filter_map(|&r| Some((r, post.departure(r)?))).collect();
        if lost.is_empty() {
            return Ok(());
        }
        let report = format!("{} cannot finish{}", self.whose_call(), table(lost.iter().copied()));
        Err(Error::new(ErrorKind::RankLost, report).with_ranks(lost.iter().map(|&(rank, _)| rank)))
    }

    fn check_time(&self, absent: &[usize]) -> Result<()> {
        let Some(limit) = self.clock.expired() else { return Ok(()) };
        let mut absent = absent.to_vec();
        absent.sort_unstable();
        let report = format!("{} waited {limit:?} for {}", self.whose_call(), RankList(&absent));
        Err(Error::new(ErrorKind::TimedOut, report).with_ranks(absent))
    }

    fn whose_call(&self) -> String {
        format!("rank {}, {}", self.group.world_rank(), self.call)
    }

    /// The other members, as ranks of the world.
    pub(crate) fn others(&self) -> Vec<usize> {
        self.group.peers().map(|peer| self.group.members[peer]).collect()
    }

    /// Makes `attempt` on each pass until it succeeds.
    pub(crate) async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Post) -> Result<T, Waiting>,
    ) -> Result<T> {
        poll_fn(|_| {
            let mut post = self.group.hub.post();
            match attempt(&mut post) {
                Ok(value) => Poll::Ready(Ok(value)),
                Err(waiting) => match self.may_wait(&post, &waiting) {
                    Ok(()) => Poll::Pending,
                    Err(error) => Poll::Ready(Err(error)),
                },
            }
        })
        .await
    }

    fn may_wait(&self, post: &Post, waiting: &Waiting) -> Result<()> {
        self.check(post)?;
        let (Waiting::ForAll(ranks) | Waiting::ForAny(ranks)) = waiting;
        let hopeful = matches!(waiting, Waiting::ForAny(_))
            && ranks.iter().any(|&rank| post.departure(rank).is_none());
        if !hopeful {
            self.check_present(post, ranks)?;
        }
        self.check_time(ranks)
    }

    /// Takes the next letter of each of `peers`, once all are there and `fits` accepts them.
    async fn letters(
        &self,
        peers: &[usize],
        fits: impl Fn(usize, &Letter) -> bool,
    ) -> Result<Vec<Letter>> {
        let senders = || peers.iter().map(|&peer| self.group.members[peer]);
        let taken = self.until(|post| {
            let mut absent = Vec::new();
            for (index, from) in senders().enumerate() {
                match post.peek(self.address, Some(from)) {
                    Some(letter) if !fits(index, letter) => return Ok(Err(self.misfit(from))),
                    Some(_) => {}
                    None => absent.push(from),
                }
            }
            if !absent.is_empty() {
                return Err(Waiting::ForAll(absent));
            }
            Ok(Ok(senders().filter_map(|from| post.take(self.address, from)).collect()))
        });
        taken.await?
    }

    fn misfit(&self, sender: usize) -> Error {
        self.group.abort(format!(
            "{}: rank {sender} made a different call; without the mismatch check, which would say \
             how, that ends the group",
            self.whose_call()
        ))
    }

    pub(crate) fn write(&self, peer: usize, note: &[u8]) {
        self.group.hub.post().write(self.group.members[peer], self.address, note);
    }

    pub(crate) async fn read(&self, peers: &[usize]) -> Result<Vec<Letter>> {
        self.letters(peers, |_, letter| letter.stamp == NOTE).await
    }

    /// Gives `note` to every rank, and returns every rank's, in rank order.
    pub(crate) async fn share(&self, note: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.group.peers().for_each(|peer| self.write(peer, &note));
        let peers: Vec<usize> = (0..self.group.size()).filter(|&r| r != self.group.rank).collect();
        let letters = self.read(&peers).await?;
        let mut notes: Vec<_> = letters.iter().map(|letter| letter.note().to_vec()).collect();
        notes.insert(self.group.rank, note);
        Ok(notes)
    }

    /// The most bytes that go to one peer in one round. It keeps counts far below 2^31, and bounds
    /// both the scratch of a reduction and what must be drained after a failure.
    pub(crate) fn window(&self) -> usize {
        ((64 << 20) / self.group.size().next_power_of_two()).clamp(32 << 10, 512 << 10)
    }

    /// Sends and receives spans of any length, at most one each way for each peer.
    pub(crate) async fn exchange(
        &self,
        stamp: Stamp,
        sends: &[(usize, Span)],
        receives: &[(usize, Span)],
    ) -> Result<()> {
        let longest = sends.iter().chain(receives).map(|(_, span)| span.len()).max();
        for round in 0..longest.unwrap_or(0).div_ceil(self.window()) {
            let windows = |spans: &[(usize, Span)]| {
                let windows =
                    spans.iter().map(|&(to, span)| (to, span.window(round, self.window())));
                windows.filter(|(_, span)| span.len() > 0).unzip()
            };
            self.round(stamp, windows(sends), windows(receives)).await?;
        }
        Ok(())
    }

    async fn round(
        &self,
        stamp: Stamp,
        (to, inputs): (Vec<usize>, Vec<Span>),
        (from, outputs): (Vec<usize>, Vec<Span>),
    ) -> Result<()> {
        let mut requests: Vec<Request> = {
            let mut post = self.group.hub.post();
            self.check(&post)?;
            let send =
                |(peer, data)| post.send(self.group.members[peer], (self.address, stamp), data);
            to.iter().copied().zip(inputs).filter_map(send).collect()
        };
        let fits = |index: usize, letter: &Letter| {
            (letter.stamp, letter.len()) == (stamp, outputs[index].len())
        };
        let received = self.letters(&from, fits).await.map(|letters| {
            let receive = |(letter, &span): (Letter, _)| letter.receive(span);
            requests.extend(letters.into_iter().zip(&outputs).filter_map(receive));
        });
        self.complete(requests, &to, received).await
    }

    /// Waits until MPI has finished with the memory of `requests`, which `peers` must help with,
    /// however the call has fared `so_far`.
    pub(crate) async fn complete(
        &self,
        mut requests: Vec<Request>,
        peers: &[usize],
        so_far: Result<()>,
    ) -> Result<()> {
        let mut finished = |post: &mut Post| {
            requests.retain_mut(|request| !request.test());
            post.lively |= !requests.is_empty();
            requests.is_empty()
        };
        // A peer that has left may have done its part, and if not it still drains its mail.
        let awaited = |post: &Post| {
            let ranks = peers.iter().map(|&peer| self.group.members[peer]);
            Waiting::ForAll(ranks.filter(|&rank| post.departure(rank).is_none()).collect())
        };
        let attempt = |post: &mut Post| if finished(post) { Ok(()) } else { Err(awaited(post)) };
        let result = if so_far.is_ok() { self.until(attempt).await } else { so_far };
        let Err(error) = &result else { return result };

        self.group.end(error);
        let since = Instant::now();
        poll_fn(|_| match finished(&mut self.group.hub.post()) {
            true => Poll::Ready(()),
            false if since.elapsed() < GRACE => Poll::Pending,
            false => wire::end_job(&format!("{error}\nMPI still holds the call's buffers")),
        })
        .await;
        result
    }
}
