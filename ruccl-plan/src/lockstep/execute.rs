//! Running sends on sets of contributions, to find which sends copy and which add.
//!
//! Addresses are independent, so each is traced through all the steps separately.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;

use super::conditions::share_of;
use super::{Conditions, Contribution, Hop, Sends, SendsError};
use crate::layout::Layout;
use crate::limits::within;
use crate::topology::{name_ranks, rank_set};
use crate::{Area, Chunk, CustomCollective, Goal, PlanError, Schedule, Spec, Transfer};

/// The out-of-place schedule that does what `sends` do.
pub(super) fn schedule(
    name: &str,
    conditions: &Conditions,
    sends: &Sends,
) -> Result<Schedule, SendsError> {
    let (chunks, addresses) = (sends.chunks, conditions.addresses());
    let spec = Spec::new(name, conditions.goal().clone(), conditions.ranks());
    Layout::new(&spec, chunks, 0)?;
    let end = addresses.keys().last().map_or(0, |last| last.saturating_add(1));
    within("addresses", end.saturating_mul(chunks), u32::MAX as usize)?;

    let mut hops: Vec<(usize, Hop)> = Vec::new();
    for (step, sent) in sends.steps.iter().enumerate() {
        if let Some(hop) = sent.iter().find(|hop| !addresses.contains_key(&(hop.address / chunks)))
        {
            let problem = format!("step {step}, {hop}: the collective has no such address");
            return Err(PlanError::Invalid(problem).into());
        }
        hops.extend(sent.iter().map(|&hop| (step, hop)));
    }
    hops.sort_by_key(|&(step, hop)| (hop.address, step, hop.to));

    let mut writer =
        ScheduleWriter::new(Schedule::new(spec, chunks), conditions, sends.steps.len());
    let mut rest = &hops[..];
    for (&whole, contributions) in addresses {
        let data = writer.data(whole, contributions);
        for part in 0..chunks {
            let address = whole * chunks + part;
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|(_, hop)| hop.address == address));
            writer.follow(&data, part, own)?;
        }
    }
    Ok(writer.finish())
}

/// What a rank has, or must have, at one address.
#[derive(Clone)]
struct PartialSum {
    at: Chunk,
    terms: FixedBitSet,
    /// The inputs that it was made from. Kept only where the conditions do not settle that.
    inputs: Vec<(usize, usize)>,
}

/// One undivided address: the values of its first part, by rank, at the start and at the end.
struct AddressValues<'a> {
    whole: usize,
    contributions: &'a [Contribution],
    starts: BTreeMap<usize, PartialSum>,
    ends: BTreeMap<usize, PartialSum>,
}

struct ScheduleWriter {
    schedule: Schedule,
    inputs: Vec<Vec<usize>>,
    outputs: Vec<Vec<usize>>,
    scratch_used: Vec<usize>,
    /// Where data starts on several ranks, the sends choose whose copy each output gets. That
    /// choice, chunk by chunk, is then the plan's goal.
    chosen: Option<CustomCollective>,
}

impl ScheduleWriter {
    fn new(mut schedule: Schedule, conditions: &Conditions, steps: usize) -> Self {
        schedule.steps.resize(steps.max(1), Vec::new());
        let replicates = conditions.addresses().values().flatten().any(|it| it.pre.len() > 1);
        let chosen = match conditions.goal() {
            Goal::Custom(custom) if replicates => Some(CustomCollective::new(
                &custom.name,
                custom.input_shares * schedule.chunks_per_share,
                custom.output_shares * schedule.chunks_per_share,
            )),
            _ => None,
        };
        let (inputs, outputs) = (conditions.inputs(), conditions.outputs());
        Self { schedule, inputs, outputs, scratch_used: vec![0; conditions.ranks()], chosen }
    }

