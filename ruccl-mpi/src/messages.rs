//! Sends, receives and probes.
//!
//! The sender sends an *offer*. It holds a hash of the arguments that the send and the receive must
//! agree on, and the data if that is short. Long data moves only after the receiver has answered.
//! So a send waits for its receive at every size, as it does on threads. If the hashes differ, the
//! two sides exchange summaries, and both report the mismatch. To cancel, a sender asks for its
//! offer back.

use std::num::NonZeroU64;

use ruccl_core::backend::{Claim, Direction, Encode, Key, Message, Outcome, Summary};
use ruccl_core::{Error, ErrorKind, Result};

use crate::agreement::hash;
use crate::context::{Context, Stop, Trigger, Waiting};
use crate::control::{Control, Stage};
use crate::endpoint::{Endpoint, SHORT};
use crate::mailbox::{Offered, Pattern, Source};
use crate::packet::{Answer, Offer, Signature, Topic};
use crate::span::Span;

/// A hash of what a send and its receive must agree on, except the length. It is 0 for a refusal.
#[inline]
fn fingerprint(message: &Message) -> u64 {
    let key = Key { len: Some(0), ..message.key() };
    match key.as_simple_message() {
        _ if message.refusal.is_some() => 0,
        Some((code, _)) => u64::from(code) + 1,
        None => hash(key),
    }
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
        (Direction::Probe, _) => probe(&context, message).await,
        _ => receive(&context, message, data).await,
    }
}

async fn probe(context: &Context<'_>, probe: &Message) -> Result<Outcome> {
    let pattern = pattern(context, probe);
    let found = context.retry(Trigger::Other, |endpoint| {
        let Some(offer) = endpoint.mailbox.find(pattern) else {
            // A probe always blocks, so a process has no more of them than it has threads.
            endpoint.schedule.polling.join(context.control.task);
            return Err(no_offer(context, probe));
        };
        let mut outcome = report(context, offer, None);
        outcome.header = endpoint.mailbox.header(offer)?;
        if probe.claims {
            endpoint.mailbox.claim(offer.id);
            outcome.claim = NonZeroU64::new(offer.id).map(Claim);
        }
        Ok(outcome)
    });
    found.await
}

/// Polling for a rank that has failed is an error. Polling for one that has returned finds nothing.
pub(crate) fn try_probe(context: Context<'_>, probe: &Message) -> Result<Option<Outcome>> {
    let context = begin(context, probe)?;
    let mut endpoint = context.group.progress().endpoint();
    if let Some(offer) = endpoint.mailbox.find(pattern(&context, probe)) {
        endpoint.watch.end_poll(probe.site);
        return Ok(Some(report(&context, offer, None)));
    }
    let senders = senders(&context, probe);
    if endpoint.has_any_failed(&senders)
        && senders.iter().all(|&it| endpoint.departure(it).is_some())
    {
        context.check_present(&endpoint, &senders)?;
    }
    context.note_poll(&mut endpoint, &Waiting::ForAny(senders), probe.site).map(|()| None)
}

/// The context for offers, unless the message has no peer to be matched with.
#[inline]
fn begin<'a>(context: Context<'a>, message: &Message) -> Result<Context<'a>> {
    context.check(&context.group.progress().endpoint())?;
    match (message.peer, &message.refusal) {
        (Some(peer), Some(refusal)) if peer >= context.group.size() => {
            let rank = context.group.world_rank();
            Err(refusal.clone().context(format!("rank {rank}, {message}")).with_ranks([rank]))
        }
        _ => Ok(context.on(Topic::Offer, 0)),
    }
}

