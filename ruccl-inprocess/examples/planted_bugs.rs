//! A sharded trainer with four bugs, planted one at a time, and the report that each gets.
//!
//! Eight ranks are two replicas of a pipeline of two stages, each of whose layers is cut in two.
//! Every gradient has one size, so without labels or `check_replicated` most of these bugs would
//! give a wrong model and no error.

use std::array;

use ruccl_inprocess::{Comm, Communicator, ErrorKind, Mesh, ReduceOp, Result, World};

const STEPS: u8 = 20;
const RATE: f32 = 0.1;
/// The rank that the bugs of one rank are planted on. It is in the second stage.
const FAULTY: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    /// A rank reduces its gradients in another order, as if it kept them in a hash map.
    SwappedBuckets,
    /// A rank has no gradient for a parameter, and leaves out its reduction.
    UnusedParameter,
    /// A rank averages over the tensor group.
    WrongGroupOnOneRank,
    /// A whole stage does, so that all its calls agree.
    WrongGroupOnAStage,
}

type Values = [f32; 4];

struct Parameter {
    name: String,
    values: Values,
    gradient: Values,
}

/// One rank's shard of a layer, whose output is `scale * input + bias`, summed over the shards.
struct Trainer {
    mesh: Mesh,
    scale: Parameter,
    bias: Parameter,
    bug: Option<Bug>,
}

impl Trainer {
    fn new(comm: &Comm, bug: Option<Bug>) -> Result<Self> {
        let mesh = Mesh::new(comm, 2, 2, 2)?;
        let stage = mesh.pipeline().rank();
        let parameter = |name, value| Parameter {
            name: format!("layer{stage}.{name}"),
            values: [value; 4],
            gradient: [0.0; 4],
        };
        let bug = bug.filter(|&bug| match bug {
            Bug::WrongGroupOnAStage => stage == 1,
            _ => comm.rank() == FAULTY,
        });
        Ok(Self { scale: parameter("scale", 0.5), bias: parameter("bias", 0.0), mesh, bug })
    }

    /// Sets the gradients for a model that should double `input`. The last stage returns the loss.
    fn forward_and_backward(&mut self, mut input: Values) -> Result<Option<f32>> {
        let Self { mesh, scale, bias, .. } = self;
        let (forward, backward) =
            (mesh.pipeline().with_label("activation"), mesh.pipeline().with_label("gradient"));
        let target = input.map(|value| 2.0 * value);
        if let Some(previous) = mesh.previous_stage() {
            forward.recv(&mut input, previous, 0)?;
        }
        let mut output: Values = array::from_fn(|i| scale.values[i] * input[i] + bias.values[i]);
        mesh.tensor().with_label("output").all_reduce(&mut output, ReduceOp::Sum)?;

        let mut error: Values = array::from_fn(|i| output[i] - target[i]);
        if let Some(next) = mesh.next_stage() {
            forward.send(&output, next, 0)?;
            backward.recv(&mut error, next, 0)?;
        }
        (scale.gradient, bias.gradient) = (array::from_fn(|i| error[i] * input[i]), error);
        let Some(previous) = mesh.previous_stage() else { return Ok(None) };
        let mut passed: Values = array::from_fn(|i| error[i] * scale.values[i]);
        mesh.tensor().with_label("input's gradient").all_reduce(&mut passed, ReduceOp::Sum)?;
        backward.send(&passed, previous, 0)?;
        Ok(Some(error.iter().map(|error| error * error / 2.0).sum()))
    }

    fn update(&mut self) -> Result<()> {
        let (mut buckets, mut replicas) = (vec![&mut self.scale, &mut self.bias], self.mesh.data());
        match self.bug {
            Some(Bug::SwappedBuckets) => buckets.reverse(),
            Some(Bug::UnusedParameter) => buckets.retain(|it| !it.name.ends_with("bias")),
            Some(Bug::WrongGroupOnOneRank | Bug::WrongGroupOnAStage) => {
                replicas = self.mesh.tensor();
            }
            None => {}
        }
        for Parameter { name, values, gradient } in buckets {
            replicas.with_label(name).all_reduce(gradient, ReduceOp::Mean)?;
            *values = array::from_fn(|i| values[i] - RATE * gradient[i]);
        }
        for Parameter { name, values, .. } in [&self.scale, &self.bias] {
            self.mesh.data().with_label(name).check_replicated(values)?;
        }
        Ok(())
    }
}

/// Returns the loss of each step, on the last stage.
fn train(comm: &Comm, bug: Option<Bug>) -> Result<Vec<f32>> {
    let (mut trainer, mut losses) = (Trainer::new(comm, bug)?, Vec::new());
    let batch = [[1.0, -0.5, 0.25, 0.75], [-1.0, 0.75, 0.5, -0.25]][trainer.mesh.data().rank()];
    for _ in 0..STEPS {
        losses.extend(trainer.forward_and_backward(batch)?);
        trainer.update()?;
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let world = World::cpu(8);
    let losses = world.run(|comm| train(&comm, None))?.swap_remove(FAULTY);
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    println!("== no bug\nthe loss falls from {first:.3} to {last:.3}");
    assert!(last < first / 10.0);

    // The call that each report must name, with its parameter and group.
    let expectations = [
        (Bug::SwappedBuckets, "rank 6: all_reduce", r#""layer1.bias" on "data""#),
        (Bug::UnusedParameter, "rank 4: all_reduce", r#""layer1.bias" on "data""#),
        (Bug::WrongGroupOnOneRank, "rank 6: all_reduce", r#""layer1.scale" on "tensor""#),
        (Bug::WrongGroupOnAStage, "check_replicated", r#""layer1.scale" on "data""#),
    ];
    for (bug, call, names) in expectations {
        let error = world.run(|comm| train(&comm, Some(bug))).expect_err("a bug went unnoticed");
        println!("\n== {bug:?}\n{error}");
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        // Only the first lines count, since each rank's last calls follow them.
        assert!(
            error.to_string().lines().take(3).any(|it| it.contains(call) && it.contains(names))
        );
    }
    Ok(())
}
