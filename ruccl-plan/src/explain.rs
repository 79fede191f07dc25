//! Describing a plan in text.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display, Formatter};
use std::rc::Rc;

use ruccl_core::Collective;

use crate::layout::Layout;
use crate::limits::within;
use crate::topology::{name_ranks, rank_set};
use crate::{Area, Chunk, Goal, Plan, PlanError, Transfer};

/// The most chunks in the inputs and outputs of all ranks, each of which is listed.
const MAX_CHUNKS: usize = 1 << 21;
/// The most moves of the followed chunk that are listed.
const MAX_MOVES: usize = 10_000;

impl Plan {
    /// Describes each chunk id, and traces the chunk with id `follow` through the steps.
    ///
    /// Input chunks that are summed together share an id. For the standard collectives, the ids are
    /// the addresses used in MSCCL JSON.
    ///
    /// Fails if the inputs and outputs have more than 2²¹ chunks in total. The trace stops after
    /// 10,000 moves.
    ///
    /// ```
    /// use ruccl_plan::{Collective, algorithms};
    ///
    /// let text = algorithms::ring(Collective::AllGather, 4)?.explain(2)?.to_string();
    /// assert!(text.contains("chunk 2 is input[0] of rank 2, and ends in output[2] of ranks 0 to 3"));
    /// assert!(text.contains("step 1: rank 0 copies output[2] of rank 3 to output[2] of rank 0"));
    /// # Ok::<(), ruccl_plan::PlanError>(())
    /// ```
    pub fn explain(&self, follow: usize) -> Result<impl Display + use<'_>, PlanError> {
        let layout = self.layout();
        let chunks = layout.ranks * (layout.len(Area::Input) + layout.len(Area::Output));
        within("input and output chunks to explain", chunks, MAX_CHUNKS)?;
        let meanings = meanings(&layout);
        if follow >= meanings.len() {
            let last = meanings.len() - 1;
            return Err(PlanError::Invalid(format!(
                "there is no chunk {follow}; the ids are 0 to {last}"
            )));
        }
        Ok(Explanation { plan: self, layout, meanings, follow })
    }
}

struct Explanation<'a> {
    plan: &'a Plan,
    layout: Layout,
    meanings: Vec<Meaning>,
    follow: usize,
}

/// The inputs that have one id, and the outputs that they must reach.
#[derive(Default)]
struct Meaning {
    inputs: Vec<Chunk>,
    outputs: Vec<Chunk>,
}

/// What the inputs with one id have in common. Ids count these in order.
fn identity(layout: &Layout, rank: usize, index: usize) -> (usize, usize, usize) {
    let (share, part) = (index / layout.chunks_per_share, index % layout.chunks_per_share);
    match layout.goal {
        Goal::Standard(collective) if collective.reduces() => (share, 0, part),
        Goal::Standard(_) => (share, rank, part),
        Goal::Custom(_) => (rank, share, part),
    }
}

fn meanings(layout: &Layout) -> Vec<Meaning> {
    let mut meanings: BTreeMap<_, Meaning> = BTreeMap::new();
    for input in layout.inputs() {
        meanings.entry(identity(layout, input.rank, input.index)).or_default().inputs.push(input);
    }
    for output in layout.outputs() {
        for inputs in layout.expected(output) {
            let id = identity(layout, inputs.ranks.start, inputs.index);
            meanings.entry(id).or_default().outputs.push(output);
        }
    }
    let is_used = |meaning: &Meaning| !meaning.outputs.is_empty() || !layout.goal.has_result();
    meanings.into_values().filter(is_used).collect()
}

impl Display for Explanation<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [input, output, scratch] =
            [Area::Input, Area::Output, Area::Scratch].map(|area| self.layout.len(area));
        writeln!(
            f,
            "Counted in chunks, a rank's input is {input} long, its output {output} and its scratch {scratch}."
        )?;
        if self.layout.in_place {
            writeln!(f, "The input and the output are one buffer.")?;
        }
        writeln!(f, "\nWhat the chunk ids mean:")?;
        for (id, meaning) in self.meanings.iter().enumerate() {
            writeln!(f, "  chunk {id} is {}", self.meaning(meaning))?;
        }
        writeln!(f, "\nChunk {}, step by step:", self.follow)?;
        self.moves(f)
    }
}

