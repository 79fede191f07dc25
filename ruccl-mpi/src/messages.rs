//! Sends, receives and probes.
//!
//! The sender writes an offer, with a hash of what the halves must agree on, and with the data if
//! that is short. The receiver answers it, and only then does long data move. So a send waits for its
//! receive at every size, as it does on threads. If the hashes differ, the halves swap summaries and
//! both judge the pair. To cancel, a sender asks for its offer back.

use std::time::Duration;

use ruccl_core::backend::{Direction, Encode, Message, Outcome, Summary};
use ruccl_core::{Error, ErrorKind, Result};

use crate::agreement::hash;
use crate::context::{Context, Stop, Waiting};
use crate::control::Stage;
use crate::endpoint::{Endpoint, SHORT};
use crate::packet::{Answer, Packet, Signature, Topic};
use crate::span::Span;

#[derive(Clone, Copy)]
struct Offer {
    /// Numbers the packets that follow. It is encoded first, where a withdrawal looks for it.
    id: u64,
    /// The sender's rank in the group.
    sender: usize,
    tag: u32,
    len: usize,
    width: usize,
    /// See [`fingerprint`].
    fingerprint: u64,
}

impl Offer {
    const LEN: usize = 6 * size_of::<u64>();
}

impl Encode for Offer {
    #[inline]
    fn encode(&self, bytes: &mut Vec<u8>) {
        let Self { id, sender, tag, len, width, fingerprint } = *self;
        let words = [id, sender as u64, tag.into(), len as u64, width as u64, fingerprint];
        bytes.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }

    #[inline]
    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let cut = || Error::device("a peer sent a cut offer");
        let words = bytes.split_off(..Self::LEN).ok_or_else(cut)?.as_chunks().0;
        let [id, sender, tag, len, width, fingerprint] =
            std::array::from_fn(|index| u64::from_le_bytes(words[index]));
        let [sender, len, width] = [sender, len, width].map(|word| word as usize);
        Ok(Self { id, sender, tag: tag as u32, len, width, fingerprint })
    }
}

/// A word that two halves share only if they agree on all but the length, or 0 for a refusal.
#[inline]
fn fingerprint(message: &Message) -> u64 {
    if let (None, None, []) = (&message.refusal, message.declared, message.shape())
        && message.names.is_empty()
    {
        return message.element as u64 + 1;
    }
    let (names, declared) = (&message.names, message.declared.map(|it| it.to_string()));
    let all = (message.element, declared, message.width(), names.label(), names.group());
    if message.refusal.is_some() { 0 } else { hash((all, message.shape())) }
}

/// # Safety
///
/// The message's region is on the host, and stays lent until the future is complete.
#[inline]
pub(crate) async unsafe fn perform(context: Context<'_>, message: &Message) -> Result<Outcome> {
    let context = begin(context, message)?;
    let data = match message.refusal {
        // SAFETY: the region of a message without a refusal is lent, and only a receive writes it.
        None => unsafe { Span::of(message.region, message.element) },
        Some(_) => Span::EMPTY,
    };
    match (message.direction, message.peer) {
        (Direction::Send, Some(peer)) => send(&context, message, peer, data).await,
        (Direction::Probe, _) => {
            let offer = context.until(|endpoint| match find_offer(&context, endpoint, message) {
                Some(packet) => Ok(packet.decode()?),
                None => Err(no_offer(&context, message)),
            });
            Ok(report(&context, offer.await?, None))
        }
        _ => receive(&context, message, data).await,
    }
}

/// A rank that has returned has merely not sent, but nobody should poll for one that has failed.
/// `expired` is the time limit, if the program has done nothing but probe for that long.
pub(crate) async fn try_probe(
    context: Context<'_>,
    probe: &Message,
    expired: Option<Duration>,
) -> Result<Option<Outcome>> {
    let context = begin(context, probe)?;
    let senders = senders(&context, probe);
    {
        let endpoint = context.group.progress().endpoint();
        if let Some(packet) = find_offer(&context, &endpoint, probe) {
            return Ok(Some(report(&context, packet.decode()?, None)));
        }
        if endpoint.has_any_failed(&senders)
            && senders.iter().all(|&it| endpoint.departure(it).is_some())
        {
            context.check_present(&endpoint, &senders)?;
        }
    }
    let Some(limit) = expired else { return Ok(None) };
    Err(context.time_out(limit, senders).await)
}

/// The context for offers with the message's tag, unless it has no peer to be matched with.
#[inline]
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

#[inline]
async fn send(
    context: &Context<'_>,
    message: &Message,
    peer: usize,
    data: Span,
) -> Result<Outcome> {
    let (tag, len, width) = (message.tag, message.region.len(), message.width());
    let (sender, fingerprint) = (context.group.rank, fingerprint(message));
    let mut offer = Offer { id: 0, sender, tag, len, width, fingerprint };
    let (to, mut has_asked) = (context.group.members[peer], false);
    let answer = context.until(|endpoint| {
        if offer.id == 0 {
            offer.id = endpoint.unique_id();
            endpoint.write_with(to, context.envelope, |bytes| {
                offer.encode(bytes);
                data.part(0..if data.len() <= SHORT { SHORT } else { 0 }).append_to(bytes);
            });
        }
        if let Some(packet) = endpoint.inbox.take(context.on(Topic::Answer, offer.id).envelope, to)
        {
            return Ok(packet.decode()?);
        }
        if is_cancelling(context, message) {
            if endpoint.departure(to).is_some() {
                return Ok(Answer::Withdrawn);
            } else if !std::mem::replace(&mut has_asked, true) {
                let withdrawal = context.on(Topic::Withdrawal, context.envelope.number);
                endpoint.write(to, withdrawal.envelope, &offer.id);
            }
        }
        Err(Waiting::For(to).into())
    });
    let answer = answer.await?;
    let delivery = context.on(Topic::Delivery, offer.id);
    if let Answer::Withdrawn = answer {
        return Err(withdraw(context));
    }
    commit(context, message);
    if let Answer::Doubted(receive) = answer {
        let own = message.summary();
        delivery.write(peer, &own);
        Message::judge_pair(&own, &receive, [context.group.world_rank(), to])?;
    }
    if data.len() > SHORT {
        Box::pin(deliver(delivery, message, peer, data)).await?;
    }
    Ok(report(context, offer, Some((peer, data))))
}

