//! Ranks that each run their own part of a plan get what the plan's steps give.

use std::collections::{HashMap, VecDeque};

use ruccl_plan::program::{Move, Operand, Program};
use ruccl_plan::selection::{Choice, Preferences, Selector};
use ruccl_plan::{Area, Collective, Lengths, Part, Piece, Plan, PlanError};

use crate::random_plan::random_plan;

/// Neither commutative nor associative, so that only the plan's own order gives its result.
fn fold(values: impl Iterator<Item = u64>) -> u64 {
    values.reduce(|a, b| a.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(9) ^ b).unwrap()
}

/// Each rank's output, by running the steps on every element of shares of length `len`.
fn by_steps(plan: &Plan, collective: Collective, len: usize) -> Vec<Vec<u64>> {
    let (schedule, ranks) = (plan.schedule(), plan.spec().ranks);
    let parts = schedule.chunks_per_share;
    let start = |part: usize| part * (len / parts) + part.min(len % parts);
    let output_of = |rank| vec![0; collective.output_shares(rank, ranks) * len];
    let mut outputs: Vec<_> = (0..ranks).map(output_of).collect();
    let cell = |rank, area, index| match area {
        Area::Input | Area::Output if plan.spec().in_place => {
            (rank, Area::Output, index + overlap(collective, area) * rank * parts)
        }
        _ => (rank, area, index),
    };
    for offset in 0..start(1) {
        let element = |index: usize| index / parts * len + start(index % parts) + offset;
        let mut cells = HashMap::new();
        for rank in 0..ranks {
            let indices = 0..collective.input_shares(rank, ranks) * parts;
            cells.extend(indices.map(|it| (cell(rank, Area::Input, it), input(rank, element(it)))));
        }
        for step in &schedule.steps {
            let before = cells.clone();
            for (transfer, by) in step.iter().flat_map(|it| (0..it.count).map(move |by| (it, by))) {
                let at = |chunk: &ruccl_plan::Chunk| cell(chunk.rank, chunk.area, chunk.index + by);
                let value = fold(transfer.sources.iter().map(|source| before[&at(source)]));
                cells.extend(transfer.destinations.iter().map(|to| (at(to), value)));
            }
        }
        for (rank, output) in outputs.iter_mut().enumerate() {
            for index in 0..collective.output_shares(rank, ranks) * parts {
                if start(index % parts) + offset < start(index % parts + 1) {
                    output[element(index)] = cells[&cell(rank, Area::Output, index)];
                }
            }
        }
    }
    outputs
}

fn input(rank: usize, element: usize) -> u64 {
    (rank * 1000 + element + 1) as u64
}

/// 1 if `area` is a rank's own share of the other buffer when they overlap, and otherwise 0.
fn overlap(collective: Collective, area: Area) -> usize {
    let (inputs, outputs) = shares_at_root(collective);
    usize::from(if area == Area::Input { inputs < outputs } else { outputs < inputs })
}

fn shares_at_root(collective: Collective) -> (usize, usize) {
    let collective = collective.with_root(0);
    (collective.input_shares(0, 2), collective.output_shares(0, 2))
}

