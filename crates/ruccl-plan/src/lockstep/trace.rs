//! Finding the sends in a plan, by following each address through its buffers.

use super::{Conditions, Hop, Sends};
use crate::Plan;

/// A send for each chunk that crosses ranks. Whether they compute the goal is still to be proved.
pub(super) fn sends(plan: &Plan, conditions: &Conditions) -> Sends {
    let (layout, chunks) = (plan.layout(), plan.schedule().chunks_per_share);
    let inputs = conditions.inputs();
    // A cell has no address if it holds an unused input, or a mixture. No result needs either.
    let mut addresses = vec![None; layout.cells()];
    for chunk in layout.inputs() {
        let whole = inputs[chunk.rank].get(chunk.index / chunks);
        addresses[layout.cell(chunk)] = whole.map(|whole| whole * chunks + chunk.index % chunks);
    }

    let mut steps = Vec::new();
    for transfers in &plan.schedule().steps {
        // What a transfer collects from other ranks, it can pass on only a step later.
        let (mut first, mut second, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        for transfer in transfers {
            let collects = transfer.sources.iter().any(|source| source.rank != transfer.rank);
            for part in 0..transfer.count {
                let mut read = transfer.sources.iter().map(|it| addresses[layout.cell(*it) + part]);
                let address = read.next().flatten().filter(|&it| read.all(|next| next == Some(it)));
                let written = transfer.destinations.iter().map(|it| layout.cell(*it) + part);
                writes.extend(written.map(|cell| (cell, address)));
                for (from, to) in transfer.crossings() {
                    let is_late = collects && from == transfer.rank;
                    let step = if is_late { &mut second } else { &mut first };
                    step.extend(address.map(|address| Hop { address, from, to }));
                }
            }
        }
        for (cell, address) in writes {
            addresses[cell] = address;
        }
        for mut step in [first, second].into_iter().filter(|step| !step.is_empty()) {
            step.sort_unstable();
            steps.push(step);
        }
    }
    Sends { chunks, steps }
}
