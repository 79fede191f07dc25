//! Trains a small network on four ranks with burn's Adam, and checks that it ends with the weights of
//! one rank on the whole batch.
//!
//! ```text
//! cargo run --manifest-path ruccl-burn/Cargo.toml --example train
//! ```

// With the `burn` crate, these are `burn`, `burn::nn` and `burn::optim`.
use burn::module::Module;
use burn::tensor::{Device, Distribution, Tensor};
use burn_core as burn;
use burn_nn::{Linear, LinearConfig};
use burn_optim::{AdamConfig, GradientsParams};
use ruccl_burn::{average_gradients, broadcast_module};
use ruccl_inprocess::{Communicator, Result, World};

const RANKS: usize = 4;
const BATCH: usize = 32;
const STEPS: usize = 60;

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn random(device: &Device) -> Self {
        let layer = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { hidden: layer(2, 12), output: layer(12, 1) }
    }

    /// The mean squared error in predicting the product of each point's two coordinates.
    fn loss(&self, points: &Tensor<2>) -> Tensor<1> {
        let products = points.clone().narrow(1, 0, 1) * points.clone().narrow(1, 1, 1);
        let predicted = self.output.forward(self.hidden.forward(points.clone()).tanh());
        (predicted - products).square().mean()
    }

    fn weights(&self) -> Tensor<1> {
        let of = |layer: &Linear| {
            let bias = layer.bias.as_ref().expect("layers have one by default");
            [layer.weight.val().flatten(0, 1), bias.val()]
        };
        Tensor::cat([of(&self.hidden), of(&self.output)].concat(), 0).inner()
    }
}

/// Plain burn, but for `share`, which sees each step's gradients before the optimiser does.
fn train(
    mut network: Network,
    points: &Tensor<2>,
    share: impl Fn(&Network, &mut GradientsParams) -> Result<()>,
) -> Result<Network> {
    let mut optimizer = AdamConfig::new().init();
    for _ in 0..STEPS {
        let mut gradients = GradientsParams::from_grads(network.loss(points).backward(), &network);
        share(&network, &mut gradients)?;
        network = optimizer.step(0.05, network, gradients);
    }
    Ok(network)
}

fn main() -> Result<()> {
    let device = Device::flex().autodiff();
    device.seed(1);
    let points = Tensor::<2>::random([BATCH, 2], Distribution::Uniform(-1.0, 1.0), &device);
    let initial = Network::random(&device);
    let loss_of = |network: &Network| network.loss(&points).into_scalar::<f32>();
    let first_loss = loss_of(&initial);

    let replicas = World::cpu(RANKS).with_strict_checks().run(|comm| {
        let own = if comm.rank() == 0 { initial.clone() } else { Network::random(&device) };
        let network = broadcast_module(&comm, own, 0)?;
        let share = points.clone().narrow(0, comm.rank() * BATCH / RANKS, BATCH / RANKS);
        train(network, &share, |network, gradients| {
            average_gradients(&comm, network, gradients, 128)
        })
    })?;
    let alone = train(initial, &points, |_, _| Ok(()))?;

    let distance =
        |a: &Network, b: &Network| (a.weights() - b.weights()).abs().max().into_scalar::<f32>();
    let (last_loss, difference) = (loss_of(&replicas[0]), distance(&replicas[0], &alone));
    println!("{STEPS} steps on {RANKS} ranks take the loss from {first_loss:.4} to {last_loss:.4}");
    println!("the weights are within {difference:.1e} of one rank's on the whole batch");
    assert!(replicas.iter().all(|replica| distance(replica, &replicas[0]) == 0.0));
    assert!(difference < 1e-4 && last_loss < first_loss / 4.0);
    Ok(())
}
