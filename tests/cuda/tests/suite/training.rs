//! A program written once, for any communicator.

use ruccl_cuda::CudaDevice;
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Communicator, Placement, ReduceOp, Result, World};

use super::TestResult;

const RANKS: usize = 4;
const WEIGHTS: usize = 24;

/// A step of least squares on this rank's sample, with the optimizer sharded over the ranks.
fn step(comm: &impl Communicator, weights: &[f32]) -> Result<(f32, Vec<f32>)> {
    let sample: Vec<f32> = (0..WEIGHTS).map(|i| ((i * (comm.rank() + 2)) as f32).sin()).collect();
    let error = sample.iter().zip(weights).map(|(x, w)| x * w).sum::<f32>() - comm.rank() as f32;
    let gradient = comm.upload(&sample.iter().map(|x| 2.0 * error * x).collect::<Vec<_>>())?;

    let mut shard = comm.allocate(WEIGHTS / comm.world_size())?;
    comm.reduce_scatter(&gradient, &mut shard, ReduceOp::Mean)?;
    let own = weights.iter().skip(comm.rank() * shard.len());
    let updated: Vec<f32> = own.zip(shard.download()?).map(|(w, g)| w - 0.05 * g).collect();

    let mut weights = comm.allocate(WEIGHTS)?;
    comm.all_gather(&updated, &mut weights)?;
    let mut loss = [error * error];
    comm.all_reduce(&mut loss, ReduceOp::Mean)?;
    Ok((loss[0], weights.download()?))
}

/// The losses, and the weights at the end.
fn train(comm: &impl Communicator) -> Result<(Vec<f32>, Vec<f32>)> {
    let (mut losses, mut weights) = (Vec::new(), vec![0.1; WEIGHTS]);
    for _ in 0..5 {
        let (loss, updated) = step(comm, &weights)?;
        losses.push(loss);
        weights = updated;
    }
    Ok((losses, weights))
}

pub(crate) fn one_training_step_gives_equal_results_on_cpu_and_cuda() -> TestResult {
    let on_cpu = World::cpu(RANKS).run(|comm| train(&comm))?;
    let on_cuda = World::new(CudaDevice::for_ranks(RANKS)?).run(|comm| train(&comm))?;
    assert_eq!(on_cuda, on_cpu);
    assert!(on_cuda[0].0.is_sorted_by(|before, after| before > after), "the loss falls");
    Ok(())
}

pub(crate) fn a_comparison_with_one_rank_reads_buffers_on_the_device() -> TestResult {
    let world = World::new(CudaDevice::for_ranks(RANKS)?);
    let reduced_by = |op| {
        same_as_one_rank([world.clone()], |comm| {
            let all = comm.upload(&Vec::from_iter((0..WEIGHTS).map(|index| index as f32)))?;
            let mut shard = comm.allocate(WEIGHTS / comm.world_size())?;
            comm.reduce_scatter(&all, &mut shard, op)?;
            comm.observe("shard", &shard, Placement::Shard(0))
        })
    };
    reduced_by(ReduceOp::Mean)?;
    assert!(reduced_by(ReduceOp::Sum).unwrap_err().to_string().contains("4.0 times as much"));
    Ok(())
}
