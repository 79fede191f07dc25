//! The layout of a plan's buffers: their sizes, their aliasing, and the expected value of each
//! output.

use std::ops::Range;

use ruccl_core::Collective;

use crate::limits::{MAX_ACCESSES, MAX_CHUNKS, MAX_RANKS, within};
use crate::{Area, Chunk, CustomCollective, Goal, PlanError, Quoted, Schedule, Spec};

/// Chunk `index` of the inputs of `ranks`, each counted once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Inputs {
    pub(crate) ranks: Range<usize>,
    pub(crate) index: usize,
}

/// Numbers every chunk of every rank as a *cell*. Chunks that alias are one cell.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) goal: Goal,
    pub(crate) ranks: usize,
    pub(crate) chunks_per_share: usize,
    pub(crate) in_place: bool,
    // Every rank has buffers of the full size, even where the collective ignores them.
    input_chunks: usize,
    output_chunks: usize,
    scratch_chunks: usize,
}

impl Layout {
    pub(crate) fn of(schedule: &Schedule) -> Result<Self, PlanError> {
        Self::new(&schedule.spec, schedule.chunks_per_share, schedule.scratch_chunks)
    }

    /// Checks that the description makes sense and is within the limits.
    pub(crate) fn new(
        spec: &Spec,
        chunks_per_share: usize,
        scratch_chunks: usize,
    ) -> Result<Self, PlanError> {
        let ranks = within("ranks", spec.ranks, MAX_RANKS)?;
        if ranks == 0 || chunks_per_share == 0 {
            return Err(PlanError::Invalid(format!(
                "a plan needs at least one rank and one chunk a share, not {ranks} and {chunks_per_share}"
            )));
        }
        if let Some(size) = spec.ranks_per_node.filter(|&size| !ranks.is_multiple_of(size)) {
            return Err(PlanError::Invalid(format!(
                "{ranks} ranks do not divide into nodes of {size}"
            )));
        }
        let (inputs, outputs) = match &spec.goal {
            Goal::Standard(collective) => {
                let root = collective.root().unwrap_or(0);
                if root >= ranks {
                    return Err(PlanError::Invalid(format!(
                        "root {root} is not one of the {ranks} ranks"
                    )));
                }
                (collective.input_shares(root, ranks), collective.output_shares(root, ranks))
            }
            Goal::Custom(custom) => {
                check_custom(custom, ranks, chunks_per_share)?;
                (custom.input_shares, custom.output_shares)
            }
        };
        let layout = Self {
            goal: spec.goal.clone(),
            ranks,
            chunks_per_share,
            in_place: spec.in_place,
            input_chunks: inputs.saturating_mul(chunks_per_share),
            output_chunks: outputs.saturating_mul(chunks_per_share),
            scratch_chunks,
        };
        within("chunks over all ranks", layout.cells(), MAX_CHUNKS)?;
        Ok(layout)
    }

    /// The number of chunks in each rank's `area`.
    pub(crate) fn len(&self, area: Area) -> usize {
        match area {
            Area::Input => self.input_chunks,
            Area::Output => self.output_chunks,
            Area::Scratch => self.scratch_chunks,
        }
    }

    /// The number of cells in all.
    pub(crate) fn cells(&self) -> usize {
        self.ranks.saturating_mul(self.cells_per_rank())
    }

    fn cells_per_rank(&self) -> usize {
        self.callers_chunks().saturating_add(self.scratch_chunks)
    }

    fn callers_chunks(&self) -> usize {
        if self.in_place {
            self.input_chunks.max(self.output_chunks)
        } else {
            self.input_chunks.saturating_add(self.output_chunks)
        }
    }

    /// Where `area` starts in the larger of a rank's two buffers, when they are the same memory.
    pub(crate) fn aliased_start(&self, rank: usize, area: Area) -> usize {
        match (&self.goal, area) {
            (Goal::Standard(Collective::AllGather | Collective::Gather { .. }), Area::Input)
            | (
                Goal::Standard(Collective::ReduceScatter | Collective::Scatter { .. }),
                Area::Output,
            ) => rank * self.chunks_per_share,
            _ => 0,
        }
    }

    /// The position of a chunk among the cells of its own rank.
    pub(crate) fn local_cell(&self, chunk: Chunk) -> usize {
        let start = match chunk.area {
            Area::Scratch => self.callers_chunks(),
            area if self.in_place => self.aliased_start(chunk.rank, area),
            Area::Input => 0,
            Area::Output => self.input_chunks,
        };
        start + chunk.index
    }

