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
    /// None for a receive from any member.
    sender: Option<usize>,
    tag: u32,
    posting: Arc<Posting>,
}

impl Half {
    fn fits(&self, sender: Option<usize>, tag: u32) -> bool {
        self.tag == tag && self.sender.zip(sender).is_none_or(|(own, other)| own == other)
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
    /// Matches or queues `posting`, unless the `gate` is closed. `sender` is that of its message:
    /// for a receive, the member that it must take, if not any.
    pub(super) fn post(
        &self,
        gate: &Gate,
        posting: &Arc<Posting>,
        sender: Option<usize>,
    ) -> Result<Arrival> {
        let (direction, tag) = (posting.message().direction, posting.message().tag);
        let Queues { sends, recvs } = &mut *self.0.lock();
        gate.check()?;
        let (own, others) =
            if direction == Direction::Send { (sends, recvs) } else { (recvs, sends) };
        let mut arrival = Arrival::default();
        while let Some(index) = others.iter().position(|other| other.fits(sender, tag)) {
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
        own.push_back(Half { sender, tag, posting: Arc::clone(posting) });
        Ok(arrival)
    }

    /// The member behind each send with this tag.
    pub(super) fn senders(&self, tag: u32) -> Vec<usize> {
        let sends = &self.0.lock().sends;
        sends.iter().filter(|send| send.tag == tag).filter_map(|send| send.sender).collect()
    }

    /// Takes every posting out.
    pub(super) fn drain(&self) -> impl Iterator<Item = Arc<Posting>> {
        let Queues { sends, recvs } = std::mem::take(&mut *self.0.lock());
        sends.into_iter().chain(recvs).map(|half| half.posting)
    }
}

/// What a probe learns about `send`.
fn offer(send: &Posting) -> Outcome {
    let mut outcome = Outcome::default();
    (outcome.sender, outcome.len) = (send.member, send.message().region.len());
    outcome
}

impl From<Outcome> for Resolution {
    fn from(outcome: Outcome) -> Self {
        Self::Ended(Ok(Success { outcome, launched: None }))
    }
}
