//! Writing instructions as steps, each of which waits for the other blocks that it must follow.

use super::blocks::Placement;
use crate::Chunk;
use crate::formats::dependencies::Dependencies;
use crate::formats::xml::model::{Slot, Step, ThreadBlock};
use crate::layout::Layout;

/// Each rank's blocks, with their steps.
pub(super) fn fill_blocks(placement: Placement, layout: &Layout) -> Vec<Vec<ThreadBlock>> {
    let Placement { mut blocks, instructions } = placement;
    let mut dependencies = Dependencies::new(layout.cells());
    // Each instruction's step within its block.
    let mut numbers: Vec<usize> = Vec::with_capacity(instructions.len());

    for &(rank, block, instruction) in &instructions {
        let (reads, writes) = (instruction.reads(layout), instruction.writes(layout));
        let needs = dependencies.add((rank, block), reads.flatten(), writes.into_iter().flatten());
        let needs = needs.in_other_blocks.into_iter().map(|((_, other), it)| (other, numbers[it]));
        let mut needs: Vec<_> = needs.collect();
        for &(other, number) in &needs {
            blocks[rank][other].steps[number].announces = true;
        }
        // A step has room for one dependency. The others go on nops before it.
        let (dependency, steps) = (needs.pop(), &mut blocks[rank][block].steps);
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
