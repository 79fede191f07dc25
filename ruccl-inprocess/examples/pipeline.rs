//! Pipeline stages on a one-forward-one-backward schedule, with the pipeline replicated for data
//! parallelism. Each stage is one layer, which multiplies its input by one weight.

use std::collections::VecDeque;

use ruccl_inprocess::{Comm, Communicator, Mesh, ReduceOp, Result, World};

const REPLICAS: usize = 2;
const STAGES: usize = 4;
const MICRO_BATCHES: usize = 6;
const WEIGHTS: [f64; STAGES] = [2.0, 0.5, 3.0, -1.0];

const ACTIVATION: u32 = 0;
const GRADIENT: u32 = 1;

/// The loss of a sample is half the square of the model's output.
fn sample(replica: usize, micro_batch: usize) -> f64 {
    (replica * MICRO_BATCHES + micro_batch) as f64
}

struct Stage<'a> {
    mesh: &'a Mesh,
    weight: f64,
    gradient: f64,
    samples_read: usize,
    /// The inputs of the micro-batches that have gone forward, and not yet come back.
    inputs: VecDeque<f64>,
}

impl Stage<'_> {
    fn forward(&mut self, input: f64) -> f64 {
        self.inputs.push_back(input);
        self.weight * input
    }

    fn backward(&mut self, output_gradient: f64) -> f64 {
        self.gradient += output_gradient * self.inputs.pop_front().expect("forward comes first");
        self.weight * output_gradient
    }

    /// Returns a `gradient` to the stage before, and takes the next input if it is `wanted`. That
    /// stage sends at the same time, so doing one after the other would deadlock.
    fn trade_with_previous(&mut self, gradient: Option<f64>, wanted: bool) -> Result<f64> {
        let Some(peer) = self.mesh.previous_stage() else {
            self.samples_read += usize::from(wanted);
            return Ok(sample(self.mesh.data().rank(), self.samples_read - 1));
        };
        self.trade(peer, gradient.map(|value| (value, GRADIENT)), wanted.then_some(ACTIVATION))
    }

    /// Passes an `output` to the stage after, and takes the next gradient if it is `wanted`.
    fn trade_with_next(&self, output: Option<f64>, wanted: bool) -> Result<f64> {
        let Some(peer) = self.mesh.next_stage() else {
            return Ok(output.expect("the last stage turns each output into its gradient"));
        };
        self.trade(peer, output.map(|value| (value, ACTIVATION)), wanted.then_some(GRADIENT))
    }

    fn trade(&self, peer: usize, send: Option<(f64, u32)>, recv_tag: Option<u32>) -> Result<f64> {
        let (send, mut received) = (send.map(|(value, tag)| ([value], tag)), [0.0]);
        let mut batch = self.mesh.pipeline().batch();
        if let Some((value, tag)) = &send {
            batch = batch.send(value, peer, *tag);
        }
        if let Some(tag) = recv_tag {
            batch = batch.recv(&mut received, peer, tag);
        }
        batch.run()?;
        Ok(received[0])
    }
}

/// Returns this rank's stage, and the gradient of its weight over all replicas.
fn step(comm: Comm) -> Result<(usize, f64)> {
    let mesh = Mesh::new(&comm, REPLICAS, 1, STAGES)?;
    let index = mesh.pipeline().rank();
    let (weight, inputs) = (WEIGHTS[index], VecDeque::new());
    let mut stage = Stage { mesh: &mesh, weight, gradient: 0.0, samples_read: 0, inputs };

    // A stage runs ahead by one micro-batch for each stage after it.
    let ahead = STAGES - 1 - index;
    let mut input = stage.trade_with_previous(None, true)?;
    for _ in 0..ahead {
        let output = stage.forward(input);
        stage.trade_with_next(Some(output), false)?;
        input = stage.trade_with_previous(None, true)?;
    }
    for micro_batch in ahead..MICRO_BATCHES {
        let output = stage.forward(input);
        let gradient = stage.backward(stage.trade_with_next(Some(output), true)?);
        input = stage.trade_with_previous(Some(gradient), micro_batch + 1 < MICRO_BATCHES)?;
    }
    for _ in 0..ahead {
        let gradient = stage.backward(stage.trade_with_next(None, true)?);
        stage.trade_with_previous(Some(gradient), false)?;
    }

    let mut gradient = [stage.gradient];
    mesh.data().all_reduce(&mut gradient, ReduceOp::Sum)?;
    Ok((index, gradient[0]))
}

fn main() -> Result<()> {
    let model: f64 = WEIGHTS.iter().product();
    let squared_outputs: f64 =
        (0..REPLICAS * MICRO_BATCHES).map(|index| (model * sample(0, index)).powi(2)).sum();
    for (rank, (stage, gradient)) in
        World::cpu(REPLICAS * STAGES).run(step)?.into_iter().enumerate()
    {
        println!("rank {rank}, stage {stage}: gradient {gradient}");
        assert_eq!(gradient, squared_outputs / WEIGHTS[stage]);
    }
    Ok(())
}
