//! Where sends meet receives.

use std::collections::VecDeque;
use std::sync::Arc;

use ruccl_core::Result;
use ruccl_core::backend::{Direction, Outcome};

use super::gate::Gate;
use super::meeting::Success;
use super::posting::{Posting, Resolution};
use crate::sync::Mutex;

/// The unmatched messages of which one member is the receiver, oldest first.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    sends: VecDeque<Half>,
    /// Receives and probes.
    recvs: VecDeque<Half>,
}

struct Half {
    pattern: Pattern,
    posting: Arc<Posting>,
}

/// What decides which halves meet.
#[derive(Clone, Copy)]
pub(super) struct Pattern {
    /// None for a receive from any member.
    pub(super) sender: Option<usize>,
    /// None for a receive with any tag.
    pub(super) tag: Option<u32>,
    /// Whether it meets nothing until it is withdrawn and posted again.
    pub(super) is_held: bool,
}

impl Pattern {
    #[inline]
    fn fits(self, other: Self) -> bool {
        self.tag.zip(other.tag).is_none_or(|(own, other)| own == other)
            && self.sender.zip(other.sender).is_none_or(|(own, other)| own == other)
            && !(self.is_held || other.is_held)
    }
}

/// What became of a half that was posted.
#[derive(Default)]
pub(super) struct Arrival {
    /// The other half, which has been taken out for the caller to lead.
    pub(super) other: Option<Arc<Posting>>,
    /// Probes that have been taken out, each with the send that it asks about.
    pub(super) probes: Vec<(Arc<Posting>, Outcome)>,
}

impl Mailbox {
    /// Matches or queues `posting`, unless the `gate` is closed. Each half takes the oldest that fits.
    pub(super) fn post(
        &self,
        gate: &Gate,
        posting: &Arc<Posting>,
        pattern: Pattern,
    ) -> Result<Arrival> {
        let direction = posting.message().direction;
        let Queues { sends, recvs } = &mut *self.0.lock();
        gate.check()?;
        let (own, others) =
            if direction == Direction::Send { (sends, recvs) } else { (recvs, sends) };
        let mut arrival = Arrival::default();
        while let Some(index) = others.iter().position(|other| other.pattern.fits(pattern)) {
            if direction == Direction::Probe {
                arrival.probes.push((Arc::clone(posting), offer(&others[index].posting)));
                return Ok(arrival);
            }
            let other = others.remove(index).expect("it was just found").posting;
            if other.message().direction != Direction::Probe {
                return Ok(Arrival { other: Some(other), ..arrival });
            }
            arrival.probes.push((other, offer(posting)));
        }
        own.push_back(Half { pattern, posting: Arc::clone(posting) });
        Ok(arrival)
    }

    /// Takes `posting` out, unless another thread has. Its owner holds it, so it is not dropped here.
    pub(super) fn withdraw(&self, posting: &Posting) -> bool {
        let Queues { sends, recvs } = &mut *self.0.lock();
        let halves = if posting.message().direction == Direction::Send { sends } else { recvs };
        let index = halves.iter().rposition(|half| std::ptr::eq(&*half.posting, posting));
        index.and_then(|index| halves.remove(index)).is_some()
    }

    /// The member behind each send with this tag.
    pub(super) fn senders(&self, tag: Option<u32>) -> Vec<usize> {
        let (sends, any) = (&self.0.lock().sends, Pattern { sender: None, tag, is_held: false });
        sends.iter().filter(|send| send.pattern.fits(any)).map(|send| send.posting.member).collect()
    }

    /// Takes every posting out.
    pub(super) fn drain(&self) -> impl Iterator<Item = Arc<Posting>> {
        let Queues { sends, recvs } = std::mem::take(&mut *self.0.lock());
        sends.into_iter().chain(recvs).map(|half| half.posting)
    }
}

/// What a probe or a receive learns about `send`.
#[inline]
pub(super) fn offer(send: &Posting) -> Outcome {
    let mut outcome = Outcome::default();
    (outcome.sender, outcome.len) = (send.member, send.message().region.len());
    (outcome.tag, outcome.width) = (send.message().tag, send.message().width());
    outcome
}

impl From<Outcome> for Resolution {
    fn from(outcome: Outcome) -> Self {
        Self::Ended(Ok(Success { outcome, launched: None }))
    }
}
