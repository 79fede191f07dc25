//! Making each step wait for the steps of other blocks that touch its chunks before it.

use std::collections::{BTreeMap, HashMap};

use super::blocks::Placement;
use crate::Chunk;
use crate::formats::history::History;
use crate::formats::xml::model::{Slot, Step, ThreadBlock};
use crate::layout::Layout;

/// Fills in the steps of each rank's blocks.
pub(super) fn add(placement: Placement, layout: &Layout) -> Vec<Vec<ThreadBlock>> {
    let Placement { mut blocks, instructions } = placement;
    let mut history = History::new(layout.cells());
    // Each instruction's step within its block.
    let mut numbers: Vec<usize> = Vec::with_capacity(instructions.len());
    // For a rank and two of its blocks, the last step of the second that the first has waited for.
    let mut awaited: HashMap<(usize, usize, usize), Option<usize>> = HashMap::new();

    for (index, &(rank, block, instruction)) in instructions.iter().enumerate() {
        let mut needs = BTreeMap::new();
        for &earlier in history.record(index, instruction.reads(layout), instruction.writes(layout))
        {
            let (other, number) = (instructions[earlier].1, numbers[earlier]);
            if other != block {
                let latest = awaited.entry((rank, block, other)).or_default();
                if *latest < Some(number) {
                    *latest = Some(number);
                    needs.insert(other, number);
                }
            }
        }
        for (&other, &number) in &needs {
            blocks[rank][other].steps[number].announces = true;
        }
        // A step has room for one dependency. The others go on nops before it.
        let (dependency, steps) = (needs.pop_last(), &mut blocks[rank][block].steps);
        steps.extend(needs.into_iter().map(|it| Step { dependency: Some(it), ..Step::NOP }));
        numbers.push(steps.len());
        steps.push(Step {
            kind: instruction.kind,
            source: slot(instruction.source),
            destination: slot(instruction.destination),
            count: instruction.count,
            dependency,
            announces: false,
        });
    }
    blocks
}

fn slot(chunk: Chunk) -> Slot {
    Slot { area: chunk.area, offset: chunk.index as i64 }
}
