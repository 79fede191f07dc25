//! The waits that calls are made of. Each ends with an error if the group does, if a rank that it
//! needs has left, or at the time limit.

use std::fmt::Display;
use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use ruccl_core::backend::{Encode, RankList, table};
use ruccl_core::{Error, ErrorKind, Result};

use crate::control::{Control, Readiness};
use crate::endpoint::Endpoint;
use crate::group::Group;
use crate::packet::{CONTROL, Envelope, Packet, Signature, Topic};
use crate::raw::{self, Request};
use crate::span::Span;

/// How long a failed rank gives its peers to hear of it and answer.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

/// Why an attempt must be made again. The ranks are the world's.
pub(crate) enum Waiting {
    ForAll(Vec<usize>),
    ForAny(Vec<usize>),
}

/// One call's connection to its peers, which are named by their ranks in the group.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) group: &'a Group,
    pub(crate) envelope: Envelope,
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
        Self { group, envelope, control, call }
    }

    /// The same call's context for packets on another topic.
    pub(crate) fn on(self, topic: Topic, number: u64) -> Self {
        Self { envelope: Envelope { topic, number, ..self.envelope }, ..self }
    }

    /// Fails if the group has ended, or if this rank has left.
    pub(crate) fn check(&self, endpoint: &Endpoint) -> Result<()> {
        // A shrink is how one goes on from a group that has ended.
        let ended =
            endpoint.failure(self.group.id).filter(|_| self.envelope.topic != Topic::Shrink);
        ended.cloned().map_or(Ok(()), Err)?;
        self.check_present(endpoint, &[self.group.world_rank()])
    }

    pub(crate) fn check_present(&self, endpoint: &Endpoint, ranks: &[usize]) -> Result<()> {
        let lost: Vec<_> =
            ranks.iter().filter_map(|&r| Some((r, endpoint.departure(r)?.text()))).collect();
        if lost.is_empty() {
            return Ok(());
        }
        let report =
            format!("{} cannot finish{}", self.rank_and_call(), table(lost.iter().copied()));
        Err(Error::new(ErrorKind::RankLost, report).with_ranks(lost.iter().map(|&(rank, _)| rank)))
    }

    fn check_time(&self, absent: &[usize]) -> Result<()> {
        self.control.expired_limit().map_or(Ok(()), |limit| Err(self.timed_out(limit, absent)))
    }

    pub(crate) fn timed_out(&self, limit: Duration, absent: &[usize]) -> Error {
        let mut absent = absent.to_vec();
        absent.sort_unstable();
        let report = format!("{} waited {limit:?} for {}", self.rank_and_call(), RankList(&absent));
        Error::new(ErrorKind::TimedOut, report).with_ranks(absent)
    }

    fn rank_and_call(&self) -> String {
        format!("rank {}, {}", self.group.world_rank(), self.call)
    }

    /// The other members, as ranks of the world.
    pub(crate) fn others(&self) -> Vec<usize> {
        self.group.peers().map(|peer| self.group.members[peer]).collect()
    }

    /// Makes `attempt` on each pass until it succeeds.
    pub(crate) async fn until<T>(
        &self,
        mut attempt: impl FnMut(&mut Endpoint) -> Result<T, Waiting>,
    ) -> Result<T> {
        poll_fn(|_| {
            let mut endpoint = self.group.progress().endpoint();
            match attempt(&mut endpoint) {
                Ok(value) => Poll::Ready(Ok(value)),
                Err(waiting) => match self.may_wait(&endpoint, &waiting) {
                    Ok(()) => Poll::Pending,
                    Err(error) => Poll::Ready(Err(error)),
                },
            }
        })
        .await
    }

    fn may_wait(&self, endpoint: &Endpoint, waiting: &Waiting) -> Result<()> {
        self.check(endpoint)?;
        let (Waiting::ForAll(ranks) | Waiting::ForAny(ranks)) = waiting;
        let one_may_come = matches!(waiting, Waiting::ForAny(_))
            && ranks.iter().any(|&rank| endpoint.departure(rank).is_none());
        if !one_may_come && let Err(error) = self.check_present(endpoint, ranks) {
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
        self.check_time(ranks)
    }

    /// Takes the next packet of each of `peers`, once all are there and `fits` accepts them.
    async fn packets(
        &self,
        peers: &[usize],
        fits: impl Fn(usize, &Packet) -> bool,
    ) -> Result<Vec<Packet>> {
        let senders = || peers.iter().map(|&peer| self.group.members[peer]);
        let taken = self.until(|endpoint| {
            let mut absent = Vec::new();
            for (index, from) in senders().enumerate() {
                match endpoint.peek(self.envelope, Some(from)) {
                    Some(packet) if !fits(index, packet) => {
                        return Ok(Err(self.wrong_signature(from)));
                    }
                    Some(_) => {}
                    None => absent.push(from),
                }
            }
            if !absent.is_empty() {
                return Err(Waiting::ForAll(absent));
            }
            Ok(Ok(senders().filter_map(|from| endpoint.take(self.envelope, from)).collect()))
        });
        taken.await?
    }

    fn wrong_signature(&self, sender: usize) -> Error {
        self.group.aborted(format!(
            "{}: rank {sender} made a different call; without the mismatch check, which would say \
             how, that ends the group",
            self.rank_and_call()
        ))
    }

    pub(crate) fn write(&self, peer: usize, value: &impl Encode) {
        self.group.progress().endpoint().write(self.group.members[peer], self.envelope, value);
    }

    /// Waits for the next value that each of `peers` writes.
    pub(crate) async fn read<T: Encode>(&self, peers: &[usize]) -> Result<Vec<T>> {
        let packets = self.packets(peers, |_, packet| packet.header.signature == CONTROL).await?;
        packets.iter().map(Packet::decode).collect()
    }

    /// Gives `value` to every rank, and returns every rank's, in rank order.
    pub(crate) async fn all_gather<T: Encode>(&self, value: T) -> Result<Vec<T>> {
        self.group.peers().for_each(|peer| self.write(peer, &value));
        let peers: Vec<usize> = (0..self.group.size()).filter(|&r| r != self.group.rank).collect();
        let mut values = self.read(&peers).await?;
        values.insert(self.group.rank, value);
        Ok(values)
    }

    /// The most bytes that go to one peer in one round. It keeps counts far below 2^31, and bounds
    /// both the scratch of a reduction and what must be drained after a failure.
    pub(crate) fn window(&self) -> usize {
        ((64 << 20) / self.group.size().next_power_of_two()).clamp(32 << 10, 512 << 10)
    }

    /// Sends and receives spans of any length, at most one each way for each peer.
    pub(crate) async fn exchange(
        &self,
        signature: Signature,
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
            self.round(signature, windows(sends), windows(receives)).await?;
        }
        Ok(())
    }

    async fn round(
        &self,
        signature: Signature,
        (to, inputs): (Vec<usize>, Vec<Span>),
        (from, outputs): (Vec<usize>, Vec<Span>),
    ) -> Result<()> {
        let mut requests: Vec<Request> = {
            let mut endpoint = self.group.progress().endpoint();
            self.check(&endpoint)?;
            let send = |(peer, data)| {
                endpoint.send(self.group.members[peer], (self.envelope, signature), data)
            };
            to.iter().copied().zip(inputs).filter_map(send).collect()
        };
        let fits = |index: usize, packet: &Packet| {
            (packet.header.signature, packet.len()) == (signature, outputs[index].len())
        };
        let received = self.packets(&from, fits).await.map(|packets| {
            let receive = |(packet, &span): (Packet, _)| packet.receive(span);
            requests.extend(packets.into_iter().zip(&outputs).filter_map(receive));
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
        let mut finished = |endpoint: &mut Endpoint| {
            requests.retain_mut(|request| !request.test());
            endpoint.is_busy |= !requests.is_empty();
            requests.is_empty()
        };
        // A peer that has left may have done its part, and if not it still discards what it is sent.
        let awaited = |endpoint: &Endpoint| {
            let ranks = peers.iter().map(|&peer| self.group.members[peer]);
            Waiting::ForAll(ranks.filter(|&rank| endpoint.departure(rank).is_none()).collect())
        };
        let attempt = |endpoint: &mut Endpoint| {
            if finished(endpoint) { Ok(()) } else { Err(awaited(endpoint)) }
        };
        let result = if so_far.is_ok() { self.until(attempt).await } else { so_far };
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
