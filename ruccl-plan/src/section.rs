//! The unit of verification and lowering: a whole schedule, or all the transfers of a few lanes.

use std::mem;

use crate::layout::Layout;
use crate::memory::TryGrow;
use crate::table::Table;
use crate::{Area, Chunk, PlanError, Schedule};

pub(crate) struct Section<'a> {
    pub(crate) schedule: &'a Schedule,
    pub(crate) layout: &'a Layout,
    /// None for a whole schedule.
    used: Option<Used>,
}

/// The chunks that some lanes use.
#[derive(Default)]
struct Used {
    inputs: Vec<Chunk>,
    outputs: Vec<Chunk>,
    cells: usize,
}

impl<'a> Section<'a> {
    pub(crate) fn whole(schedule: &'a Schedule, layout: &'a Layout) -> Self {
        Self { schedule, layout, used: None }
    }

    /// For a schedule that is out of place and in bounds, and holds only some of a plan's lanes.
    pub(crate) fn of_lanes(schedule: &'a Schedule, layout: &'a Layout) -> Result<Self, PlanError> {
        let transfers = schedule.steps.iter().flatten();
        let writes: usize = transfers.clone().map(|it| it.count * it.destinations.len()).sum();
        let (mut used, mut seen) = (Used::default(), Table::sparse(2 * writes, false)?);
        for transfer in transfers {
            let inputs = transfer.sources.iter().filter(|first| first.area == Area::Input);
            for first in inputs.chain(&transfer.destinations) {
                for chunk in (0..transfer.count).map(|part| first.offset(part)) {
                    if mem::replace(seen.get_mut(layout.cell(chunk))?, true) {
                        continue;
                    }
                    used.cells += 1;
                    match chunk.area {
                        Area::Input => used.inputs.try_push(chunk)?,
                        Area::Output => used.outputs.try_push(chunk)?,
                        Area::Scratch => {}
                    }
                }
            }
        }
        Ok(Self { schedule, layout, used: Some(used) })
    }

    /// The input chunks that hold a value at the start.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = Chunk> {
        let all = self.used.is_none().then(|| self.layout.inputs()).into_iter().flatten();
        all.chain(self.used.iter().flat_map(|used| &used.inputs).copied())
    }

    /// Its output chunks, whether or not the goal has a value for them.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = Chunk> {
        let all = self.used.is_none().then(|| self.layout.outputs()).into_iter().flatten();
        all.chain(self.used.iter().flat_map(|used| &used.outputs).copied())
    }

    /// At least the number of its inputs, and of its outputs.
    pub(crate) fn ends(&self) -> [usize; 2] {
        match &self.used {
            Some(used) => [used.inputs.len(), used.outputs.len()],
            None => [Area::Input, Area::Output].map(|it| self.layout.ranks * self.layout.len(it)),
        }
    }

    /// A table with `len` indices for a whole schedule, and at most one for each cell otherwise.
    pub(crate) fn table<T: Copy>(&self, len: usize, blank: T) -> Result<Table<T>, PlanError> {
        match &self.used {
            Some(used) => Table::sparse(used.cells, blank),
            None => Table::dense(len, blank),
        }
    }
}
