//! Working out, from the plans of recorded calls, who sent what to whom and how long it would take.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry as Slot, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ruccl_core::{ElementType, MAX_RANKS, Result};
use ruccl_plan::program::Lane;
use ruccl_plan::{Cost, Plan, Topology, TopologyError};

use super::{Entry, GroupId, Record, RecordedCall, Traffic, unplanned};
use crate::planner::{Choice, Compiled, Planner};
use crate::settings::{Settings, invalid};

/// How many plans are kept as steps, which can be large.
const PLANS_KEPT: usize = 4;

/// What a call has to do with the traffic.
#[derive(Clone, PartialEq)]
pub(super) enum Role {
    Silent,
    Sender,
    /// With the type that its length counts.
    Receiver(ElementType),
    Member(Arc<PricedCall>),
}

/// One member's part in a collective.
#[derive(PartialEq)]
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

/// The members' calls in one collective, in the order of their ranks, each with its place among all calls.
type Participants = Vec<(usize, Arc<PricedCall>)>;

/// Makes a record of the entries of `ranks`, which have about `count` in all.
pub(super) fn analyse(
    (ranks, count): (impl ExactSizeIterator<Item = Vec<Entry>>, usize),
    settings: &Arc<Settings>,
    topology: Option<&Topology>,
) -> Result<Record> {
    let mut model = Model {
        world: Planner::new(Arc::clone(settings), &Vec::from_iter(0..ranks.len()), ranks.len()),
        topology,
        traffic: Traffic::new(ranks.len()),
        plans: HashMap::new(),
        steps: Vec::new(),
        messages: HashMap::new(),
    };
    let mut calls = Vec::with_capacity(count);
    let mut meetings: BTreeMap<(GroupId, usize), Participants> = BTreeMap::new();
    for entries in ranks {
        let mut met: HashMap<GroupId, usize> = HashMap::new();
        for Entry { mut call, role } in entries {
            match (role, call.peer.filter(|_| call.stats.is_some())) {
                // A call fails on all members or is the group's last, so the others line up.
                (Role::Member(part), _) if call.error.is_none() => {
                    let ordinal = *met.entry(part.group).and_modify(|n| *n += 1).or_default();
                    let meeting = meetings.entry((part.group, ordinal)).or_default();
                    meeting.push((calls.len(), part));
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
    let has_succeeded = |&(place, _): &(usize, _)| calls[place].stats.is_some();
    let meetings =
        meetings.into_values().filter_map(|it| Some((it.iter().position(has_succeeded)?, it)));
    let is_repeat = |(_, one): &(_, Participants), (_, other): &(_, Participants)| {
        one.iter().map(|it| &it.1).eq(other.iter().map(|it| &it.1))
    };
    for repeats in Vec::from_iter(meetings).chunk_by(is_repeat) {
        model.collectives(repeats, &mut calls)?;
    }
    Ok(Record { calls, traffic: model.traffic, has_topology: topology.is_some() })
}

/// A plan for some ranks of the world, with its cost there.
type Placed = (Arc<Compiled>, Option<Cost>);

struct Model<'a> {
    world: Planner,
    topology: Option<&'a Topology>,
    traffic: Traffic,
    plans: HashMap<(Arc<[usize]>, Choice), Placed>,
    /// The steps of the plans that were priced last, oldest first. Groups of one shape share them.
    steps: Vec<(Arc<Compiled>, Plan)>,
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

    /// Counts and prices meetings of one group that are all alike. Each has the index of a call that succeeded.
    fn collectives(
        &mut self,
        repeats: &[(usize, Participants)],
        calls: &mut [RecordedCall],
    ) -> Result<()> {
        let (succeeded, meeting) = &repeats[0];
        let (first, part) = &meeting[*succeeded];
        let (call, times) = (&calls[*first], repeats.len());
        let part_of = |rank| meeting.binary_search_by_key(rank, |(place, _)| calls[*place].rank);
        let parts =
            call.group.iter().map(|rank| &**part_of(rank).map_or(part, |at| &meeting[at].1));
        let parts = Vec::from_iter(parts);
        let cost = match parts.len() {
            0..=MAX_RANKS => self.follow_plan(&call.group, &parts, times)?,
            _ => {
                let largest = meeting.iter().map(|(place, _)| calls[*place].bytes).max();
                self.follow_rule(call, (part, largest.unwrap_or(0)), times)?
            }
        };
        for (succeeded, meeting) in repeats {
            calls[meeting[*succeeded].0].is_counted = true;
            let places = || meeting.iter().map(|(place, _)| *place);
            let largest = places().map(|place| calls[place].bytes).max().unwrap_or(0);
            places()
                .for_each(|place| calls[place].predicted = cost.map(|it| it.time(largest as u64)));
        }
        Ok(())
    }

    /// Adds the traffic of `times` runs of the plan for `parts`, and returns the cost of one run.
    fn follow_plan(
        &mut self,
        members: &Arc<[usize]>,
        parts: &[&PricedCall],
        times: usize,
    ) -> Result<Option<Cost>> {
        let (compiled, cost) = self.place(members, parts[0].choice)?;
        let program = &compiled.program;
        let mut receivers = Vec::new();
        for lane in program.lanes() {
            let bytes = program.part(lane, share_len(&compiled, lane, parts)).len() * parts[0].size;
            let bytes = bytes.saturating_mul(times);
            for step in program.moves(lane) {
                let ((sources, destinations), on) = (program.operands(step), members[step.rank()]);
                sources.iter().for_each(|from| self.traffic.add(members[from.rank()], on, bytes));
                receivers.extend(destinations.iter().map(|to| members[to.rank()]));
                receivers.sort_unstable();
                receivers.dedup();
                receivers.drain(..).for_each(|to| self.traffic.add(on, to, bytes));
            }
        }
        Ok(cost)
    }

    /// Like `follow_plan`, for a `call` whose group is too large for a plan. `largest` is the size of its largest
    /// buffer, in bytes.
    fn follow_rule(
        &mut self,
        call: &RecordedCall,
        (part, largest): (&PricedCall, usize),
        times: usize,
    ) -> Result<Option<Cost>> {
        let len = |member| part.shares.as_ref().map_or(part.even_len.unwrap_or(0), |it| it[member]);
        let steps = unplanned::steps(call, len)?;
        for &(from, to, len) in steps.iter().flatten() {
            self.traffic.add(from, to, (len * part.size).saturating_mul(times));
        }
        let share = |&(from, to, len): &(_, _, usize)| {
            (from, to, (len * part.size) as f64 / largest as f64)
        };
        let shares = || steps.iter().map(|step| step.iter().map(share));
        self.topology.map(|topology| priced(Cost::of_steps(topology, shares()))).transpose()
    }

    fn place(&mut self, members: &Arc<[usize]>, choice: Choice) -> Result<Placed> {
        let slot = match self.plans.entry((Arc::clone(members), choice)) {
            Slot::Occupied(known) => return Ok(known.get().clone()),
            Slot::Vacant(slot) => slot,
        };
        let planner = self.world.for_group(members);
        let compiled = planner.compile(choice, false)?;
        let price = |topology| {
            let known = self.steps.iter().position(|(it, _)| Arc::ptr_eq(it, &compiled));
            let plan =
                known.map_or_else(|| planner.plan(choice), |at| Ok(self.steps.remove(at).1))?;
            let cost = priced(Cost::on_ranks(&plan, topology, members));
            self.steps.drain(..self.steps.len().saturating_sub(PLANS_KEPT - 1));
            self.steps.push((Arc::clone(&compiled), plan));
            cost
        };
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