impl Explanation<'_> {
    fn meaning(&self, Meaning { inputs, outputs }: &Meaning) -> String {
        let sum = if inputs.len() > 1 { "the sum of " } else { "" };
        let (inputs, ends) = (places(inputs), places(outputs));
        match &self.layout.goal {
            Goal::Standard(Collective::Scan) => {
                format!("{sum}{inputs}, and ends in {ends}, each with the terms up to its own")
            }
            Goal::Custom(_) if outputs.is_empty() => {
                format!("{inputs}; nothing says where it should end")
            }
            Goal::Custom(_) => format!("{inputs}, and goes into {ends}"),
            Goal::Standard(_) => format!("{sum}{inputs}, and ends in {ends}"),
        }
    }

    fn moves(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let inputs = &self.meanings[self.follow].inputs;
        // For each cell that holds some of the chunk, the ranks whose terms it has.
        let mut holders: HashMap<usize, Rc<[usize]>> =
            inputs.iter().map(|&input| (self.layout.cell(input), [input.rank].into())).collect();
        let mut moves = 0;
        for (step, transfers) in self.plan.schedule().steps.iter().enumerate() {
            let (mut gained, mut lost) = (Vec::new(), Vec::new());
            for (transfer, part) in
                transfers.iter().flat_map(|it| (0..it.count).map(move |part| (it, part)))
            {
                let cell = |first: &Chunk| self.layout.cell(first.offset(part));
                let held = transfer.sources.iter().filter_map(|source| holders.get(&cell(source)));
                let terms = rank_set(held.flat_map(|terms| terms.iter().copied()));
                let written = transfer.destinations.iter().map(cell);
                if terms.is_empty() {
                    lost.extend(written.filter(|cell| holders.contains_key(cell)));
                    continue;
                }
                moves += 1;
                if moves > MAX_MOVES {
                    return writeln!(f, "  and so on: only {MAX_MOVES} moves are listed");
                }
                let progress = progress(&terms, inputs.len());
                writeln!(f, "  step {step}: {}{progress}", action(transfer, part))?;
                let terms = Rc::<[usize]>::from(terms);
                gained.extend(written.map(|cell| (cell, Rc::clone(&terms))));
            }
            lost.iter().for_each(|cell| _ = holders.remove(cell));
            holders.extend(gained);
        }
        if moves > 0 { Ok(()) } else { writeln!(f, "  no step moves it") }
    }
}

fn action(transfer: &Transfer, part: usize) -> String {
    let at =
        |chunks: &[Chunk]| places(&chunks.iter().map(|it| it.offset(part)).collect::<Vec<_>>());
    let (rank, from, to) = (transfer.rank, at(&transfer.sources), at(&transfer.destinations));
    match transfer.sources.len() {
        1 => format!("rank {rank} copies {from} to {to}"),
        _ => format!("rank {rank} adds up {from} into {to}"),
    }
}

fn progress(terms: &[usize], all: usize) -> String {
    match terms.len() {
        _ if all == 1 => String::new(),
        some if some == all => " (the whole sum)".to_owned(),
        _ => format!(" (so far: {})", name_ranks(terms)),
    }
}

/// As in `input[0] of ranks 0 to 3 and output[1] of rank 2`.
fn places(chunks: &[Chunk]) -> String {
    let mut holders: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for chunk in chunks {
        holders.entry((chunk.area, chunk.index)).or_default().push(chunk.rank);
    }
    let place =
        |((area, index), holders)| format!("{area}[{index}] of {}", name_ranks(&rank_set(holders)));
    holders.into_iter().map(place).collect::<Vec<_>>().join(" and ")
}
