//! Sends, receives and probes.
//!
//! The sender writes an offer, the receiver answers it, and both judge the pair. Only then does
//! the data move. So a send waits for its receive at every size, as it does on threads. To cancel,
//! a sender asks for its offer back, and gets an empty answer unless a receive has taken it.

use std::time::Duration;

use ruccl_core::backend::{Direction, Encode, Message, Outcome, Summary};
use ruccl_core::{Error, ErrorKind, Result};

use crate::agreement::hash;
use crate::context::{Context, Waiting};
use crate::control::Stage;
use crate::endpoint::Endpoint;
use crate::packet::{Packet, Signature, Topic};
use crate::span::Span;
use crate::traffic::Traffic;

struct Offer {
    /// Numbers the packets that follow. It is encoded first, where a withdrawal looks for it.
    id: u64,
    /// The sender's rank in the group.
    sender: usize,
    tag: u32,
    len: usize,
    summary: Summary,
}

impl Encode for Offer {
    fn encode(&self, bytes: &mut Vec<u8>) {
        ((self.id, self.sender), (u64::from(self.tag), self.len)).encode(bytes);
        self.summary.encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let ((id, sender), (tag, len)): (_, (u64, _)) = Encode::decode(bytes)?;
        Ok(Self { id, sender, tag: tag as u32, len, summary: Encode::decode(bytes)? })
    }
}

pub(crate) async fn perform(
    context: Context<'_>,
    message: &Message,
    data: Span,
) -> Result<Outcome> {
    let context = begin(context, message)?;
    match (message.direction, message.peer) {
        (Direction::Send, Some(peer)) => send(context, message, peer, data).await,
        (Direction::Probe, _) => {
            Ok(report(&context, &wait_for_offer(context, message).await?, None))
        }
        _ => receive(context, message, data).await,
    }
}

/// A rank that has returned has merely not sent, but nobody should poll for one that has failed.
/// `expired` is the time limit, if the program has done nothing but probe for that long.
pub(crate) fn try_probe(
    context: Context<'_>,
    probe: &Message,
    expired: Option<Duration>,
) -> Result<Option<Outcome>> {
    let context = begin(context, probe)?;
    let endpoint = context.group.progress().endpoint();
    if let Some(packet) = find_offer(&context, &endpoint, probe) {
        return Ok(Some(report(&context, &packet.decode()?, None)));
    }
    let senders = senders(&context, probe);
    if endpoint.has_any_failed(&senders)
        && senders.iter().all(|&it| endpoint.departure(it).is_some())
    {
        context.check_present(&endpoint, &senders)?;
    }
    expired.map_or(Ok(None), |limit| Err(context.timed_out(limit, &senders)))
}

/// The context for offers with the message's tag, unless it has no peer to be matched with.
fn begin<'a>(context: Context<'a>, message: &Message) -> Result<Context<'a>> {
    context.check(&context.group.progress().endpoint())?;
    match (message.peer, &message.refusal) {
        (Some(peer), Some(refusal)) if peer >= context.group.size() => {
            let rank = context.group.world_rank();
            Err(refusal.clone().context(format!("rank {rank}, {message}")).with_ranks([rank]))
        }
        _ => Ok(context.on(Topic::Offer, message.tag.into())),
    }
}

async fn send(context: Context<'_>, message: &Message, peer: usize, data: Span) -> Result<Outcome> {
    let (sender, id) = (context.group.rank, context.group.progress().endpoint().unique_id());
    let (tag, len) = (message.tag, message.region.len());
    let offer = Offer { id, sender, tag, len, summary: message.summary() };
    context.write(peer, &offer);
    let Some(answer) = wait_for_answer(context, peer, id).await? else {
        return Err(withdraw(&context));
    };
    context.control.set_stage(Stage::Committed);
    judge(&context, &offer, peer, &answer)?;
    let signature = signature(message, &offer);
    context.on(Topic::Delivery, id).exchange(signature, &[(peer, data)], &[]).await?;
    Ok(report(&context, &offer, Some((peer, data))))
}

