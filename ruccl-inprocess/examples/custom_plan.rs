//! Writes a collective and an algorithm of its own, verifies it, runs it, and exports it.
//!
//! `cargo run -p ruccl-inprocess --example custom_plan [OUT]` writes to `OUT`, whose name picks the
//! format, or else prints MSCCL XML.

use std::error::Error;

use ruccl_inprocess::{Communicator, ReduceOp, World};
use ruccl_plan::formats::{self, Format, WriteOptions};
use ruccl_plan::{CustomCollective, Plan, PlanBuilder, PlanError};

const RANKS: usize = 4;

fn left(rank: usize) -> usize {
    (rank + RANKS - 1) % RANKS
}

fn right(rank: usize) -> usize {
    (rank + 1) % RANKS
}

/// Each rank of a ring gets the sum of its own input and its two neighbours'. The algorithm adds
/// the input of `second_neighbour`, so it is right only for one choice of that.
fn stencil(second_neighbour: fn(usize) -> usize) -> Result<Plan, PlanError> {
    let goal = (0..RANKS).fold(CustomCollective::new("three-point sum", 1, 1), |goal, rank| {
        goal.with_result(rank, 0, [left(rank), rank, right(rank)].map(|rank| (rank, 0)))
    });
    let mut plan = PlanBuilder::new("stencil", goal, RANKS, 1);
    let (input, output) = (plan.input(), plan.output());
    for rank in 0..RANKS {
        let sum = plan.copy(input.chunk(left(rank), 0), output.chunk(rank, 0));
        plan.reduce(input.chunk(rank, 0), sum);
        plan.reduce(input.chunk(second_neighbour(rank), 0), sum);
    }
    plan.build()
}

fn main() -> Result<(), Box<dyn Error>> {
    let mistake = stencil(left).expect_err("it adds the left neighbour twice");
    println!("A wrong plan is refused:\n  {mistake}\n");

    let plan = stencil(right)?;
    println!("{}", plan.explain(0)?);

    let sums = World::cpu(RANKS).with_plan(plan.clone()).run(|comm| {
        let mut sum = [0];
        comm.custom(&[10i32.pow(comm.rank() as u32)], &mut sum, "stencil", ReduceOp::Sum)?;
        Ok(sum[0])
    })?;
    assert_eq!(sums, [1011, 111, 1110, 1101]);
    println!("With the inputs 1, 10, 100 and 1000 it gives {sums:?}.\n");

    let options = WriteOptions::default();
    let export = match std::env::args_os().nth(1) {
        Some(path) => formats::write_file(path, &plan, &options)?,
        None => {
            formats::write(&plan, Format::MscclXml, &options).inspect(|it| print!("{}", it.text))?
        }
    };
    export.warnings.iter().for_each(|warning| println!("warning: {warning}"));
    Ok(())
}
