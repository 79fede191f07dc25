//! Data-parallel training that loses a rank halfway, shrinks, and finishes with the right model.
//!
//! `cargo run -p ruccl-inprocess --example elastic`

use ruccl_inprocess::testing::{Fault, try_every_fault};
use ruccl_inprocess::{Communicator, ReduceOp, Result, World};

const RANKS: usize = 4;
const STEPS: u64 = 40;
const SAMPLES: usize = 64;
const LEARNING_RATE: f64 = 0.8;

/// The weights that made the data.
const TRUTH: Weights = [2.0, -3.0, 0.5, 1.0];

type Weights = [f64; 4];

#[derive(Debug, Default)]
struct Model {
    weights: Weights,
    /// The steps that have been applied.
    step: u64,
}

fn features(sample: usize) -> Weights {
    std::array::from_fn(|feature| ((sample * (feature + 1)) as f64).sin())
}

fn dot(a: &Weights, b: &Weights) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The samples are dealt among whoever is there, so a step means the same on any number of ranks.
fn step(comm: &impl Communicator, model: &mut Model) -> Result<()> {
    let mut gradient = Weights::default();
    for x in (comm.rank()..SAMPLES).step_by(comm.world_size()).map(features) {
        let error = dot(&model.weights, &x) - dot(&TRUTH, &x);
        gradient.iter_mut().zip(x).for_each(|(sum, x)| *sum += error * x / SAMPLES as f64);
    }
    // A failed call may leave its buffer half summed, so the model changes only after it.
    comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
    model
        .weights
        .iter_mut()
        .zip(gradient)
        .for_each(|(weight, slope)| *weight -= LEARNING_RATE * slope);
    model.step += 1;
    Ok(())
}

/// A call can succeed on some ranks and fail on others, so all adopt the newest model.
fn catch_up(comm: &impl Communicator, model: &mut Model) -> Result<()> {
    let mut steps = vec![0; comm.world_size()];
    comm.all_gather(&[model.step], &mut steps)?;
    let newest = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
    let mut weights = model.weights;
    comm.broadcast(&mut weights, newest)?;
    *model = Model { weights, step: steps[newest] };
    Ok(())
}

/// Returns the weights, and the ranks that were there at the end.
fn train(
    mut comm: impl Communicator,
    mut log: impl FnMut(String),
) -> Result<(Weights, Vec<usize>)> {
    let mut model = Model::default();
    loop {
        let result = catch_up(&comm, &mut model)
            .and_then(|()| (model.step..STEPS).try_for_each(|_| step(&comm, &mut model)));
        match result {
            Ok(()) => return Ok((model.weights, comm.members().to_vec())),
            Err(error) if error.kind().is_fatal() => {
                comm = comm.shrink()?; // on the lost rank, this fails too
                log(format!(
                    "in step {}: {error}\ngoing on with {:?}",
                    model.step + 1,
                    comm.members()
                ));
            }
            Err(error) => return Err(error),
        }
    }
}

fn distance(a: &Weights, b: &Weights) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

fn main() -> Result<()> {
    let (expected, _) = World::cpu(1).run(|comm| train(comm, drop))?.remove(0);
    assert!(distance(&expected, &TRUTH) < 1e-6);
    let check = |fault: Fault, mut results: Vec<Result<(Weights, Vec<usize>)>>| {
        assert!(results.remove(fault.rank()).is_err());
        for result in results {
            let (weights, members) = result?;
            // Other numbers of ranks add in another order. A lost step would differ by far more.
            assert!(distance(&weights, &expected) < 1e-13);
            assert!(members.into_iter().eq((0..RANKS).filter(|&rank| rank != fault.rank())));
        }
        Ok(())
    };

    let fault = Fault::InsideCall { rank: 2, number: 22 };
    let results = World::cpu(RANKS).with_fault(fault).run_each(|comm| {
        let log = if comm.rank() == 0 { |news| println!("{news}") } else { drop::<String> };
        train(comm, log)
    })?;
    println!("weights {:.6?}, as on one rank with no fault", results[0].clone()?.0);
    check(fault, results)?;

    let tried = try_every_fault(&World::cpu(RANKS), |comm| train(comm, drop), check)?;
    println!("the same holds for all {tried} ways to lose a rank");
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
