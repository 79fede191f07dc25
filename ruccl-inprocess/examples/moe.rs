//! A mixture-of-experts layer, with one expert a rank. Tokens travel to their experts and back in
//! uneven all-to-alls, and the record of the run shows that nothing else does.
//!
//! `cargo run -p ruccl-inprocess --example moe [TRACE.json]`

use std::error::Error;

use ruccl_inprocess::testing::{Record, Recorder};
use ruccl_inprocess::{Communicator, Result, World};

const RANKS: usize = 8;
const RANKS_PER_NODE: usize = 4;
const TOKENS: usize = 512;
const WIDTH: usize = 256;

type Token = [f32; WIDTH];

fn token(rank: usize, index: usize) -> Token {
    std::array::from_fn(|feature| (rank * TOKENS + index) as f32 + feature as f32 / WIDTH as f32)
}

/// Stands in for a learned router: half of the tokens stay in their node, and of the others, low
/// experts get the most.
fn expert_for(rank: usize, index: usize) -> usize {
    match index % 2 {
        0 => rank / RANKS_PER_NODE * RANKS_PER_NODE + index / 2 % RANKS_PER_NODE,
        _ => (index * (rank + 1)).count_ones() as usize % (1 + index / 2 % RANKS),
    }
}

fn apply_expert(expert: usize, value: f32) -> f32 {
    value * (expert + 1) as f32
}

fn layer(comm: &impl Communicator, tokens: &[Token]) -> Result<Vec<Token>> {
    let rank = comm.rank();
    let mut order = Vec::from_iter(0..tokens.len());
    order.sort_by_key(|&index| expert_for(rank, index));
    let mut outgoing: Vec<Token> = order.iter().map(|&index| tokens[index]).collect();
    let mut sent = vec![0; comm.world_size()];
    order.iter().for_each(|&index| sent[expert_for(rank, index)] += WIDTH);

    let received = comm.exchange_counts(&sent)?;
    let mut guests = vec![0.0; received.iter().sum()];
    comm.all_to_all_v(outgoing.as_flattened(), &mut guests, &sent, &received)?;
    guests.iter_mut().for_each(|value| *value = apply_expert(rank, *value));
    comm.all_to_all_v(&guests, outgoing.as_flattened_mut(), &received, &sent)?;

    let mut outputs = vec![[0.0; WIDTH]; tokens.len()];
    order.into_iter().zip(outgoing).for_each(|(index, token)| outputs[index] = token);
    Ok(outputs)
}

fn run_layer() -> Result<Record, Box<dyn Error>> {
    let recorder = Recorder::new().with_topology("cluster:2x4".parse()?);
    let world = World::cpu(RANKS).with_ranks_per_node(RANKS_PER_NODE).with_recorder(&recorder);
    world.run(|comm| {
        let rank = comm.rank();
        let tokens: Vec<Token> = (0..TOKENS).map(|index| token(rank, index)).collect();
        for (index, output) in layer(&comm, &tokens)?.into_iter().enumerate() {
            assert_eq!(
                output,
                tokens[index].map(|value| apply_expert(expert_for(rank, index), value))
            );
        }
        Ok(())
    })?;
    Ok(recorder.record()?)
}

fn check_traffic(record: &Record) {
    let routed = |from, to| (0..TOKENS).filter(|&index| expert_for(from, index) == to).count();
    for from in 0..RANKS {
        let methods = record.calls_of(from).iter().map(|call| call.method);
        assert!(methods.eq(["exchange_counts", "all_to_all_v", "all_to_all_v"]));
        for to in (0..RANKS).filter(|&to| to != from) {
            // A count, this rank's tokens for that expert, and the answers to that rank's tokens.
            let tokens = routed(from, to) + routed(to, from);
            assert_eq!(
                record.traffic().bytes(from, to),
                size_of::<u64>() + tokens * size_of::<Token>()
            );
        }
    }
    assert!(record.inter_node_bytes() < 5_000_000);
}

fn main() -> Result<(), Box<dyn Error>> {
    let record = run_layer()?;
    println!("{record}\n\n{}", record.traffic());
    check_traffic(&record);
    if let Some(path) = std::env::args_os().nth(1) {
        std::fs::write(path, record.chrome_trace())?;
    }
    Ok(())
}

#[test]
fn only_tokens_and_their_counts_travel() {
    check_traffic(&run_layer().unwrap());
}
