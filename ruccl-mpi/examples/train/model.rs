//! A small network that learns `x * y`. Each rank has its own data and a share of the optimiser.

use ruccl_mpi::{Communicator, ReduceOp, Result};

/// Each hidden unit has two input weights, a bias and an output weight.
const UNITS: usize = 16;
const WEIGHTS: usize = 4 * UNITS;
const BATCH: usize = 16;
const STEPS: usize = 200;

pub(crate) struct Trained {
    pub(crate) losses: Vec<f32>,
    pub(crate) weights: Vec<f32>,
}

/// It knows nothing of where its ranks run.
pub(crate) fn train(comm: &impl Communicator) -> Result<Trained> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let mut random = uniform(rank as u64);
    let mut weights: Vec<f32> = random.by_ref().take(WEIGHTS).collect();
    comm.broadcast(&mut weights, 0)?;

    let start = |rank| rank * WEIGHTS / ranks;
    let counts: Vec<usize> = (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect();
    let mut own = weights[start(rank)..start(rank + 1)].to_vec();
    let (mut momentum, mut mean) = (vec![0.0; own.len()], vec![0.0; own.len()]);
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let batch: Vec<f32> = random.by_ref().take(2 * BATCH).collect();
        let (loss, gradient) = backward(&weights, &batch);
        let loss = comm.nonblocking().all_reduce([loss], ReduceOp::Mean);
        comm.reduce_scatter_v(&gradient, &mut mean, &counts, ReduceOp::Mean)?;
        for ((weight, momentum), gradient) in own.iter_mut().zip(&mut momentum).zip(&mean) {
            *momentum = 0.9 * *momentum + gradient;
            *weight -= 0.03 * *momentum;
        }
        comm.all_gather_v(&own, &mut weights, &counts)?;
        losses.extend(loss.wait()?.0);
    }
    Ok(Trained { losses, weights })
}

/// The mean squared error on pairs of numbers, and its gradient.
fn backward(weights: &[f32], batch: &[f32]) -> (f32, Vec<f32>) {
    let (mut loss, mut gradient) = (0.0, vec![0.0; WEIGHTS]);
    for &[x, y] in batch.as_chunks().0 {
        let hidden = |&[a, b, bias, _]: &[f32; 4]| (a * x + b * y + bias).max(0.0);
        let units = weights.as_chunks().0;
        let error = units.iter().map(|unit| hidden(unit) * unit[3]).sum::<f32>() - x * y;
        loss += error * error / BATCH as f32;
        for (unit, gradient) in units.iter().zip(gradient.as_chunks_mut::<4>().0) {
            let through = if hidden(unit) > 0.0 { unit[3] } else { 0.0 };
            for (total, slope) in
                gradient.iter_mut().zip([through * x, through * y, through, hidden(unit)])
            {
                *total += 2.0 * error * slope / BATCH as f32;
            }
        }
    }
    (loss, gradient)
}

/// Repeatable numbers between -1 and 1.
fn uniform(seed: u64) -> impl Iterator<Item = f32> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407))
    };
    let states = std::iter::successors(Some(seed), next).skip(2);
    states.map(|state| (state >> 40) as f32 / (1 << 23) as f32 - 1.0)
}
