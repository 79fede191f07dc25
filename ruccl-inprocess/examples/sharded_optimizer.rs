//! Data-parallel training in which each rank keeps the optimizer's state for only its share of
//! every bucket. Both collectives work in place on flat buffers, and overlap the computation.

use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Comm, Communicator, Placement, ReduceOp, Result, World};

const SAMPLES: usize = 4;
const BUCKET: usize = 1 << 14;
const PARAMETERS: usize = 6 * BUCKET;
const STEPS: usize = 20;

/// The gradient of a loss that pulls each weight towards its targets in this rank's samples.
fn backward(comm: &Comm, weights: &[f32], gradient: &mut [f32]) {
    let samples = (comm.rank()..SAMPLES).step_by(comm.world_size());
    for (index, (weight, gradient)) in weights.iter().zip(gradient).enumerate() {
        let targets: usize = samples.clone().map(|sample| (index + 3 * sample) % 7).sum();
        *gradient = weight - targets as f32 / samples.len() as f32;
    }
}

/// Gradient descent with momentum.
fn update(weights: &mut [f32], momentum: &mut [f32], gradient: &[f32]) {
    for ((weight, momentum), gradient) in weights.iter_mut().zip(momentum).zip(gradient) {
        *momentum = 0.5 * *momentum + gradient;
        *weight -= 0.25 * *momentum;
    }
}

fn train(comm: Comm) -> Result<()> {
    let (rank, share) = (comm.rank(), BUCKET / comm.world_size());
    let own = || rank * share..(rank + 1) * share;
    let (mut weights, mut gradient) = (vec![0.0; PARAMETERS], vec![0.0; PARAMETERS]);
    let mut momentum = vec![0.0; PARAMETERS / comm.world_size()];
    for _ in 0..STEPS {
        comm.scope(|scope| {
            // Each bucket is reduced while the gradient of the next is computed.
            let mut reductions = Vec::new();
            for (weights, gradient) in weights.chunks_mut(BUCKET).zip(gradient.chunks_mut(BUCKET)) {
                backward(&comm, weights, gradient);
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
        comm.observe("weights", &weights, Placement::Replicated)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let agreement = same_as_one_rank([2, 4].map(World::cpu), train)?;
    println!("with the momentum sharded over 2 and 4 ranks, {agreement}");
    Ok(())
}
