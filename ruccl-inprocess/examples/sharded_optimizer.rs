//! Data-parallel training in which each rank keeps the optimizer's state for only its share of
//! every bucket. Both collectives work in place on flat buffers, and overlap the computation.

use ruccl_inprocess::{Comm, Communicator, ReduceOp, Result, World};

const RANKS: usize = 4;
const BUCKET: usize = 1 << 14;
const PARAMETERS: usize = 6 * BUCKET;
const STEPS: usize = 20;

/// The gradient of a loss that pulls each weight towards a target in this rank's data.
fn backward(rank: usize, weights: &[f32], gradient: &mut [f32]) {
    for (index, (weight, gradient)) in weights.iter().zip(gradient).enumerate() {
        *gradient = weight - ((index + 3 * rank) % 7) as f32;
    }
}

/// Gradient descent with momentum.
fn update(weights: &mut [f32], momentum: &mut [f32], gradient: &[f32]) {
    for ((weight, momentum), gradient) in weights.iter_mut().zip(momentum).zip(gradient) {
        *momentum = 0.5 * *momentum + gradient;
        *weight -= 0.25 * *momentum;
    }
}

fn train(comm: Comm) -> Result<Vec<f32>> {
    let (rank, share) = (comm.rank(), BUCKET / comm.world_size());
    let own = || rank * share..(rank + 1) * share;
    let (mut weights, mut gradient) = (vec![0.0; PARAMETERS], vec![0.0; PARAMETERS]);
    let mut momentum = vec![0.0; PARAMETERS / comm.world_size()];
    for _ in 0..STEPS {
        comm.scope(|scope| {
            // Each bucket is reduced while the gradient of the next is computed.
            let mut reductions = Vec::new();
            for (weights, gradient) in weights.chunks_mut(BUCKET).zip(gradient.chunks_mut(BUCKET)) {
                backward(rank, weights, gradient);
                reductions.push((weights, scope.reduce_scatter_in_place(gradient, ReduceOp::Mean)));
            }
            // Each bucket is gathered while the next is updated.
            for ((weights, reduction), momentum) in
                reductions.into_iter().zip(momentum.chunks_mut(share))
            {
                let (gradient, _) = reduction.wait()?;
                update(&mut weights[own()], momentum, &gradient[own()]);
                scope.all_gather_in_place(weights);
            }
            Ok(())
        })?;
    }
    Ok(weights)
}

/// The same training on one thread, with nothing sharded.
fn train_alone() -> Vec<f32> {
    let (mut weights, mut momentum) = (vec![0.0; BUCKET], vec![0.0; BUCKET]);
    for _ in 0..STEPS {
        let (mut sum, mut gradient) = (vec![0.0; BUCKET], vec![0.0; BUCKET]);
        for rank in 0..RANKS {
            backward(rank, &weights, &mut gradient);
            sum.iter_mut().zip(&gradient).for_each(|(sum, gradient)| *sum += gradient);
        }
        sum.iter_mut().for_each(|sum| *sum /= RANKS as f32);
        update(&mut weights, &mut momentum, &sum);
    }
    // Every bucket has the same data.
    weights.repeat(PARAMETERS / BUCKET)
}

fn main() -> Result<()> {
    let expected = train_alone();
    for (rank, weights) in World::cpu(RANKS).run(train)?.iter().enumerate() {
        assert!(*weights == expected, "rank {rank} has other weights");
    }
    println!(
        "after {STEPS} steps, all {RANKS} ranks have the unsharded run's {PARAMETERS} weights, \
         bit for bit, with momentum for {} each",
        PARAMETERS / RANKS
    );
    Ok(())
}
