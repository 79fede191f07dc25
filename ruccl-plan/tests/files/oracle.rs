//! Second opinions on what a reader accepts. They share no code with the library: each runs on
//! numbers, and panics if the result is wrong. The fuzz targets use them too.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ruccl_plan::{Area, Chunk, Collective, Goal, Plan};

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// One number for each chunk of each rank.
pub(crate) struct Memory<'a> {
    plan: &'a Plan,
    /// Picks the inputs.
    seed: u64,
    cells: HashMap<Chunk, u64>,
}

impl<'a> Memory<'a> {
    pub(crate) fn new(plan: &'a Plan, seed: u64) -> Self {
        let mut memory = Self { plan, seed, cells: HashMap::new() };
        for rank in 0..plan.spec().ranks {
            for index in 0..plan.input_shares() * plan.schedule().chunks_per_share {
                memory.set(Chunk::new(rank, Area::Input, index), hash((seed, rank, index)));
            }
        }
        memory
    }

    fn cell(&self, chunk: Chunk) -> Chunk {
        use Collective::{AllGather, Gather, ReduceScatter, Scatter};
        if !self.plan.spec().in_place || chunk.area == Area::Scratch {
            return chunk;
        }
        let is_part = matches!(
            (&self.plan.spec().goal, chunk.area),
            (Goal::Standard(AllGather | Gather { .. }), Area::Input)
                | (Goal::Standard(ReduceScatter | Scatter { .. }), Area::Output)
        );
        let start = if is_part { chunk.rank * self.plan.schedule().chunks_per_share } else { 0 };
        Chunk::new(chunk.rank, Area::Input, start + chunk.index)
    }

    pub(crate) fn get(&self, chunk: Chunk) -> u64 {
        self.cells.get(&self.cell(chunk)).copied().unwrap_or_else(|| hash(("junk", chunk)))
    }

    pub(crate) fn set(&mut self, chunk: Chunk, value: u64) {
        self.cells.insert(self.cell(chunk), value);
    }

    pub(crate) fn assert_right(&self) {
        let chunks = self.plan.schedule().chunks_per_share;
        for ((rank, share), terms) in self.plan.results() {
            for part in 0..chunks {
                let terms = terms
                    .iter()
                    .map(|&(rank, share)| hash((self.seed, rank, share * chunks + part)));
                let output = Chunk::new(rank, Area::Output, share * chunks + part);
                assert_eq!(self.get(output), terms.fold(0, u64::wrapping_add), "{output}");
            }
        }
    }
}

fn after(first: Chunk, by: usize) -> Chunk {
    Chunk { index: first.index + by, ..first }
}

/// Runs the steps of a plan.
pub(crate) fn check_plan(plan: &Plan) {
    let mut memory = Memory::new(plan, 0);
    for step in &plan.schedule().steps {
        let mut writes = Vec::new();
        for transfer in step {
            for part in 0..transfer.count {
                let terms = transfer.sources.iter().map(|&first| memory.get(after(first, part)));
                let sum = terms.fold(0, u64::wrapping_add);
                writes.extend(transfer.destinations.iter().map(|&first| (after(first, part), sum)));
            }
        }
        writes.into_iter().for_each(|(chunk, value)| memory.set(chunk, value));
    }
    memory.assert_right();
}

type Attributes<'a> = HashMap<&'a str, &'a str>;

struct Block<'a> {
    rank: usize,
    attributes: Attributes<'a>,
    steps: Vec<Attributes<'a>>,
    done: usize,
}

/// The blocks of a file in the plain style that generators write.
fn blocks(xml: &str) -> Vec<Block<'_>> {
    let (mut blocks, mut rank) = (Vec::new(), 0);
    for (name, rest) in xml.split('<').filter_map(|tag| tag.split_once(' ')) {
        let pieces: Vec<_> = rest.split('"').collect();
        let pairs = pieces.chunks_exact(2).map(|it| (it[0].trim_matches([' ', '=']), it[1]));
        let attributes: Attributes = pairs.collect();
        match name {
            "gpu" => rank = attributes["id"].parse().unwrap(),
            "tb" => blocks.push(Block { rank, attributes, steps: Vec::new(), done: 0 }),
            "step" => blocks.last_mut().unwrap().steps.push(attributes),
            _ => {}
        }
    }
    blocks
}

/// Runs the thread blocks of `xml`, which claims to compute what `plan` does, in several orders.
pub(crate) fn check_xml(xml: &str, plan: &Plan) {
    for seed in 0..6 {
        let mut blocks = blocks(xml);
        let (mut memory, mut fifos) = (Memory::new(plan, 0), HashMap::new());
        // A fixed priority lets some blocks run far ahead of others, which is what shows a race.
        let mut order: Vec<_> = (0..blocks.len()).collect();
        order.sort_by_key(|block| hash((seed, block)));
        while let Some(&next) =
            order.iter().find(|&&it| try_step(&blocks, it, &mut memory, &mut fifos))
        {
            blocks[next].done += 1;
        }
        assert!(blocks.iter().all(|block| block.done == block.steps.len()), "deadlock");
        assert!(fifos.values().all(VecDeque::is_empty), "a message is left over");
        memory.assert_right();
    }
}

type Fifos = HashMap<[usize; 3], VecDeque<Vec<u64>>>;

fn try_step(blocks: &[Block], index: usize, memory: &mut Memory, fifos: &mut Fifos) -> bool {
    let Block { rank, ref attributes, ref steps, done } = blocks[index];
    let Some(step) = steps.get(done) else { return false };
    let number = |of: &Attributes, name: &str| of[name].parse::<usize>().unwrap();
    if step["depid"] != "-1" {
        let is_named = |it: &&Block| it.rank == rank && it.attributes["id"] == step["depid"];
        if blocks.iter().find(is_named).unwrap().done <= number(step, "deps") {
            return false;
        }
    }
    let range = |side: &str| {
        let areas = [("i", Area::Input), ("o", Area::Output), ("s", Area::Scratch)];
        let area = HashMap::from(areas)[step[&*format!("{side}buf")]];
        let first = Chunk::new(rank, area, number(step, &format!("{side}off")));
        (0..number(step, "cnt")).map(move |part| after(first, part))
    };
    let (kind, channel) = (step["type"], number(attributes, "chan"));
    let mut values = vec![0; if kind == "nop" { 0 } else { number(step, "cnt") }];
    if ["r", "rcs", "rrc", "rrs", "rrcs"].contains(&kind) {
        let fifo = fifos.entry([number(attributes, "recv"), rank, channel]).or_default();
        let Some(message) = fifo.pop_front() else { return false };
        assert_eq!(message.len(), values.len());
        values = message;
    }
    let addends: &[&str] = match kind {
        "re" => &["src", "dst"],
        "s" | "cpy" | "rrc" | "rrs" | "rrcs" => &["src"],
        _ => &[],
    };
    for side in addends {
        values
            .iter_mut()
            .zip(range(side))
            .for_each(|(sum, at)| *sum = sum.wrapping_add(memory.get(at)));
    }
    if !["s", "rrs", "nop"].contains(&kind) {
        range("dst").zip(&values).for_each(|(at, &value)| memory.set(at, value));
    }
    if kind.ends_with('s') {
        fifos.entry([rank, number(attributes, "send"), channel]).or_default().push_back(values);
    }
    true
}