#[inline]
async fn send(
    context: &Context<'_>,
    message: &Message,
    peer: usize,
    data: Span,
) -> Result<Outcome> {
    let (tag, len) = (message.tag, message.region.len());
    let (sender, fingerprint) = (context.group.rank, fingerprint(message));
    let to = context.group.members[peer];
    let offer = {
        let header = message.names.header().map(|words| words.to_bytes()).unwrap_or_default();
        let header_bytes = header.len() as u32;
        let mut endpoint = context.group.progress().endpoint();
        let offer = Offer { id: endpoint.unique_id(), sender, tag, header_bytes, len, fingerprint };
        endpoint.write_with(to, context.envelope, |bytes| {
            offer.encode(bytes);
            bytes.extend_from_slice(&header);
            data.part(0..if data.len() <= SHORT { SHORT } else { 0 }).append_to(bytes);
        });
        offer
    };
    let (answers, mut has_asked) = (context.on(Topic::Answer, offer.id), false);
    let answer = answers.until(|endpoint| {
        if let Some(packet) = endpoint.inbox.take(answers.envelope, to) {
            return Ok(packet.decode()?);
        }
        if is_cancelling(context, message) || message.background && endpoint.is_returning {
            if endpoint.departure(to).is_some() {
                return Ok(Answer::Withdrawn);
            } else if !std::mem::replace(&mut has_asked, true) {
                endpoint.write_with(to, context.on(Topic::Withdrawal, offer.id).envelope, |_| {});
            }
        }
        Err(Waiting::For(to).into())
    });
    let answer = answer.await?;
    let delivery = context.on(Topic::Delivery, offer.id);
    if let Answer::Withdrawn = answer {
        if !is_cancelling(context, message) {
            let ranks = [context.group.world_rank(), to];
            context.group.process.report_lost_message(ranks, message);
        }
        return Err(withdraw(context.control));
    }
    if message.background {
        context.control.set_stage(Stage::Committed);
    }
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
    let (own, pattern) = (fingerprint(message), pattern(context, message));
    let taken = context.retry(Trigger::Other, |endpoint| {
        let offered @ Offered { entry, .. } = take_offer(context, endpoint, message, pattern)?;
        let (offer, room) = (entry.offer, message.region.len());
        let fits = offer.len == room || message.may_be_shorter && offer.len < room;
        let is_sure = fits && own != 0 && offer.fingerprint == own;
        let answer =
            if is_sure { Answer::Accepted } else { Answer::Doubted(message.summary().into()) };
        if let Source::Sender(_) = offered.source {
            endpoint.write(entry.from, context.on(Topic::Answer, offer.id).envelope, &answer);
        }
        Ok((offered, answer))
    });
    let (Offered { entry, source }, answer) = taken.await.inspect_err(|_| {
        context.group.progress().endpoint().mailbox.unpost(pattern, context.control.task);
    })?;
    if message.background {
        context.control.taken.get_or_init(|| entry);
        context.control.set_stage(Stage::Committed);
    }
    let (offer, ranks) = (entry.offer, [entry.from, context.group.world_rank()]);
    let delivery = context.on(Topic::Delivery, offer.id);
    if let Answer::Doubted(own) = answer {
        let send: Summary = match &source {
            Source::Sender(_) => Box::pin(delivery.read(offer.sender)).await?,
            Source::Returned(returned) => returned.send().summary(),
        };
        Message::judge_pair(&send, &own, ranks)?;
    }
    let data = data.part(0..offer.len * message.element.size());
    let sent = match &source {
        Source::Sender(_) if data.len() > SHORT => {
            Box::pin(deliver(delivery, message, offer.sender, data)).await?;
            data
        }
        // SAFETY: the packet is only read, and outlives the copy.
        Source::Sender(packet) => unsafe {
            Span::reading(&packet.payload()[Offer::LEN + offer.header_bytes as usize..])
        },
        // SAFETY: a returned message owns its data on the host, which is only read.
        Source::Returned(it) => unsafe { Span::of(it.send().region, it.send().element) },
    };
    if sent.len() != data.len() {
        return Err(context.wrong_signature(entry.from));
    }
    data.copy_from(sent);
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
        _ if is_cancelling(context, message) => withdraw(context.control).into(),
        Some(peer) => Waiting::For(context.group.members[peer]).into(),
        None => Waiting::ForAny(context.others()).into(),
    }
}

#[inline]
fn pattern(context: &Context<'_>, message: &Message) -> Pattern {
    let from = message.peer.map(|peer| context.group.members[peer]);
    Pattern { group: context.group.id, from, tag: (!message.any_tag).then_some(message.tag) }
}

#[inline]
fn take_offer(
    context: &Context<'_>,
    endpoint: &mut Endpoint,
    message: &Message,
    pattern: Pattern,
) -> Result<Offered, Stop> {
    let Some(Claim(id)) = message.claimed else {
        let offered = endpoint.mailbox.take(pattern, context.control.task);
        return offered.ok_or_else(|| no_offer(context, message));
    };
    context.check(endpoint)?;
    let unknown = || Error::new(ErrorKind::InvalidArgument, "no probe made this claim");
    Ok(endpoint.mailbox.take_claimed(id.get()).ok_or_else(unknown)?)
}

/// The ranks of the world that a receive or a probe waits for.
fn senders(context: &Context<'_>, message: &Message) -> Vec<usize> {
    message.peer.map_or_else(|| context.others(), |peer| vec![context.group.members[peer]])
}

#[inline]
fn is_cancelling(context: &Context<'_>, message: &Message) -> bool {
    message.background && context.control.stage() == Stage::Cancelling
}

/// Marks a message as one that no peer will see, and returns the error that it ends with.
pub(crate) fn withdraw(control: &Control) -> Error {
    control.set_stage(Stage::Withdrawn);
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
    (outcome.sender, outcome.tag, outcome.len) = (offer.sender, offer.tag, offer.len);
    outcome
}

/// The traffic of two messages that ran at the same time, with what else the `last` reports.
#[inline]
pub(crate) fn total(first: &Outcome, mut last: Outcome) -> Outcome {
    last.stats.steps = last.stats.steps.max(first.stats.steps);
    last.stats.transferred_bytes += first.stats.transferred_bytes;
    last.stats.inter_node_bytes += first.stats.inter_node_bytes;
    last
}