/// Each rank's output, by running the parts. Odd ranks work in place if the collective can.
fn by_parts(parts: &[Part], collective: Collective, len: usize, window: usize) -> Vec<Vec<u64>> {
    let (ranks, lengths, size) = (parts.len(), Lengths::Even(len), parts.len() * len);
    let start = |rank: usize, area| match area {
        Area::Scratch => 2 * size,
        _ if rank % 2 == 1 && collective != Collective::AllToAll => {
            overlap(collective, area) * rank * len
        }
        _ => area as usize * size,
    };
    let (mut memories, mut rounds) = (Vec::new(), Vec::new());
    for (rank, part) in parts.iter().enumerate() {
        let mut memory = vec![0; 2 * size + part.scratch_len(lengths, window)];
        for element in 0..collective.input_shares(rank, ranks) * len {
            memory[start(rank, Area::Input) + element] = input(rank, element);
        }
        memories.push(memory);
        rounds.push(VecDeque::from_iter(part.rounds(lengths, window)));
    }
    let mut wires = vec![VecDeque::<Vec<u64>>::new(); ranks * ranks];
    while rounds.iter().any(|rounds| !rounds.is_empty()) {
        let mut has_moved = false;
        for (rank, (memory, rounds)) in memories.iter_mut().zip(&mut rounds).enumerate() {
            let Some(round) = rounds.front_mut() else { continue };
            let at = |it: &Piece| {
                start(rank, it.area) + it.range.start..start(rank, it.area) + it.range.end
            };
            for (to, piece) in round.sends.drain(..) {
                wires[rank * ranks + to].push_back(memory[at(&piece)].to_vec());
                has_moved = true;
            }
            round.receives.retain(|(from, piece)| {
                let Some(data) = wires[from * ranks + rank].pop_front() else { return true };
                memory[at(piece)].copy_from_slice(&data);
                has_moved = true;
                false
            });
            if !round.receives.is_empty() {
                continue;
            }
            for each in rounds.pop_front().unwrap().folds {
                for offset in 0..each.sources[0].range.len() {
                    let value = fold(each.sources.iter().map(|it| memory[at(it).start + offset]));
                    each.destinations.iter().for_each(|it| memory[at(it).start + offset] = value);
                }
            }
            has_moved = true;
        }
        assert!(has_moved, "the ranks wait for each other");
    }
    assert!(wires.iter().all(VecDeque::is_empty));
    let output = |(rank, memory): (usize, &Vec<u64>)| {
        memory[start(rank, Area::Output)..][..collective.output_shares(rank, ranks) * len].to_vec()
    };
    memories.iter().enumerate().map(output).collect()
}

fn check(plan: &Plan, collective: Collective, parts: &[Part], nodes: &[usize]) {
    let program = Program::new(plan, false, nodes).unwrap();
    for (len, window) in [(1, 9), (7, 2)] {
        let (expected, case) = (by_steps(plan, collective, len), (plan.spec(), len));
        assert_eq!(by_parts(parts, collective, len, window), expected, "{case:?}");
        let expected = program.stats(|lane| 4 * program.part(&program.lanes()[lane], len).len());
        for part in parts {
            let mut stats = part.stats(Lengths::Even(len), 4);
            stats.algorithm = expected.algorithm.clone();
            assert_eq!(stats, expected, "{case:?}");
        }
    }
}

/// Every move of every lane, in a form that ignores the order within a step, the numbers of scratch slots, and
/// the number of the last step, which only copies results.
fn moves(program: &Program, steps: usize) -> Vec<Vec<String>> {
    let of_lane = |lane| {
        assert!(program.moves(lane).is_sorted_by_key(Move::step));
        // A slot of scratch is named by the step and the rank that last wrote it.
        let mut writers = HashMap::new();
        let mut moves = Vec::from_iter(program.moves(lane).iter().map(|it| {
            let (sources, destinations) = program.operands(it);
            let is_last_copy = sources.iter().all(|it| it.area() == Area::Scratch);
            let step = if is_last_copy { steps } else { it.step() };
            let name = |of: &Operand, writer: Option<&(usize, usize)>| {
                let slot =
                    if of.area() == Area::Scratch { Err(*writer.unwrap()) } else { Ok(of.slot()) };
                (of.rank(), of.area(), slot, of.scale())
            };
            let reads = Vec::from_iter(sources.iter().map(|of| name(of, writers.get(&of.slot()))));
            let writer = (step, it.rank());
            let writes = Vec::from_iter(destinations.iter().map(|of| name(of, Some(&writer))));
            let slots = destinations.iter().filter(|of| of.area() == Area::Scratch);
            writers.extend(slots.map(|of| (of.slot(), writer)));
            format!("{:?}", (writer, it.divisor(), reads, writes))
        }));
        moves.sort();
        moves
    };
    program.lanes().iter().map(of_lane).collect()
}

