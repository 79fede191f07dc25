//! Working out, from the plans of recorded calls, who sent what to whom and how long it would take.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry as Slot, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::{ElementType, Result};
use ruccl_plan::program::Lane;
use ruccl_plan::{Cost, Topology, TopologyError};

use super::{Entry, GroupId, Record, RecordedCall, Traffic};
use crate::planner::{Choice, Compiled, Planner};
use crate::settings::{Settings, invalid};

/// What a call has to do with the traffic.
#[derive(Clone)]
pub(super) enum Role {
    Silent,
    Sender,
    /// With the type that its length counts.
    Receiver(ElementType),
    Member(PricedCall),
}

/// One member's part in a collective.
#[derive(Clone)]
pub(super) struct PricedCall {
    pub(super) group: GroupId,
    pub(super) choice: Choice,
    /// The size of the elements that the lengths count.
    pub(super) size: usize,
    /// The length of an even share, unless only the plan knows how the input is divided.
    pub(super) even_len: Option<usize>,
    pub(super) input_len: usize,
    /// The lengths of uneven shares.
    pub(super) shares: Option<Arc<[usize]>>,
}

/// The members' calls in one collective: for each rank of the world, a place among all calls.
type Participants = BTreeMap<usize, (usize, PricedCall)>;

pub(super) fn analyse(
    ranks: Vec<Vec<Entry>>,
    settings: &Arc<Settings>,
    topology: Option<&Topology>,
) -> Result<Record> {
    let mut model = Model {
        settings,
        topology,
        traffic: Traffic::new(ranks.len()),
        plans: HashMap::new(),
        messages: HashMap::new(),
    };
    let mut calls = Vec::new();
    let mut meetings: BTreeMap<(GroupId, usize), Participants> = BTreeMap::new();
    for entries in ranks {
        let mut met: HashMap<GroupId, usize> = HashMap::new();
        for Entry { mut call, role } in entries {
            match (role, call.peer.filter(|_| call.stats.is_some())) {
                // A call fails on all members or is the group's last, so the others line up.
                (Role::Member(part), _) if call.error.is_none() => {
                    let ordinal = *met.entry(part.group).and_modify(|n| *n += 1).or_default();
                    let meeting = meetings.entry((part.group, ordinal)).or_default();
                    meeting.insert(call.rank, (calls.len(), part));
                }
                (Role::Sender, Some(to)) => {
                    call.predicted = model.message(call.rank, to, call.bytes)?
                }
                (Role::Receiver(_), Some(from)) => {
                    call.predicted = model.message(from, call.rank, call.bytes)?;
                    call.is_counted = true;
                    model.traffic.add(from, call.rank, call.bytes);
                }
                _ => {}
            }
            calls.push(call);
        }
    }
    meetings.values().try_for_each(|meeting| model.collective(meeting, &mut calls))?;
    Ok(Record { calls, traffic: model.traffic, has_topology: topology.is_some() })
}

/// A plan for some ranks of the world, with its cost there.
type Placed = (Arc<Compiled>, Option<Cost>);

struct Model<'a> {
    settings: &'a Arc<Settings>,
    topology: Option<&'a Topology>,
    traffic: Traffic,
    plans: HashMap<(Arc<[usize]>, Choice), Placed>,
    messages: HashMap<(usize, usize), Cost>,
}

impl Model<'_> {
    fn message(&mut self, from: usize, to: usize, bytes: usize) -> Result<Option<Duration>> {
        let Some(topology) = self.topology else { return Ok(None) };
        let cost = match self.messages.entry((from, to)) {
            Slot::Occupied(known) => known.into_mut(),
            Slot::Vacant(slot) => slot.insert(priced(Cost::of_message(topology, from, to))?),
        };
        Ok(Some(cost.time(bytes as u64)))
    }

    fn collective(&mut self, meeting: &Participants, calls: &mut [RecordedCall]) -> Result<()> {
        let succeeded = meeting.values().find(|(place, _)| calls[*place].stats.is_some());
        let Some((first, part)) = succeeded else { return Ok(()) };
        calls[*first].is_counted = true;
        let members = Arc::clone(&calls[*first].group);
        let (compiled, cost) = self.place(&members, part.choice)?;

        let parts: Vec<&PricedCall> =
            members.iter().map(|rank| meeting.get(rank).map_or(part, |(_, own)| own)).collect();
        let program = &compiled.program;
        let mut receivers = Vec::new();
        for lane in program.lanes() {
            let bytes = program.part(lane, share_len(&compiled, lane, &parts)).len() * part.size;
            for step in program.moves(lane) {
                let ((sources, destinations), on) = (program.operands(step), members[step.rank()]);
                sources.iter().for_each(|from| self.traffic.add(members[from.rank()], on, bytes));
                receivers.extend(destinations.iter().map(|to| members[to.rank()]));
                receivers.sort_unstable();
                receivers.dedup();
                receivers.drain(..).for_each(|to| self.traffic.add(on, to, bytes));
            }
        }

        let places = || meeting.values().map(|(place, _)| *place);
        let largest = places().map(|place| calls[place].bytes).max().unwrap_or(0);
        places().for_each(|place| calls[place].predicted = cost.map(|it| it.time(largest as u64)));
        Ok(())
    }

    fn place(&mut self, members: &Arc<[usize]>, choice: Choice) -> Result<Placed> {
        let slot = match self.plans.entry((Arc::clone(members), choice)) {
            Slot::Occupied(known) => return Ok(known.get().clone()),
            Slot::Vacant(slot) => slot,
        };
        let planner = Planner::new(Arc::clone(self.settings), members, self.traffic.ranks);
        let compiled = planner.compile(choice, false)?;
        let price = |topology| priced(Cost::on_ranks(&planner.plan(choice)?, topology, members));
        let cost = self.topology.map(price).transpose()?;
        Ok(slot.insert((compiled, cost)).clone())
    }
}

/// The length of the share that `lane` takes its chunk from.
fn share_len(compiled: &Compiled, lane: &Lane, parts: &[&PricedCall]) -> usize {
    let (member, share) = lane.source();
    let PricedCall { even_len, input_len, shares, .. } = parts[member];
    match (shares, even_len) {
        (Some(shares), _) => shares[if compiled.program.splits_inputs() { share } else { member }],
        (_, Some(len)) => *len,
        _ => input_len / compiled.program.input_shares(),
    }
}

fn priced(cost: Result<Cost, TopologyError>) -> Result<Cost> {
    cost.map_err(|error| invalid(format!("cannot predict times: {error}")))
}
