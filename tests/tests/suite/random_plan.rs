//! Valid plans that nobody would write. They keep partial results in any free chunk, inputs and
//! outputs included, swap them, and overwrite their own sources.

use fastrand::Rng;
use ruccl_plan::{Chunks, Collective, Plan, PlanBuilder, Spec};
use ruccl_tests::sources;

/// One chunk of the result, on its way.
struct Task {
    /// Where the partial results are that it is the reduction of.
    partials: Vec<Chunks>,
    outputs: Vec<Chunks>,
}

struct Writer {
    plan: PlanBuilder,
    rng: Rng,
    ranks: usize,
    tasks: Vec<Task>,
    /// The chunks that hold nothing that is still needed.
    free: Vec<Chunks>,
}

pub(crate) fn random_plan(collective: Collective, ranks: usize, in_place: bool, seed: u64) -> Plan {
    let mut rng = Rng::with_seed(seed);
    let parts = rng.usize(1..=3);
    let mut spec = Spec::new("random", collective, ranks);
    spec.in_place = in_place;
    let plan = PlanBuilder::from_spec(spec, parts);
    let mut writer = Writer { plan, rng, ranks, tasks: Vec::new(), free: Vec::new() };
    writer.set_tasks(collective, in_place, parts);
    for _ in 0..writer.rng.usize(0..4 * ranks) {
        writer.wander();
    }
    while let Some(task) = writer.tasks.iter().position(|task| task.partials.len() > 1) {
        writer.fold(task);
        writer.wander();
    }
    writer.deliver();
    writer.plan.build().unwrap()
}

impl Writer {
    fn set_tasks(&mut self, collective: Collective, in_place: bool, parts: usize) {
        let (ranks, root) = (self.ranks, collective.root().unwrap_or(0));
        let shares = [collective.input_shares(root, ranks), collective.output_shares(root, ranks)];
        let (buffers, larger) =
            ([self.plan.input(), self.plan.output()], usize::from(shares[1] > shares[0]));
        // In place, a chunk has two names. This gives the one in the larger buffer.
        let chunk = |side: usize, rank: usize, index: usize| match in_place {
            true if shares[side] < shares[larger] => {
                buffers[larger].chunk(rank, rank * parts + index)
            }
            true => buffers[larger].chunk(rank, index),
            false => buffers[side].chunk(rank, index),
        };
        let spare = if collective == Collective::Scan { ranks * parts + 2 } else { 2 };
        let scratch = self.plan.scratch("spare", spare);
        for rank in 0..ranks {
            self.free.extend((0..spare).map(|index| scratch.chunk(rank, index)));
            for side in (0..2).filter(|&side| !in_place || side == larger) {
                self.free.extend((0..shares[side] * parts).map(|index| chunk(side, rank, index)));
            }
            for index in 0..collective.output_shares(rank, ranks) * parts {
                let (from, share) = sources(collective, ranks, rank, index / parts);
                let partials: Vec<_> =
                    from.map(|q| chunk(0, q, share * parts + index % parts)).collect();
                match self.tasks.iter_mut().find(|task| task.partials == partials) {
                    Some(task) => task.outputs.push(chunk(1, rank, index)),
                    None => {
                        self.tasks.push(Task { partials, outputs: vec![chunk(1, rank, index)] })
                    }
                }
            }
        }
        self.free.retain(|cell| self.tasks.iter().all(|task| !task.partials.contains(cell)));
        self.give_each_task_its_own_inputs();
        self.rng.shuffle(&mut self.tasks);
    }

    /// A scan uses an input in several results.
    fn give_each_task_its_own_inputs(&mut self) {
        for task in 1..self.tasks.len() {
            for index in 0..self.tasks[task].partials.len() {
                let input = self.tasks[task].partials[index];
                if self.tasks[..task].iter().any(|earlier| earlier.partials.contains(&input)) {
                    let copy = self.take_free();
                    self.tasks[task].partials[index] = self.plan.copy(input, copy);
                }
            }
        }
    }

    fn take_free(&mut self) -> Chunks {
        self.free.swap_remove(self.rng.usize(..self.free.len()))
    }

    /// Moves, folds or swaps something.
    fn wander(&mut self) {
        let [a, b] = [(); 2].map(|()| self.rng.usize(..self.tasks.len()));
        if a == b || self.rng.bool() {
            return self.fold(a);
        }
        let (first, second) = (self.tasks[a].partials[0], self.tasks[b].partials[0]);
        self.plan.simultaneously(|plan| {
            plan.copy(first, second);
            plan.copy(second, first);
        });
        (self.tasks[a].partials[0], self.tasks[b].partials[0]) = (second, first);
    }

    /// Folds some partial results, on any rank, into one of themselves or a free chunk.
    fn fold(&mut self, task: usize) {
        let partials = &mut self.tasks[task].partials;
        self.rng.shuffle(partials);
        let mut taken = partials.split_off(self.rng.usize(..partials.len()));
        let sources = taken.clone();
        let to = if self.rng.bool() {
            taken.swap_remove(self.rng.usize(..taken.len()))
        } else {
            self.take_free()
        };
        self.free.extend(taken);
        let never_read = self.rng.choice(&self.free).copied().filter(|_| self.rng.u8(..4) == 0);
        self.plan.transfer(
            self.rng.usize(..self.ranks),
            sources,
            [to].into_iter().chain(never_read),
        );
        self.tasks[task].partials.push(to);
    }

    /// One step takes each result to some of its outputs, and the rest get it from those.
    fn deliver(&mut self) {
        let Self { plan, rng, ranks, tasks, .. } = self;
        let mut relays = Vec::new();
        plan.simultaneously(|plan| {
            for Task { partials, outputs } in tasks {
                rng.shuffle(outputs);
                let later = outputs.split_off(rng.usize(1..=outputs.len()));
                plan.transfer(rng.usize(..*ranks), partials.clone(), outputs.clone());
                relays.push((outputs[0], later));
            }
        });
        for (first, later) in relays {
            later.into_iter().fold(first, |from, to| plan.copy(from, to));
        }
    }
}
