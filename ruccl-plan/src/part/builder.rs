//! Converting the moves that involve one rank into its sends, receives and folds.
//!
//! Each step becomes two rounds. In the first, sources travel to the rank that runs a move, and a
//! plain copy of that rank's own chunk goes straight to its destinations. In the second, results
//! travel to their destinations. Sender and receiver visit messages in the same order, so messages
//! need no tags.

use std::collections::HashMap;

use ruccl_core::CollectiveAlgorithm;

use super::traffic::Traffic;
use super::{Action, Kind, Part, Place};
use crate::layout::Layout;
use crate::memory::{self, TryGrow};
use crate::program::{Folding, Move, Operand, Program, Scale};
use crate::{Area, PlanError};

#[derive(Debug)]
pub(crate) struct PartBuilder {
    layout: Layout,
    rank: usize,
    actions: Vec<Action>,
    places: Vec<Place>,
    /// How many slots of scratch have been named. `finish` maps them onto fewer.
    slots: u32,
    /// The name of each slot that the current lane has on this rank.
    lane_slots: HashMap<usize, u32>,
    traffic: Traffic,
}

impl PartBuilder {
    pub(crate) fn new(layout: &Layout, rank: usize, nodes: &[usize]) -> Result<Self, PlanError> {
        let (ranks, given) = (layout.ranks, nodes.len());
        if rank >= ranks || given != ranks {
            return Err(PlanError::Invalid(format!(
                "a plan for {ranks} ranks has no part for rank {rank} of {given}"
            )));
        }
        Ok(Self {
            layout: layout.clone(),
            rank,
            actions: Vec::new(),
            places: Vec::new(),
            slots: 0,
            lane_slots: HashMap::new(),
            traffic: Traffic::default(),
        })
    }

    /// Takes what concerns this rank from the lanes that `program` holds now.
    pub(crate) fn add(&mut self, program: &Program) -> Result<(), PlanError> {
        for (lane, number) in program.lanes().iter().zip(program.first_lane()..) {
            self.lane_slots.clear();
            for each in program.moves(lane) {
                let (sources, destinations) = program.operands(each);
                match each.rank() == self.rank {
                    true => self.run_move(number, each, sources, destinations)?,
                    false => self.serve_move(number, each, sources, destinations)?,
                }
            }
        }
        self.traffic.add(program)
    }

    /// This rank's side of a move that it runs.
    fn run_move(
        &mut self,
        lane: u32,
        of: &Move,
        sources: &[Operand],
        destinations: &[Operand],
    ) -> Result<(), PlanError> {
        let (inbound, outbound) = rounds(of, sources);
        let mut results = self.own_places(destinations)?;
        let result = match *sources {
            [source] => {
                let data = match self.place(source)? {
                    Some(own) => own,
                    None => {
                        let landing =
                            results.pop().unwrap_or_else(|| self.temporary(source.scale()));
                        self.push(inbound, lane, Kind::Receive(source.rank() as u16), &[landing])?;
                        landing
                    }
                };
                self.copy(inbound, lane, data, &results)?;
                data
            }
            _ => {
                let mut places = memory::with_capacity(sources.len() + results.len() + 1)?;
                for &source in sources {
                    let own = self.place(source)?;
                    let place = own.unwrap_or_else(|| self.temporary(source.scale()));
                    if own.is_none() {
                        self.push(inbound, lane, Kind::Receive(source.rank() as u16), &[place])?;
                    }
                    places.push(place);
                }
                places.extend(results.is_empty().then(|| self.temporary(destinations[0].scale())));
                places.extend(results);
                let fold =
                    Kind::Fold { sources: sources.len() as u32, divisor: of.divisor() as u32 };
                self.push(inbound, lane, fold, &places)?;
                places[sources.len()]
            }
        };
        let mut peers = memory::collect(destinations.iter().map(|it| it.rank()))?;
        // Starting with the next rank, so that not all write to the same one first.
        peers.sort_unstable_by_key(|&peer| (peer < self.rank, peer));
        peers.dedup();
        peers.retain(|&peer| peer != self.rank);
        let send = |peer| self.push(outbound, lane, Kind::Send(peer as u16), &[result]);
        peers.into_iter().try_for_each(send)
    }

