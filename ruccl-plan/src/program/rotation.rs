//! Making lanes from proved ones, by renumbering the ranks.
//!
//! All-reduce, all-gather, reduce-scatter and all-to-all treat all ranks alike, and all the chunks of a
//! share alike. Renumbering the ranks of a correct lane, together with the shares that belong to them,
//! therefore gives another correct lane, and the proof need not be repeated.

use std::ops::Range;

use ruccl_core::Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};

use super::dataflow::{count_crossings, lane_of};
use super::{Lane, Move, Operand, Program};
use crate::layout::Layout;
use crate::limits::MAX_RANKS;
use crate::memory::{self, TryGrow};
use crate::{Area, Goal, PlanError};

/// A renumbering of the ranks under which a goal stays the same.
pub(crate) struct Rotation<'a> {
    layout: &'a Layout,
    /// The new number of each rank.
    ranks: Vec<u16>,
    /// For each area, whether it has a share for each rank.
    has_shares: [bool; 3],
}

impl<'a> Rotation<'a> {
    /// Turns the ring of nodes, and the ring of `size` ranks inside each, so that rank `from` becomes `to`.
    pub(crate) fn new(
        layout: &'a Layout,
        size: usize,
        [from, to]: [usize; 2],
    ) -> Result<Self, PlanError> {
        let goal = &layout.goal;
        let is_symmetric =
            matches!(goal, Goal::Standard(AllReduce | AllGather | ReduceScatter | AllToAll));
        if from != to && !is_symmetric {
            return Err(PlanError::Invalid(format!("the lanes of {goal} cannot be rotated")));
        }
        let nodes = layout.ranks / size;
        let turn = |rank| {
            let node = (rank / size + nodes + to / size - from / size) % nodes;
            (node * size + (rank + layout.ranks + to - from) % size) as u16
        };
        let has_shares = [Area::Input, Area::Output, Area::Scratch].map(|area| {
            is_symmetric && area != Area::Scratch && layout.len(area) > layout.chunks_per_share
        });
        Ok(Self { layout, ranks: memory::collect((0..layout.ranks).map(turn))?, has_shares })
    }

    fn slot(&self, area: Area, slot: u32) -> u32 {
        if self.has_shares[area as usize] { self.ranks[slot as usize].into() } else { slot }
    }

    fn operand(&self, of: Operand) -> Operand {
        Operand { rank: self.ranks[of.rank()], slot: self.slot(of.area, of.slot), ..of }
    }

    /// The new `lane` and its number, in a set of lanes that starts at number `first`. It still has its old moves.
    fn lane(&self, lane: &Lane, first: u32) -> (u32, Lane) {
        let per_share = self.layout.chunks_per_share as u32;
        let rank = self.ranks[lane.rank as usize].into();
        let (share, part) = (self.slot(Area::Input, lane.share), (first + lane.part) % per_share);
        let number = lane_of(self.layout, rank as usize, (share * per_share + part) as usize);
        (number, Lane { rank, share, part, moves: lane.moves.clone(), ..Lane::default() })
    }
}

impl Program {
    /// Appends the lanes of `proved`, rotated. They must be the lanes that come next.
    pub(crate) fn add_rotated(
        &mut self,
        proved: &Self,
        rotation: &Rotation<'_>,
        nodes: &[usize],
    ) -> Result<(), PlanError> {
        let first = self.first_lane + self.lanes.len() as u32;
        let mut lanes = memory::collect(proved.lanes.iter().map(|it| rotation.lane(it, first)))?;
        lanes.sort_unstable_by_key(|(number, _)| *number);
        let (moves, operands) = (self.moves.len() as u32, self.operands.len() as u32);
        self.operands.try_reserve(proved.operands.len()).map_err(memory::exhausted)?;
        self.operands.extend(proved.operands.iter().map(|&it| rotation.operand(it)));
        self.moves.try_reserve(proved.moves.len()).map_err(memory::exhausted)?;
        self.moves.extend(proved.moves.iter().map(|it| Move {
            step_and_rank: (it.step() * MAX_RANKS) as u32 + u32::from(rotation.ranks[it.rank()]),
            operands: shift(&it.operands, operands),
            ..*it
        }));
        let mut receivers = Vec::new();
        for ((number, lane), due) in lanes.into_iter().zip(first..) {
            if number != due {
                return Err(PlanError::Invalid(format!(
                    "a rotation gives lane {number} for {due}"
                )));
            }
            let moves = shift(&lane.moves, moves);
            self.lanes.try_push(Lane { moves: moves.clone(), ..lane })?;
            // The ranks may lie on nodes in any way, so each lane's crossings are its own.
            for index in moves {
                let each = &self.moves[index as usize];
                let (reads, writes) = self.operands(each);
                let (reads, writes) =
                    (reads.iter().map(|it| it.rank()), writes.iter().map(|it| it.rank()));
                let crossings = count_crossings(each.rank(), reads, writes, nodes, &mut receivers)?;
                self.add_crossings(number - self.first_lane, each.step(), crossings)?;
            }
        }
        self.scratch_slots = self.scratch_slots.max(proved.scratch_slots);
        self.widest_move = self.widest_move.max(proved.widest_move);
        self.longest_lane = self.longest_lane.max(proved.longest_lane);
        self.reduces |= proved.reduces;
        self.can_average &= proved.can_average;
        Ok(())
    }
}

fn shift(range: &Range<u32>, by: u32) -> Range<u32> {
    range.start + by..range.end + by
}

#[cfg(test)]
mod tests {
    use ruccl_core::Collective;

    use crate::lanewise::Target;
    use crate::{PlanBuilder, PlanError, Spec};

    /// Lowers a plan for three ranks, in which each owner copies its input to the outputs of `receivers` ranks.
    fn lower(goal: Collective, owners: &[usize], receivers: usize) -> Result<(), PlanError> {
        let target = Target::Program { in_place: false, nodes: &[0; 3] };
        let mut plan = PlanBuilder::for_target(Spec::new("copies", goal, 3), 1, target)?;
        let (input, output) = (plan.input(), plan.output());
        plan.rotate_lanes(owners.iter().copied(), |plan, owner| {
            let copies = (0..receivers).map(|rank| output.chunk(rank, owner));
            plan.transfer(owner, [input.chunk(owner, 0)], copies);
        });
        plan.finish_lanes().map(drop)
    }

    #[test]
    fn rotations_that_do_not_prove_the_whole_plan_are_refused() {
        use Collective::{AllGather, AllReduce, Gather};
        lower(AllGather, &[0, 1, 2], 3).unwrap();
        for (refused, reason) in [
            (lower(AllGather, &[0, 1, 2], 2), "makes 6 of 9 results"),
            (lower(AllGather, &[0, 1], 3), "makes 6 of 9 results"),
            (lower(AllGather, &[0, 1, 1], 3), "gives lane 1 for 2"),
            (lower(Gather { root: 0 }, &[0, 1, 2], 1), "cannot be rotated"),
            (lower(AllReduce, &[0], 3), "missing"),
        ] {
            let message = refused.unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }
}
