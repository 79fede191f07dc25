//! Checks and prices one training step of a large job, with no GPU and no memory for its tensors.
//!
//! `cargo run --release -p ruccl-inprocess --features coroutines --example training_step -- [GRID] [--mistake]`
//!
//! The grid is `DATAxPIPELINExTENSOR`, and by default 128x16x8. A stage is one transformer layer, which has two
//! tensor-parallel all-reduces each way. The pipeline runs one forward, one backward. With `--mistake`, one rank
//! averages where its peers add up.

use std::process::ExitCode;

use ruccl_inprocess::testing::{MetaDevice, Record, Recorder, Topology};
use ruccl_inprocess::{
    Comm, Communicator, DeviceBuffer, Error, Mesh, ReduceOp, Result, Strategy, World, bf16,
};

const MICRO_BATCHES: usize = 16;
/// A micro-batch has 4,096 tokens of 8,192 numbers, which is 64 MiB.
const ACTIVATIONS: usize = 4096 * 8192;
/// 4 GiB on each rank.
const GRADIENTS: usize = 1 << 30;

type Tensor = DeviceBuffer<bf16, MetaDevice>;

struct Stage {
    mesh: Mesh<Comm<MetaDevice>>,
    activations: Tensor,
    gradients: Tensor,
    /// The micro-batch in which this rank makes the mistake.
    mistake: Option<usize>,
}

impl Stage {
    fn forward(&mut self) -> Result<()> {
        self.mesh.tensor().all_reduce(&mut self.activations, ReduceOp::Sum)?; // attention
        self.mesh.tensor().all_reduce(&mut self.activations, ReduceOp::Sum).map(drop) // feed-forward
    }

    fn backward(&mut self, micro_batch: usize) -> Result<()> {
        let op = if self.mistake == Some(micro_batch) { ReduceOp::Mean } else { ReduceOp::Sum };
        self.mesh.tensor().all_reduce(&mut self.gradients, op)?; // feed-forward
        self.mesh.tensor().all_reduce(&mut self.gradients, ReduceOp::Sum).map(drop) // attention
    }

    /// Returns gradients to the stage before if it `sends`, and takes activations if it `receives`.
    fn trade_with_previous(&mut self, sends: bool, receives: bool) -> Result<()> {
        let (sent, due) =
            (sends.then_some(&self.gradients), receives.then_some(&mut self.activations));
        trade(self.mesh.pipeline(), self.mesh.previous_stage(), sent, due)
    }

    /// Passes activations to the stage after if it `sends`, and takes gradients if it `receives`.
    fn trade_with_next(&mut self, sends: bool, receives: bool) -> Result<()> {
        let (sent, due) =
            (sends.then_some(&self.activations), receives.then_some(&mut self.gradients));
        trade(self.mesh.pipeline(), self.mesh.next_stage(), sent, due)
    }
}

/// The peer sends at the same time, so doing one after the other would deadlock.
fn trade(
    pipeline: &Comm<MetaDevice>,
    peer: Option<usize>,
    sent: Option<&Tensor>,
    due: Option<&mut Tensor>,
) -> Result<()> {
    let Some(peer) = peer else { return Ok(()) };
    let mut batch = pipeline.batch();
    if let Some(sent) = sent {
        batch = batch.send(sent, peer, 0);
    }
    if let Some(due) = due {
        batch = batch.recv(due, peer, 0);
    }
    batch.run().map(drop)
}

fn step(comm: &Comm<MetaDevice>, [data, pipeline, tensor]: [usize; 3], errs: bool) -> Result<()> {
    let mut stage = Stage {
        mesh: Mesh::new(comm, data, tensor, pipeline)?,
        activations: comm.allocate(ACTIVATIONS)?,
        gradients: comm.allocate(ACTIVATIONS)?,
        mistake: errs.then_some(MICRO_BATCHES / 2),
    };
    // A stage runs ahead by one micro-batch for each stage after it.
    let ahead = (pipeline - 1 - stage.mesh.pipeline().rank()).min(MICRO_BATCHES);
    stage.trade_with_previous(false, true)?;
    for micro_batch in 0..ahead {
        stage.forward()?;
        stage.trade_with_next(true, false)?;
        stage.trade_with_previous(false, micro_batch + 1 < MICRO_BATCHES)?;
    }
    for micro_batch in 0..MICRO_BATCHES {
        let goes_forward = micro_batch + ahead < MICRO_BATCHES;
        if goes_forward {
            stage.forward()?;
        }
        stage.trade_with_next(goes_forward, true)?;
        stage.backward(micro_batch)?;
        stage.trade_with_previous(true, micro_batch + ahead + 1 < MICRO_BATCHES)?;
    }
    let mut gradients = comm.allocate::<f32>(GRADIENTS)?;
    stage.mesh.data().all_reduce(&mut gradients, ReduceOp::Mean).map(drop)
}

/// Runs the step on a cluster with a node for each tensor-parallel group. The `culprit` makes the mistake.
fn record(grid @ [data, pipeline, tensor]: [usize; 3], culprit: Option<usize>) -> Result<Record> {
    let cluster = Topology::cluster(data.saturating_mul(pipeline), tensor).map_err(Error::other)?;
    let world = World::new(vec![MetaDevice::default(); cluster.ranks()]).with_coroutines();
    let recorder = Recorder::new().with_topology(cluster);
    let world = world.with_ranks_per_node(tensor).with_strategy(Strategy::Ring);
    world.with_recorder(&recorder).run(|comm| step(&comm, grid, culprit == Some(comm.rank())))?;
    recorder.record()
}

fn main() -> ExitCode {
    let (flags, grid): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|it| it == "--mistake");
    let sizes = grid.first().map_or("128x16x8", String::as_str).split('x').map(str::parse);
    let sizes = sizes.collect::<Result<Vec<usize>, _>>().ok().filter(|_| grid.len() < 2);
    let Some(grid) = sizes.and_then(|sizes| <[usize; 3]>::try_from(sizes).ok()) else {
        eprintln!("usage: training_step [DATAxPIPELINExTENSOR] [--mistake]");
        return ExitCode::from(2);
    };
    let culprit = flags.first().map(|_| grid.into_iter().fold(1, usize::saturating_mul) / 4 * 3);
    culprit.inspect(|rank| println!("planting a mistake on rank {rank}"));
    match record(grid, culprit) {
        Ok(record) => println!("{record}\n\n{}", record.traffic()),
        Err(error) => {
            println!("{error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

#[test]
fn a_small_step_is_priced_and_its_mistake_is_named() {
    let (data, pipeline, tensor) = (4, 3, 4);
    let moved = record([data, pipeline, tensor], None).unwrap().traffic().clone();
    // Rank 17 is followed by rank 18 in its tensor group, 21 in its data group and 33 in its pipeline.
    let ring = |bytes: usize, size: usize| 2 * (size - 1) * bytes / size;
    assert_eq!(moved.bytes(17, 18) >> 20, ring(4 * MICRO_BATCHES * 2 * ACTIVATIONS, tensor) >> 20);
    assert_eq!(moved.bytes(17, 21), ring(4 * GRADIENTS, data));
    assert_eq!(moved.bytes(17, 33), MICRO_BATCHES * 2 * ACTIVATIONS);

    let error = record([data, pipeline, tensor], Some(22)).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ruccl_inprocess::ErrorKind::Mismatch, &[22][..]));
}
