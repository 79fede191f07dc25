//! Agreeing on a new group. Each rank proposes an id for it, and the first member's id is used.

use std::collections::BTreeMap;

use ruccl_core::backend::{Call, Encode, Summary, judge};
use ruccl_core::{Error, Result};

use crate::agreement::Comparison;
use crate::context::{Context, Waiting};
use crate::group::{Group, Membership};
use crate::packet::{Envelope, GroupId, Topic};
use crate::progress::lock;

/// What one rank brings to a new group.
#[derive(Clone, Copy)]
struct Proposal {
    id: GroupId,
    may_be_native: bool,
}

impl Proposal {
    fn new(group: &Group, generation: u64) -> Self {
        let id = GroupId { number: group.progress().endpoint().unique_id(), generation };
        Self { id, may_be_native: group.process.has_room_for_native_comm() }
    }
}

impl Encode for Proposal {
    fn encode(&self, bytes: &mut Vec<u8>) {
        (self.id, u64::from(self.may_be_native)).encode(bytes);
    }

    fn decode(bytes: &mut &[u8]) -> Result<Self> {
        <(_, u64)>::decode(bytes).map(|(id, flag)| Self { id, may_be_native: flag != 0 })
    }
}

/// The group of these ranks of the world, in this order.
fn membership(proposals: &[(usize, Proposal)]) -> Membership {
    let generation = proposals.iter().map(|(_, it)| it.id.generation).fold(0, u64::max);
    Membership {
        id: GroupId { generation, ..proposals[0].1.id },
        members: proposals.iter().map(|&(rank, _)| rank).collect(),
        may_be_native: proposals.iter().all(|(_, it)| it.may_be_native),
    }
}

pub(crate) async fn split(
    context: Context<'_>,
    call: &Call<'_>,
    color: Option<usize>,
    key: usize,
) -> Result<Option<Membership>> {
    let group = context.group;
    Comparison::new(&context, call, None).run(&context, call).await?;
    let all =
        context.gather_values(((color, key), Proposal::new(group, group.id.generation))).await?;

    let all = group.members.iter().zip(all);
    let mut joined: Vec<_> = all.filter(|(_, ((theirs, _), _))| *theirs == color).collect();
    joined.sort_by_key(|&(_, ((_, key), _))| key);
    let joined: Vec<_> = joined.into_iter().map(|(&rank, (_, it))| (rank, it)).collect();
    Ok(color.map(|_| membership(&joined)))
}

/// A call of `group`: the ranks of the world that it lists, in ascending order, and the rest of it.
type Listing = (Vec<usize>, (Summary, Proposal));

/// Each rank writes to those that it lists, and waits for what they next write to it.
///
/// If the lists differ, some ranks would wait for packets that never come, and a later call could
/// take a stale packet. So a rank that detects the difference tells the ranks on its list, and all
/// their later `group` calls on this parent fail. Lists that differ only in order give a
/// `Mismatch`, but leave `group` usable.
pub(crate) async fn from_list(
    context: Context<'_>,
    call: &Call<'_>,
    ranks: &[usize],
) -> Result<Membership> {
    let (group, own) = (context.group, context.group.world_rank());
    let (context, notice) = (context.on(Topic::Listing, 0), context.on(Topic::ListsDiffer, 0));
    context.check(&group.progress().endpoint())?;
    let members: Vec<usize> = ranks.iter().map(|&rank| group.members[rank]).collect();
    let peers = || ranks.iter().copied().filter(|&rank| rank != group.rank);

    let mut summary = Summary::from(call).with("list of ranks", ranks);
    let mut listed = members.clone();
    listed.sort_unstable();
    summary.text = summary.text.replacen("()", &format!("({ranks:?})"), 1);
    let listing: Listing = (listed.clone(), (summary, Proposal::new(group, group.id.generation)));
    if group.lists_differ.get().is_none() {
        peers().for_each(|peer| context.write(peer, &listing));
    }

    let mut listings = BTreeMap::from([(own, listing)]);
    let differ = context.until(|endpoint| {
        let told =
            endpoint.inbox.peek(notice.envelope, None).map(|packet| packet.decode::<Error>());
        if let Some(error) = group.lists_differ.get().cloned().map(Ok).or(told) {
            return Ok(Some(error?));
        }
        let mut absent = Vec::new();
        for &member in &listed {
            if listings.contains_key(&member) {
                continue;
            }
            match endpoint.inbox.take(context.envelope, member) {
                Some(packet) => drop(listings.insert(member, packet.decode()?)),
                None => absent.push(member),
            }
        }
        if listings.values().any(|(theirs, _)| *theirs != listed) {
            return Ok(judge_listings(&listings).err());
        }
        if absent.is_empty() { Ok(None) } else { Err(Waiting::ForAll(absent).into()) }
    });
    if let Some(error) = differ.await? {
        peers().for_each(|peer| notice.write(peer, &error));
        return Err(group.lists_differ.get_or_init(|| error).clone());
    }
    judge_listings(&listings)?;
    Ok(membership(&Vec::from_iter(members.iter().map(|member| (*member, listings[member].1.1)))))
}

fn judge_listings(listings: &BTreeMap<usize, Listing>) -> Result<()> {
    let calls = listings.iter().map(|(&rank, (_, (summary, _)))| (rank, summary.clone()));
    let (ranks, summaries): (Vec<_>, Vec<_>) = calls.unzip();
    judge(&summaries, &ranks, &"a call of `group`")
}

/// A rank writes to all of its peers before it can leave, and its packets arrive in order, so the
/// survivors all count the same ranks in.
///
/// They meet on the first group of the lineage, so it does not matter which handle each one calls.
pub(crate) async fn shrink(mut context: Context<'_>) -> Result<Membership> {
    let (group, lineage) = (context.group, &context.group.lineage);
    let (shrinks, members) = (lock(&lineage.latest).0, &lineage.first.members);
    let envelope = Envelope { group: lineage.first.id, topic: Topic::Shrink, number: shrinks };
    context.envelope = envelope;
    context.check(&group.progress().endpoint())?;
    let generation = group.progress().endpoint().failures.generation() + 1;
    let proposal = Proposal::new(group, generation);
    members.iter().for_each(|&rank| group.progress().endpoint().write(rank, envelope, &proposal));

    let proposals = context.until(|endpoint| {
        let is_undecided = |&rank: &usize| {
            endpoint.inbox.peek(envelope, Some(rank)).is_none()
                && endpoint.departure(rank).is_none()
        };
        let absent: Vec<usize> = members.iter().copied().filter(is_undecided).collect();
        if !absent.is_empty() {
            return Err(Waiting::ForAll(absent).into());
        }
        let packets = members.iter().filter_map(|&rank| endpoint.inbox.take(envelope, rank));
        Ok(packets.map(|packet| Ok((packet.from, packet.decode()?))).collect::<Result<Vec<_>>>()?)
    });
    let survivors = membership(&proposals.await?);
    let (_, before) =
        std::mem::replace(&mut *lock(&lineage.latest), (shrinks + 1, survivors.clone()));
    // One survivor tells those that have left, whose runs may now succeed.
    let is_first = survivors.members[0] == group.world_rank();
    let left_out = before.members.iter().filter(|it| is_first && !survivors.members.contains(it));
    group.progress().endpoint().recover(survivors.id, left_out.copied());
    Ok(survivors)
}