    /// The cell of a chunk that is in bounds. A range of chunks is a range of cells.
    pub(crate) fn cell(&self, chunk: Chunk) -> usize {
        chunk.rank * self.cells_per_rank() + self.local_cell(chunk)
    }

    /// The output chunk that is the same cell as `chunk`, if there is one.
    pub(crate) fn as_output(&self, chunk: Chunk) -> Option<Chunk> {
        let first = Chunk::new(chunk.rank, Area::Output, 0);
        let index = self.local_cell(chunk).checked_sub(self.local_cell(first))?;
        (index < self.output_chunks).then(|| first.offset(index))
    }

    /// The input chunks that hold a value at the start.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = Chunk> {
        (0..self.ranks).flat_map(move |rank| {
            let len = match &self.goal {
                Goal::Standard(collective) if collective.input_shares(rank, self.ranks) == 0 => 0,
                _ => self.input_chunks,
            };
            (0..len).map(move |index| Chunk::new(rank, Area::Input, index))
        })
    }

    /// Every output chunk, whether or not the goal has a value for it.
    pub(crate) fn outputs(&self) -> impl Iterator<Item = Chunk> + use<> {
        let len = self.output_chunks;
        (0..self.ranks)
            .flat_map(move |rank| (0..len).map(move |index| Chunk::new(rank, Area::Output, index)))
    }

    /// The inputs whose reduction `output` must hold; none if the goal does not say.
    pub(crate) fn expected(&self, output: Chunk) -> impl Iterator<Item = Inputs> {
        let per_share = self.chunks_per_share;
        let (share, part) = (output.index / per_share, output.index % per_share);
        let (standard, listed) = match &self.goal {
            Goal::Standard(collective) => {
                (standard_result(*collective, self.ranks, output.rank, share), None)
            }
            Goal::Custom(custom) => (None, custom.results.get(&(output.rank, share))),
        };
        let listed = listed.into_iter().flatten().map(|&(rank, share)| (rank..rank + 1, share));
        standard
            .into_iter()
            .chain(listed)
            .map(move |(ranks, share)| Inputs { ranks, index: share * per_share + part })
    }
}

/// The ranks, and the share of their inputs, that make output `share` of `rank`.
#[inline]
pub(crate) fn standard_result(
    collective: Collective,
    ranks: usize,
    rank: usize,
    share: usize,
) -> Option<(Range<usize>, usize)> {
    if collective.output_shares(rank, ranks) == 0 {
        return None;
    }
    let only = |rank| rank..rank + 1;
    Some(match collective {
        Collective::Broadcast { root } => (only(root), 0),
        Collective::Scatter { root } => (only(root), rank),
        Collective::Gather { .. } | Collective::AllGather => (only(share), 0),
        Collective::AllToAll => (only(share), rank),
        Collective::Reduce { .. } | Collective::AllReduce => (0..ranks, 0),
        Collective::ReduceScatter => (0..ranks, rank),
        Collective::Scan => (0..rank + 1, 0),
        _ => unreachable!("{collective} has no stated result"),
    })
}

fn check_custom(
    custom: &CustomCollective,
    ranks: usize,
    chunks_per_share: usize,
) -> Result<(), PlanError> {
    let invalid =
        |problem| PlanError::Invalid(format!("collective {} {problem}", Quoted(&custom.name)));
    if custom.input_shares == 0 {
        return Err(invalid("has no input".to_owned()));
    }
    let terms: usize = custom.results.values().map(Vec::len).sum();
    within("terms in its results", terms.saturating_mul(chunks_per_share), MAX_ACCESSES)?;
    let check = |(rank, share): (usize, usize), area: Area, shares: usize| {
        if rank < ranks && share < shares {
            return Ok(());
        }
        Err(invalid(format!(
            "names {area} share {share} of rank {rank}, but there are {ranks} ranks with {shares} each"
        )))
    };
    for (&output, inputs) in &custom.results {
        check(output, Area::Output, custom.output_shares)?;
        if inputs.is_empty() {
            let (rank, share) = output;
            return Err(invalid(format!("makes output share {share} of rank {rank} from nothing")));
        }
        for &input in inputs {
            check(input, Area::Input, custom.input_shares)?;
        }
    }
    Ok(())
}