/// Checks that a program that was lowered lane by lane, or rotated, is that of the plan that was proved whole.
fn assert_same(found: &Program, plan: &Plan, in_place: bool, nodes: &[usize]) {
    let whole = &Program::new(plan, in_place, nodes).unwrap();
    let (steps, case) = (plan.schedule().steps.len(), (plan.spec(), in_place, nodes));
    assert_eq!(moves(found, steps), moves(whole, steps), "{case:?}");
    let [found, whole] = [found, whole].map(|it| {
        let lanes = it.lanes().iter().enumerate().map(|(index, lane)| {
            // Any rank can stand for the inputs of a reduction.
            let (rank, share) = lane.source();
            let source = ((!it.reduces()).then_some(rank), share, it.part(lane, 1000));
            (source, it.stats(|lane| usize::from(lane == index)))
        });
        let sizes =
            (it.scratch_slots(), it.widest_move(), it.longest_lane(), it.accesses_per_lane());
        (Vec::from_iter(lanes), sizes, it.folding())
    });
    assert_eq!(found, whole, "{case:?}");
}

#[test]
fn rotated_programs_are_those_of_plans_that_were_proved_whole() -> Result<(), PlanError> {
    use Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
    let preferences = &Preferences::default();
    for (count, size) in (1..=5).flat_map(|count| (1..=4).map(move |size| (count, size))) {
        let ranks = count * size;
        // No rotation keeps these nodes, so each lane crosses between them in its own way.
        let nodes = Vec::from_iter((0..ranks).map(usize::isqrt));
        let selector =
            Selector { preferences, ranks, ranks_per_node: Some(size), is_subgroup: false };
        for collective in [AllReduce, AllGather, ReduceScatter, AllToAll] {
            for choice in [Choice::Ring(collective), Choice::Hierarchical(collective)] {
                let plan = selector.plan(choice)?;
                for in_place in [false, collective != AllToAll] {
                    let (rotated, _) = selector.lower(choice, in_place, &nodes)?.unwrap();
                    assert_same(&rotated, &plan, in_place, &nodes);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn built_in_plans_are_the_same_whole_lane_by_lane_and_rank_by_rank() -> Result<(), PlanError> {
    let preferences = &Preferences::default();
    for (count, size) in [(1, 1), (1, 3), (3, 1), (2, 2), (3, 2), (2, 3)] {
        let ranks = count * size;
        let nodes = Vec::from_iter((0..ranks).map(|rank| rank / size));
        let selector =
            Selector { preferences, ranks, ranks_per_node: Some(size), is_subgroup: false };
        for collective in Collective::ALL.iter().map(|it| it.with_root(ranks / 2)) {
            let mut choices = vec![
                Choice::Direct { collective, sharded: true },
                Choice::Ring(collective),
                Choice::Hierarchical(collective),
            ];
            if let (Collective::Broadcast { root }, 2..) = (collective, ranks) {
                choices.push(Choice::RelayedBroadcast(root));
            }
            for choice in choices {
                let plan = selector.plan(choice)?;
                let parts = (0..ranks).map(|rank| selector.part(choice, rank, &nodes));
                check(&plan, collective, &parts.collect::<Result<Vec<_>, _>>()?, &nodes);
                for in_place in [false, collective != Collective::AllToAll] {
                    let lower = |choice| selector.lower(choice, in_place, &nodes).transpose();
                    let (lanewise, _) =
                        lower(choice).or_else(|| lower(choice.fallback(false)?)).unwrap()?;
                    assert_same(&lanewise, &plan, in_place, &nodes);
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_parts_of_random_plans_give_what_their_steps_do() -> Result<(), PlanError> {
    for (seed, &collective) in (0..270).zip(Collective::ALL.iter().cycle()) {
        let ranks = 1 + seed as usize % 5;
        let (collective, nodes) = (collective.with_root(ranks - 1), &[0, 1, 0, 2, 1][..ranks]);
        let plan = random_plan(collective, ranks, seed % 2 == 0, seed);
        let parts = (0..ranks).map(|rank| Part::new(&plan, rank, nodes));
        check(&plan, collective, &parts.collect::<Result<Vec<_>, _>>()?, nodes);
    }
    Ok(())
}

#[test]
fn a_part_needs_a_rank_of_its_plan() {
    let plan = random_plan(Collective::AllReduce, 2, false, 0);
    for (rank, nodes) in [(2, &[0, 0][..]), (0, &[0])] {
        assert!(matches!(Part::new(&plan, rank, nodes), Err(PlanError::Invalid(_))));
    }
    assert!(matches!(Part::direct(Collective::Scan, 0, &[]), Err(PlanError::Invalid(_))));
}
