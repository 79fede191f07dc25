//! For the writers: what each instruction must wait for, once it is placed in a thread block.

use std::collections::{BTreeMap, HashMap};

use super::history::History;

/// A rank, and the id of one of its blocks.
pub(super) type BlockId = (usize, usize);

/// Takes instructions in an order in which they could run one by one, and numbers them from 0.
pub(super) struct Dependencies {
    history: History,
    blocks: Vec<BlockId>,
    /// For two blocks, the last instruction of the second that the first has waited for.
    awaited: HashMap<(BlockId, BlockId), usize>,
}

/// The earlier instructions that touch an instruction's cells.
#[derive(Default)]
pub(super) struct Needs {
    /// The last one in its own block.
    pub(super) in_own_block: Option<usize>,
    /// The last one in each other block, unless its block has waited for that or a later one.
    pub(super) in_other_blocks: BTreeMap<BlockId, usize>,
}

impl Dependencies {
    pub(super) fn new(cells: usize) -> Self {
        Self { history: History::new(cells), blocks: Vec::new(), awaited: HashMap::new() }
    }

    pub(super) fn add(
        &mut self,
        block: BlockId,
        reads: impl IntoIterator<Item = usize>,
        writes: impl IntoIterator<Item = usize>,
    ) -> Needs {
        let mut needs = Needs::default();
        for &earlier in self.history.record(self.blocks.len(), reads, writes) {
            let other = self.blocks[earlier];
            if other == block {
                needs.in_own_block = needs.in_own_block.max(Some(earlier));
            } else if self.awaited.get(&(block, other)) < Some(&earlier) {
                self.awaited.insert((block, other), earlier);
                needs.in_other_blocks.insert(other, earlier);
            }
        }
        self.blocks.push(block);
        needs
    }
}
