//! Sends and receives.
//!
//! The sender writes an offer, the receiver answers it, and both judge the pair. Only then does
//! the data move. So a send waits for its receive at every size, as it does on threads.

use ruccl_core::backend::{Direction, Message, Outcome, Summary};
use ruccl_core::{ElementType, Result};

use crate::codec::{Reader, Writer, code};
use crate::line::{Line, Waiting};
use crate::post::{Stamp, Topic};
use crate::span::Span;
use crate::traffic::Traffic;

struct Offer {
    /// The sender's rank in the group.
    sender: usize,
    /// Names this transfer in the letters that follow.
    ticket: u64,
    len: usize,
    summary: Summary,
}

impl Offer {
    fn write(&self) -> Vec<u8> {
        let writer = Writer::default().word(self.sender as u64).word(self.ticket);
        writer.word(self.len as u64).summary(&self.summary).0
    }

    fn read(note: &[u8]) -> Self {
        let mut reader = Reader(note);
        let (sender, ticket) = (reader.size(), reader.word());
        Self { sender, ticket, len: reader.size(), summary: reader.summary() }
    }
}

pub(crate) async fn perform(line: Line<'_>, message: &Message, data: Span) -> Result<Outcome> {
    let line = line.on(Topic::Offer, message.tag.into());
    line.check(&line.group.hub.post())?;
    match (message.direction, message.peer, &message.refusal) {
        // There is nobody to meet.
        (_, Some(peer), Some(refusal)) if peer >= line.group.size() => {
            let rank = line.group.world_rank();
            Err(refusal.clone().context(format!("rank {rank}, {message}")).with_ranks([rank]))
        }
        (Direction::Send, Some(peer), _) => send(line, message, peer, data).await,
        (Direction::Probe, ..) => Ok(report(&line, &find_offer(line, message).await?, None)),
        _ => receive(line, message, data).await,
    }
}

async fn send(line: Line<'_>, message: &Message, peer: usize, data: Span) -> Result<Outcome> {
    let (sender, ticket) = (line.group.rank, line.group.hub.post().fresh_name());
    let offer = Offer { sender, ticket, len: message.region.len(), summary: message.summary() };
    line.write(peer, &offer.write());
    let answers = line.on(Topic::Answer, ticket).read(&[peer]).await?;
    judge(&line, &offer, peer, &Reader(answers[0].note()).summary())?;
    line.on(Topic::Delivery, ticket).exchange(stamp(message), &[(peer, data)], &[]).await?;
    Ok(report(&line, &offer, Some((peer, data))))
}

async fn receive(line: Line<'_>, message: &Message, data: Span) -> Result<Outcome> {
    let (offer, summary) = (find_offer(line, message).await?, message.summary());
    let Offer { sender, ticket, .. } = offer;
    line.on(Topic::Answer, ticket).write(sender, &Writer::default().summary(&summary).0);
    judge(&line, &offer, line.group.rank, &summary)?;
    line.on(Topic::Delivery, ticket).exchange(stamp(message), &[], &[(sender, data)]).await?;
    Ok(report(&line, &offer, Some((line.group.rank, data))))
}

/// Waits for an offer that suits a receive, which takes it, or a probe, which leaves it.
async fn find_offer(line: Line<'_>, message: &Message) -> Result<Offer> {
    let wanted = message.peer.map(|peer| line.group.members[peer]);
    line.until(|post| {
        let Some(letter) = post.peek(line.address, wanted) else {
            return Err(Waiting::ForAny(wanted.map_or_else(|| line.others(), |rank| vec![rank])));
        };
        let (offer, from) = (Offer::read(letter.note()), letter.from);
        if message.direction == Direction::Recv {
            post.take(line.address, from);
        }
        Ok(offer)
    })
    .await
}

fn judge(line: &Line<'_>, offer: &Offer, receiver: usize, answer: &Summary) -> Result<()> {
    let ranks = [offer.sender, receiver].map(|rank| line.group.members[rank]);
    Message::judge_pair(&offer.summary, answer, ranks)
}

fn stamp(message: &Message) -> Stamp {
    [code(ElementType::ALL, message.element), message.region.len() as u64]
}

/// `delivered` is the receiver and the data, unless this was only a probe.
fn report(line: &Line<'_>, offer: &Offer, delivered: Option<(usize, Span)>) -> Outcome {
    let mut traffic = Traffic::new(&line.group.nodes);
    if let Some((receiver, data)) = delivered {
        traffic.between(offer.sender, receiver, data.len());
    }
    let mut outcome = Outcome::default();
    (outcome.stats, outcome.sender, outcome.len) = (traffic.stats(), offer.sender, offer.len);
    outcome
}