/// The receive that took the offer `id`, or none if the offer has been withdrawn.
async fn wait_for_answer(context: Context<'_>, peer: usize, id: u64) -> Result<Option<Summary>> {
    let (peer, mut has_asked) = (context.group.members[peer], false);
    let answer = context.until(|endpoint| {
        if let Some(packet) = endpoint.take(context.on(Topic::Answer, id).envelope, peer) {
            return Ok(packet.decode());
        }
        if context.control.stage() == Stage::Cancelling {
            if endpoint.departure(peer).is_some() {
                return Ok(Ok(None));
            } else if !std::mem::replace(&mut has_asked, true) {
                let withdrawal = context.on(Topic::Withdrawal, context.envelope.number);
                endpoint.write(peer, withdrawal.envelope, &id);
            }
        }
        Err(Waiting::ForAll(vec![peer]))
    });
    answer.await?
}

async fn receive(context: Context<'_>, message: &Message, data: Span) -> Result<Outcome> {
    let (offer, answer) = (wait_for_offer(context, message).await?, message.summary());
    context.control.set_stage(Stage::Committed);
    context.on(Topic::Answer, offer.id).write(offer.sender, &Some(answer.clone()));
    judge(&context, &offer, context.group.rank, &answer)?;
    let (signature, data) =
        (signature(message, &offer), data.part(0..offer.len * message.element.size()));
    context.on(Topic::Delivery, offer.id).exchange(signature, &[], &[(offer.sender, data)]).await?;
    Ok(report(&context, &offer, Some((context.group.rank, data))))
}

/// Waits for an offer that suits a receive, which takes it, or a probe, which leaves it.
async fn wait_for_offer(context: Context<'_>, message: &Message) -> Result<Offer> {
    let offer = context.until(|endpoint| {
        let Some(packet) = find_offer(&context, endpoint, message) else {
            return match context.control.stage() {
                Stage::Cancelling => Ok(Err(withdraw(&context))),
                _ => Err(Waiting::ForAny(senders(&context, message))),
            };
        };
        let (offer, envelope, from) = (packet.decode(), packet.header.envelope, packet.from);
        if message.direction == Direction::Recv {
            endpoint.take(envelope, from);
        }
        Ok(offer)
    });
    offer.await?
}

/// The earliest offer that suits a receive or a probe.
fn find_offer<'a>(
    context: &Context<'_>,
    endpoint: &'a Endpoint,
    message: &Message,
) -> Option<&'a Packet> {
    let from = message.peer.map(|peer| context.group.members[peer]);
    match message.any_tag {
        true => endpoint.peek_any_number(context.envelope, from),
        false => endpoint.peek(context.envelope, from),
    }
}

/// The ranks of the world that a receive or a probe waits for.
fn senders(context: &Context<'_>, message: &Message) -> Vec<usize> {
    message.peer.map_or_else(|| context.others(), |peer| vec![context.group.members[peer]])
}

fn withdraw(context: &Context<'_>) -> Error {
    context.control.set_stage(Stage::Withdrawn);
    Error::new(ErrorKind::Cancelled, "the message was cancelled")
}

fn judge(context: &Context<'_>, offer: &Offer, receiver: usize, answer: &Summary) -> Result<()> {
    let ranks = [offer.sender, receiver].map(|rank| context.group.members[rank]);
    Message::judge_pair(&offer.summary, answer, ranks)
}

fn signature(message: &Message, offer: &Offer) -> Signature {
    Signature { form: 0, element: hash(format_args!("{}", message.element)), len: offer.len }
}

/// `delivered` is the receiver and the data, unless this was only a probe.
fn report(context: &Context<'_>, offer: &Offer, delivered: Option<(usize, Span)>) -> Outcome {
    let mut traffic = Traffic::new(&context.group.nodes);
    if let Some((receiver, data)) = delivered {
        traffic.between(offer.sender, receiver, data.len());
    }
    let mut outcome = Outcome::default();
    (outcome.stats, outcome.width) = (traffic.stats(), offer.summary.width);
    (outcome.sender, outcome.tag, outcome.len) = (offer.sender, offer.tag, offer.len);
    outcome
}
