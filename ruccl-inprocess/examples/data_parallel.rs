//! Trains a small network on four ranks, each with a quarter of the data, and on one rank with all
//! of it. The two loss curves agree.
//!
//! ```text
//! cargo run --release --example data_parallel
//! ```

use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use ruccl_inprocess::{Communicator, ReduceOp, Result, World};

const SAMPLES: usize = 256;
const HIDDEN: usize = 16;
const STEPS: usize = 200;
const LEARNING_RATE: f32 = 0.2;

/// The weights of one hidden layer and a linear output, or their gradient.
struct Model {
    hidden: Array2<f32>,
    bias: Array1<f32>,
    output: Array2<f32>,
}

impl Model {
    /// Every rank starts from the same weights.
    fn new() -> Self {
        Self {
            hidden: scattered(2, HIDDEN, 1.0),
            bias: scattered(1, HIDDEN, 2.0).remove_axis(Axis(0)),
            output: scattered(HIDDEN, 1, 3.0) * 0.1,
        }
    }

    /// The mean squared error over these samples, and its gradient.
    fn loss_and_gradient(&self, x: ArrayView2<f32>, y: ArrayView2<f32>) -> (f32, Self) {
        let count = x.nrows() as f32;
        let active = (x.dot(&self.hidden) + &self.bias).mapv(f32::tanh);
        let error = active.dot(&self.output) - y;
        let at_output = &error * (2.0 / count);
        let at_hidden = at_output.dot(&self.output.t()) * active.mapv(|a| 1.0 - a * a);
        let gradient = Self {
            hidden: x.t().dot(&at_hidden),
            bias: at_hidden.sum_axis(Axis(0)),
            output: active.t().dot(&at_output),
        };
        (error.pow2().sum() / count, gradient)
    }

    fn descend(&mut self, gradient: &Self) {
        self.hidden.scaled_add(-LEARNING_RATE, &gradient.hidden);
        self.bias.scaled_add(-LEARNING_RATE, &gradient.bias);
        self.output.scaled_add(-LEARNING_RATE, &gradient.output);
    }
}

/// One rank's part in training. It returns the loss over all samples at each step.
fn train(comm: &impl Communicator, x: &Array2<f32>, y: &Array2<f32>) -> Result<Vec<f32>> {
    let share = SAMPLES / comm.world_size();
    let mine = s![comm.rank() * share..(comm.rank() + 1) * share, ..];
    let mut model = Model::new();
    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let (loss, mut gradient) = model.loss_and_gradient(x.slice(mine), y.slice(mine));
        // Arrays in standard layout are averaged where they lie, without a copy.
        comm.all_reduce(&mut gradient.hidden, ReduceOp::Mean)?;
        comm.all_reduce(&mut gradient.bias, ReduceOp::Mean)?;
        comm.all_reduce(&mut gradient.output, ReduceOp::Mean)?;
        model.descend(&gradient);

        let mut loss = [loss];
        comm.all_reduce(&mut loss, ReduceOp::Mean)?;
        losses.extend(loss);
    }
    Ok(losses)
}

/// Repeatable values from -1 to 1.
fn scattered(rows: usize, columns: usize, seed: f32) -> Array2<f32> {
    let value = |index: f32| (index * index * 0.37 + seed).sin();
    Array2::from_shape_fn((rows, columns), |(row, column)| value((row * columns + column) as f32))
}

fn main() -> Result<()> {
    let x = scattered(SAMPLES, 2, 0.0);
    let y = x.map_axis(Axis(1), |row| (2.0 * row[0]).sin() + 0.5 * row[1]).insert_axis(Axis(1));
    let losses = |ranks| World::cpu(ranks).run(|comm| train(&comm, &x, &y));
    let (one, four) = (&losses(1)?[0], &losses(4)?[0]);

    println!("step      1 rank     4 ranks");
    for step in (0..STEPS).step_by(25).chain([STEPS - 1]) {
        println!("{step:4} {:11.6} {:11.6}", one[step], four[step]);
    }
    let gap = one.iter().zip(four).map(|(a, b)| (a - b).abs() / a).fold(0.0, f32::max);
    println!("the largest relative difference is {gap:.1e}");
    assert!(gap < 1e-3 && four[STEPS - 1] < four[0] / 4.0, "the curves should agree, and fall");
    Ok(())
}

#[test]
fn four_ranks_learn_as_one_does() -> Result<()> {
    main()
}
