//! Where sends meet receives.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use ruccl_core::backend::{Claim, Direction, Outcome};
use ruccl_core::{Error, ErrorKind, Result};

use super::channel::{Channels, LARGEST_GROUP};
use super::gate::Gate;
use super::meeting::Success;
use super::posting::{Posting, Resolution};
use super::queue::{Half, Pattern, Queue};
use crate::sync::{AtomicU64, Mutex, Ordering, Padded};

/// The unmatched messages of which one member is the receiver.
pub(crate) struct Mailbox {
    pub(crate) channels: Channels,
    /// In a group with channels, a bit for each member whose sends, or receives from whom, are queued.
    senders: AtomicU64,
    queues: Padded<Mutex<Queues>>,
}

struct Queues {
    sends: Queue,
    /// Receives and probes.
    recvs: Queue,
    /// Sends that probes have claimed, until their receives come.
    claimed: BTreeMap<Claim, Arc<Posting>>,
    /// In a group with channels, how many halves name each sender, and lastly how many name none.
    counts: Box<[usize]>,
}

/// What became of a half that was posted.
#[derive(Default)]
pub(crate) struct Arrival {
    /// The other half, which has been taken out for the caller to lead.
    pub(crate) other: Option<Arc<Posting>>,
    /// Probes that have been taken out, each with the send that it asks about.
    pub(crate) probes: Vec<(Arc<Posting>, Outcome)>,
}

impl Mailbox {
    /// A mailbox in a group of `size`.
    pub(crate) fn new(size: usize) -> Self {
        let counts = vec![0; if size <= LARGEST_GROUP { size + 1 } else { 0 }].into();
        let (sends, recvs) = (Queue::new(true), Queue::new(false));
        let queues = Mutex::new(Queues { sends, recvs, claimed: BTreeMap::new(), counts });
        Self { channels: Channels::default(), senders: AtomicU64::new(0), queues: Padded(queues) }
    }

    /// Whether it holds a send of `sender`, or a receive that might take one. A thread is sure to see
    /// what it has posted itself. The group must have channels.
    #[inline]
    pub(crate) fn has_halves_of(&self, sender: usize) -> bool {
        self.senders.load(Ordering::Relaxed) >> sender & 1 != 0
    }

    /// Counts a half with this `pattern` in or out.
    fn count(&self, counts: &mut [usize], pattern: Pattern, change: isize) {
        let Some(open) = counts.len().checked_sub(1) else { return };
        let count = &mut counts[pattern.sender.unwrap_or(open)];
        *count = count.wrapping_add_signed(change);
        if *count == usize::from(change > 0) {
            let bits = counts[..open].iter().rfold(0, |bits, &it| bits << 1 | u64::from(it > 0));
            self.senders.store(if counts[open] > 0 { u64::MAX } else { bits }, Ordering::Relaxed);
        }
    }

    /// Matches or queues `posting`, unless the `gate` is closed. Each half takes the oldest that fits.
    pub(crate) fn post(
        &self,
        gate: &Gate,
        posting: &Arc<Posting>,
        pattern: Pattern,
    ) -> Result<Arrival> {
        let Queues { sends, recvs, claimed, counts } = &mut *self.queues.lock();
        gate.check()?;
        let mut arrival = Arrival::default();
        if let Some(claim) = posting.message().claimed {
            let problem = || Error::new(ErrorKind::InvalidArgument, "no probe made this claim");
            return Ok(Arrival {
                other: Some(claimed.remove(&claim).ok_or_else(problem)?),
                ..arrival
            });
        }
        let is_send = posting.message().direction == Direction::Send;
        let (own, others) = if is_send { (sends, recvs) } else { (recvs, sends) };
        let serial = posting.returned_serial().unwrap_or_else(|| own.next_serial());
        while let Some((found, other)) = others.find(pattern) {
            if posting.only_looks() {
                arrival.probes.push((Arc::clone(posting), offer(&other.posting)));
                return Ok(arrival);
            }
            let other = others.remove(found).expect("it was just found");
            self.count(counts, other.pattern, -1);
            let (send, recv, place) = if is_send {
                (posting, &other.posting, serial)
            } else {
                (&other.posting, posting, found)
            };
            if recv.message().direction == Direction::Recv {
                recv.serial.store(place, Ordering::Relaxed);
                return Ok(Arrival { other: Some(other.posting), ..arrival });
            }
            let claim = NonZeroU64::new(place as u64).filter(|_| recv.message().claims).map(Claim);
            let mut outcome = offer(send);
            outcome.claim = claim;
            arrival.probes.push((Arc::clone(recv), outcome));
            if let Some(claim) = claim {
                claimed.insert(claim, Arc::clone(send));
                return Ok(arrival);
            }
        }
        own.insert(serial, Half { pattern, posting: Arc::clone(posting) });
        self.count(counts, pattern, 1);
        Ok(arrival)
    }

    /// Takes `posting` out, unless another thread has. Its owner holds it, so it is not dropped here.
    pub(crate) fn withdraw(&self, posting: &Posting) -> bool {
        let Queues { sends, recvs, counts, .. } = &mut *self.queues.lock();
        let queue = if posting.message().direction == Direction::Send { sends } else { recvs };
        queue.withdraw(posting).inspect(|half| self.count(counts, half.pattern, -1)).is_some()
    }

    /// The member behind each send with this tag.
    pub(crate) fn senders(&self, tag: Option<u32>) -> Vec<usize> {
        let any = Pattern { sender: None, tag, is_held: false };
        let sends = &self.queues.lock().sends;
        sends.iter().filter(|send| send.pattern.fits(any)).map(|send| send.posting.member).collect()
    }

    /// The oldest send that no receive has taken.
    pub(crate) fn oldest_send(&self) -> Option<Arc<Posting>> {
        self.queues.lock().sends.iter().next().map(|send| Arc::clone(&send.posting))
    }

    /// Takes every posting out, once the gate is closed. The counts are of no more use then.
    pub(crate) fn drain(&self) -> impl Iterator<Item = Arc<Posting>> {
        let Queues { sends, recvs, claimed, .. } = &mut *self.queues.lock();
        let queued = sends.drain().chain(recvs.drain()).map(|half| half.posting);
        queued.chain(std::mem::take(claimed).into_values())
    }
}

/// What a probe or a receive learns about `send`.
#[inline]
pub(crate) fn offer(send: &Posting) -> Outcome {
    let mut outcome = Outcome::default();
    (outcome.sender, outcome.len) = (send.member, send.message().region.len());
    (outcome.tag, outcome.header) = (send.message().tag, send.message().names.header().cloned());
    outcome
}

impl From<Outcome> for Resolution {
    fn from(outcome: Outcome) -> Self {
        Self::Ended(Ok(Success { outcome, launched: None }))
    }
}