    /// This rank's side of a move that another runs.
    fn serve_move(
        &mut self,
        lane: u32,
        of: &Move,
        sources: &[Operand],
        destinations: &[Operand],
    ) -> Result<(), PlanError> {
        let ((inbound, outbound), peer) = (rounds(of, sources), of.rank() as u16);
        for source in self.own_places(sources)? {
            self.push(inbound, lane, Kind::Send(peer), &[source])?;
        }
        let results = self.own_places(destinations)?;
        let Some((&landing, others)) = results.split_first() else { return Ok(()) };
        self.push(outbound, lane, Kind::Receive(peer), &[landing])?;
        self.copy(outbound, lane, landing, others)
    }

    fn copy(&mut self, round: u32, lane: u32, from: Place, to: &[Place]) -> Result<(), PlanError> {
        let copy = Kind::Fold { sources: 1, divisor: 1 };
        to.iter().try_for_each(|&to| self.push(round, lane, copy, &[from, to]))
    }

    fn push(&mut self, round: u32, lane: u32, kind: Kind, at: &[Place]) -> Result<(), PlanError> {
        let start = self.places.len() as u32;
        at.iter().try_for_each(|&place| self.places.try_push(place))?;
        self.actions.try_push(Action { round, lane, kind, places: start..self.places.len() as u32 })
    }

    fn own_places(&mut self, operands: &[Operand]) -> Result<Vec<Place>, PlanError> {
        let mut places = Vec::new();
        for &operand in operands {
            self.place(operand)?.map_or(Ok(()), |place| places.try_push(place))?;
        }
        Ok(places)
    }

    /// None if it is another rank's.
    #[inline]
    fn place(&mut self, operand: Operand) -> Result<Option<Place>, PlanError> {
        let (area, scale) = (operand.area(), operand.scale());
        if operand.rank() != self.rank {
            return Ok(None);
        } else if area != Area::Scratch {
            return Ok(Some(Place { area, slot: operand.slot() as u32, scale }));
        }
        self.lane_slots.try_reserve(1).map_err(memory::exhausted)?;
        let slot = *self.lane_slots.entry(operand.slot()).or_insert(self.slots);
        self.slots += u32::from(slot == self.slots);
        Ok(Some(Place { area, slot, scale }))
    }

    fn temporary(&mut self, scale: Scale) -> Place {
        self.slots += 1;
        Place { area: Area::Scratch, slot: self.slots - 1, scale }
    }

    pub(crate) fn finish(
        mut self,
        folding: Folding,
        algorithm: CollectiveAlgorithm,
    ) -> Result<Part, PlanError> {
        // Places were pushed in order, so this keeps the order within a round.
        self.actions.sort_unstable_by_key(|action| (action.round, action.places.start));
        self.traffic.finish();
        let scratch_slots = self.reuse_slots()?;
        let Self { layout, rank, actions, places, traffic, .. } = self;
        Ok(Part { layout, rank, actions, places, scratch_slots, traffic, folding, algorithm })
    }

    /// Lets a slot of scratch serve again after the last round that uses it, and counts the slots.
    fn reuse_slots(&mut self) -> Result<usize, PlanError> {
        let mut last_round = memory::filled(self.slots as usize, 0)?;
        for action in &self.actions {
            let scratch = self.places[action.places()].iter().filter(|it| it.area == Area::Scratch);
            scratch.for_each(|place| last_round[place.slot as usize] = action.round);
        }
        let mut slot_of = memory::filled(self.slots as usize, None)?;
        let (mut count, mut free, mut freed) = (0, Vec::new(), Vec::new());
        for round in self.actions.chunk_by(|a, b| a.round == b.round) {
            for index in round.iter().flat_map(Action::places) {
                let Place { area: Area::Scratch, slot, .. } = &mut self.places[index] else {
                    continue;
                };
                let name = *slot as usize;
                *slot = *slot_of[name].get_or_insert_with(|| free.pop().unwrap_or(count));
                count = count.max(*slot + 1);
                if last_round[name] == round[0].round {
                    last_round[name] = u32::MAX;
                    freed.try_push(*slot)?;
                }
            }
            freed.drain(..).try_for_each(|slot| free.try_push(slot))?;
        }
        Ok(count as usize)
    }
}

/// The round in which a move's sources travel, and the one in which its result does.
fn rounds(of: &Move, sources: &[Operand]) -> (u32, u32) {
    let copies_own_chunk = matches!(sources, [only] if only.rank() == of.rank());
    let first = 2 * of.step() as u32;
    (first, first + u32::from(!copies_own_chunk))
}
