//! Sends and receives.
//!
//! The sender writes an offer, the receiver answers it, and both judge the pair. Only then does
//! the data move. So a send waits for its receive at every size, as it does on threads.

use ruccl_core::Result;
use ruccl_core::backend::{Direction, Encode, Message, Outcome, Summary};

use crate::agreement::hash;
use crate::context::{Context, Waiting};
use crate::packet::{Signature, Topic};
use crate::span::Span;
use crate::traffic::Traffic;

struct Offer {
    /// The sender's rank in the group.
    sender: usize,
    /// Names this transfer in the packets that follow.
    id: u64,
    len: usize,
    summary: Summary,
}

impl Encode for Offer {
    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.id, (self.sender, self.len)).encode(bytes);
        self.summary.encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let (id, (sender, len)) = Encode::decode(bytes)?;
        Ok(Self { id, sender, len, summary: Encode::decode(bytes)? })
    }
}

pub(crate) async fn perform(
    context: Context<'_>,
    message: &Message,
    data: Span,
) -> Result<Outcome> {
    let context = context.on(Topic::Offer, message.tag.into());
    context.check(&context.group.progress.endpoint())?;
    match (message.direction, message.peer, &message.refusal) {
        // There is nobody to meet.
        (_, Some(peer), Some(refusal)) if peer >= context.group.size() => {
            let rank = context.group.world_rank();
            Err(refusal.clone().context(format!("rank {rank}, {message}")).with_ranks([rank]))
        }
        (Direction::Send, Some(peer), _) => send(context, message, peer, data).await,
        (Direction::Probe, ..) => Ok(report(&context, &find_offer(context, message).await?, None)),
        _ => receive(context, message, data).await,
    }
}

async fn send(context: Context<'_>, message: &Message, peer: usize, data: Span) -> Result<Outcome> {
    let (sender, id) = (context.group.rank, context.group.progress.endpoint().unique_id());
    let offer = Offer { sender, id, len: message.region.len(), summary: message.summary() };
    context.write(peer, &offer);
    let answers = context.on(Topic::Answer, id).read(&[peer]).await?;
    judge(&context, &offer, peer, &answers[0])?;
    context.on(Topic::Delivery, id).exchange(signature(message), &[(peer, data)], &[]).await?;
    Ok(report(&context, &offer, Some((peer, data))))
}

async fn receive(context: Context<'_>, message: &Message, data: Span) -> Result<Outcome> {
    let (offer, summary) = (find_offer(context, message).await?, message.summary());
    let Offer { sender, id, .. } = offer;
    context.on(Topic::Answer, id).write(sender, &summary);
    judge(&context, &offer, context.group.rank, &summary)?;
    context.on(Topic::Delivery, id).exchange(signature(message), &[], &[(sender, data)]).await?;
    Ok(report(&context, &offer, Some((context.group.rank, data))))
}

/// Waits for an offer that suits a receive, which takes it, or a probe, which leaves it.
async fn find_offer(context: Context<'_>, message: &Message) -> Result<Offer> {
    let wanted = message.peer.map(|peer| context.group.members[peer]);
    context
        .until(|endpoint| {
            let Some(packet) = endpoint.peek(context.envelope, wanted) else {
                return Err(Waiting::ForAny(
                    wanted.map_or_else(|| context.others(), |rank| vec![rank]),
                ));
            };
            let (offer, from) = (packet.decode(), packet.from);
            if message.direction == Direction::Recv {
                endpoint.take(context.envelope, from);
            }
            Ok(offer)
        })
        .await?
}

fn judge(context: &Context<'_>, offer: &Offer, receiver: usize, answer: &Summary) -> Result<()> {
    let ranks = [offer.sender, receiver].map(|rank| context.group.members[rank]);
    Message::judge_pair(&offer.summary, answer, ranks)
}

fn signature(message: &Message) -> Signature {
    (hash(format_args!("{}", message.element)), message.region.len())
}

/// `delivered` is the receiver and the data, unless this was only a probe.
fn report(context: &Context<'_>, offer: &Offer, delivered: Option<(usize, Span)>) -> Outcome {
    let mut traffic = Traffic::new(&context.group.nodes);
    if let Some((receiver, data)) = delivered {
        traffic.between(offer.sender, receiver, data.len());
    }
    let mut outcome = Outcome::default();
    (outcome.stats, outcome.sender, outcome.len) = (traffic.stats(), offer.sender, offer.len);
    outcome
}