    fn data<'a>(&self, whole: usize, contributions: &'a [Contribution]) -> AddressValues<'a> {
        let values = |area, buffers: &[Vec<usize>], side: fn(&Contribution) -> &Vec<usize>| {
            let mut values = BTreeMap::new();
            for (term, contribution) in contributions.iter().enumerate() {
                for &rank in side(contribution) {
                    let value = values.entry(rank).or_insert_with(|| {
                        let index =
                            share_of(&buffers[rank], whole) * self.schedule.chunks_per_share;
                        let terms = FixedBitSet::with_capacity(contributions.len());
                        PartialSum { at: Chunk::new(rank, area, index), terms, inputs: Vec::new() }
                    });
                    value.terms.insert(term);
                }
            }
            values
        };
        let starts = values(Area::Input, &self.inputs, |it| &it.pre);
        let ends = values(Area::Output, &self.outputs, |it| &it.post);
        AddressValues { whole, contributions, starts, ends }
    }

    /// Runs the sends of one part of an address, which are sorted by step and receiver.
    fn follow(
        &mut self,
        data: &AddressValues<'_>,
        part: usize,
        hops: &[(usize, Hop)],
    ) -> Result<(), SendsError> {
        let mut held = data.starts.clone();
        for value in held.values_mut() {
            value.at = value.at.offset(part);
            value.inputs.extend(self.chosen.is_some().then_some((value.at.rank, value.at.index)));
        }
        for sent in hops.chunk_by(|a, b| a.0 == b.0) {
            // Applied when the step ends, since its sends read the state before it.
            let mut received = Vec::new();
            for arrivals in sent.chunk_by(|a, b| a.1.to == b.1.to) {
                let (step, Hop { to, .. }) = arrivals[0];
                let sources = data.combine(&held, arrivals)?;
                if sources.iter().any(|source| source.at.rank != to) {
                    let home = data.ends.get(&to).map(|end| end.at.offset(part));
                    let at = home.unwrap_or_else(|| self.scratch(to, held.get(&to)));
                    received.push((to, self.fold(step, sources, at)));
                }
            }
            held.extend(received);
        }
        for (rank, end) in &data.ends {
            let address = data.whole * self.schedule.chunks_per_share + part;
            self.deliver(data.check_end(address, end, held.get(rank))?, end.at.offset(part));
        }
        Ok(())
    }

    /// A chunk of scratch for a value that passes through `rank`: the one that it has, or a new one.
    fn scratch(&mut self, rank: usize, held: Option<&PartialSum>) -> Chunk {
        held.map(|value| value.at).filter(|at| at.area == Area::Scratch).unwrap_or_else(|| {
            self.scratch_used[rank] += 1;
            Chunk::new(rank, Area::Scratch, self.scratch_used[rank] - 1)
        })
    }

    fn fold(&mut self, step: usize, mut sources: Vec<&PartialSum>, at: Chunk) -> PartialSum {
        // Ranks that add the same values then get the same bits.
        sources.sort_by_key(|source| source.at.rank);
        let chunks = sources.iter().map(|source| source.at).collect();
        self.schedule.steps[step].push(Transfer::new(at.rank, 1, chunks, vec![at]));
        let mut terms = FixedBitSet::new();
        sources.iter().for_each(|source| terms.union_with(&source.terms));
        let inputs = sources.iter().flat_map(|source| &source.inputs).copied().collect();
        PartialSum { at, terms, inputs }
    }

    fn deliver(&mut self, result: &PartialSum, output: Chunk) {
        if result.at != output {
            self.fold(0, vec![result], output);
        }
        if let Some(goal) = &mut self.chosen {
            goal.results.insert((output.rank, output.index), result.inputs.clone());
        }
    }

    fn finish(mut self) -> Schedule {
        self.schedule.scratch_chunks = self.scratch_used.into_iter().max().unwrap_or(0);
        if let Some(goal) = self.chosen {
            self.schedule.spec.goal = goal.into();
            self.schedule.chunks_per_share = 1;
        }
        self.schedule
    }
}

impl AddressValues<'_> {
    /// The values whose sum a rank holds after one step's `arrivals`.
    fn combine<'v>(
        &self,
        held: &'v BTreeMap<usize, PartialSum>,
        arrivals: &[(usize, Hop)],
    ) -> Result<Vec<&'v PartialSum>, SendsError> {
        let mut sources: Vec<&PartialSum> = held.get(&arrivals[0].1.to).into_iter().collect();
        let mut terms = sources.first().map(|own| own.terms.clone()).unwrap_or_default();
        for (step, hop @ Hop { address, from, to }) in arrivals {
            let wrong = |problem| SendsError::WrongResult(format!("step {step}, {hop}: {problem}"));
            let sent = held
                .get(from)
                .ok_or_else(|| wrong(format!("rank {from} does not hold address {address} yet")))?;
            if sent.terms.is_subset(&terms) {
                continue;
            } else if terms.is_subset(&sent.terms) {
                sources.clear();
            } else if !terms.is_disjoint(&sent.terms) {
                return Err(wrong(format!(
                    "rank {to} holds {} and gets {}, so {} would count twice",
                    self.describe(terms.ones()),
                    self.describe(sent.terms.ones()),
                    self.describe(terms.intersection(&sent.terms)),
                )));
            }
            sources.push(sent);
            terms.union_with(&sent.terms);
        }
        Ok(sources)
    }

    fn check_end<'v>(
        &self,
        address: usize,
        end: &PartialSum,
        found: Option<&'v PartialSum>,
    ) -> Result<&'v PartialSum, SendsError> {
        found.filter(|found| found.terms.ones().eq(end.terms.ones())).ok_or_else(|| {
            SendsError::WrongResult(format!(
                "rank {} ends with {} at address {address}, but needs {}",
                end.at.rank,
                found.map_or("nothing".to_owned(), |found| self.describe(found.terms.ones())),
                self.describe(end.terms.ones()),
            ))
        })
    }

    fn describe(&self, terms: impl Iterator<Item = usize>) -> String {
        let ranks = rank_set(terms.map(|term| self.contributions[term].pre[0]));
        format!("the data of {}", name_ranks(&ranks))
    }
}