#[inline]
async fn receive(context: &Context<'_>, message: &Message, data: Span) -> Result<Outcome> {
    let own = fingerprint(message);
    let taken = context.until(|endpoint| {
        let Some(packet) = take_offer(context, endpoint, message) else {
            return Err(no_offer(context, message));
        };
        let offer: Offer = packet.decode()?;
        let room = message.region.len();
        let fits = offer.len == room || message.may_be_shorter && offer.len < room;
        let is_sure = fits && own != 0 && offer.fingerprint == own;
        let answer =
            if is_sure { Answer::Accepted } else { Answer::Doubted(message.summary().into()) };
        endpoint.write(packet.from, context.on(Topic::Answer, offer.id).envelope, &answer);
        Ok((offer, packet, answer))
    });
    let (offer, packet, answer) = taken.await?;
    commit(context, message);
    let delivery = context.on(Topic::Delivery, offer.id);
    if let Answer::Doubted(own) = answer {
        let send: Summary = Box::pin(delivery.read(offer.sender)).await?;
        Message::judge_pair(&send, &own, [packet.from, context.group.world_rank()])?;
    }
    let data = data.part(0..offer.len * message.element.size());
    match &packet.payload()[Offer::LEN..] {
        _ if data.len() > SHORT => Box::pin(deliver(delivery, message, offer.sender, data)).await?,
        sent if sent.len() == data.len() => data.fill(sent),
        _ => return Err(context.wrong_signature(packet.from)),
    }
    Ok(report(context, offer, Some((context.group.rank, data))))
}

/// Moves long data to or from `peer`, a window at a time.
async fn deliver(context: Context<'_>, message: &Message, peer: usize, data: Span) -> Result<()> {
    let (signature, window) = (Signature(hash((message.element, data.len()))), context.window());
    for index in 0..data.len().div_ceil(window) {
        let piece = (peer, data.window(index, window));
        match message.direction {
            Direction::Send => context.exchange(signature, &[piece], Vec::new()).await?,
            _ => context.exchange(signature, &[], vec![piece]).await?,
        }
    }
    Ok(())
}

/// What becomes of a receive or a probe that has found no offer.
#[inline]
fn no_offer(context: &Context<'_>, message: &Message) -> Stop {
    match message.peer {
        _ if is_cancelling(context, message) => withdraw(context).into(),
        Some(peer) => Waiting::For(context.group.members[peer]).into(),
        None => Waiting::ForAny(context.others()).into(),
    }
}

/// The earliest offer that suits a receive or a probe.
fn find_offer<'a>(
    context: &Context<'_>,
    endpoint: &'a Endpoint,
    message: &Message,
) -> Option<&'a Packet> {
    let from = message.peer.map(|peer| context.group.members[peer]);
    match message.any_tag {
        true => endpoint.inbox.peek_any_number(context.envelope, from),
        false => endpoint.inbox.peek(context.envelope, from),
    }
}

#[inline]
fn take_offer(
    context: &Context<'_>,
    endpoint: &mut Endpoint,
    message: &Message,
) -> Option<Box<Packet>> {
    let (envelope, from) = match message.peer {
        Some(peer) if !message.any_tag => (context.envelope, context.group.members[peer]),
        _ => find_offer(context, endpoint, message).map(|it| (it.header.envelope, it.from))?,
    };
    endpoint.inbox.take(envelope, from)
}

/// The ranks of the world that a receive or a probe waits for.
fn senders(context: &Context<'_>, message: &Message) -> Vec<usize> {
    message.peer.map_or_else(|| context.others(), |peer| vec![context.group.members[peer]])
}

#[inline]
fn is_cancelling(context: &Context<'_>, message: &Message) -> bool {
    message.background && context.control.stage() == Stage::Cancelling
}

/// A blocking message is committed from the start.
#[inline]
fn commit(context: &Context<'_>, message: &Message) {
    if message.background {
        context.control.set_stage(Stage::Committed);
    }
}

fn withdraw(context: &Context<'_>) -> Error {
    context.control.set_stage(Stage::Withdrawn);
    Error::new(ErrorKind::Cancelled, "the message was cancelled")
}

/// `delivered` is the receiver and the data, unless this was only a probe.
#[inline]
fn report(context: &Context<'_>, offer: Offer, delivered: Option<(usize, Span)>) -> Outcome {
    let (mut outcome, nodes) = (Outcome::default(), &context.group.plans.nodes);
    if let Some((receiver, data)) = delivered.filter(|&(receiver, _)| receiver != offer.sender) {
        let stats = &mut outcome.stats;
        (stats.steps, stats.transferred_bytes) = (usize::from(data.len() > 0), data.len());
        stats.inter_node_bytes = data.len() * usize::from(nodes[receiver] != nodes[offer.sender]);
    }
    (outcome.sender, outcome.tag) = (offer.sender, offer.tag);
    (outcome.len, outcome.width) = (offer.len, offer.width);
    outcome
}
