//! burn's `Learner` on several ranks.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use burn_core as burn;
use burn_optim::AdamConfig;
use burn_train::metric::LossMetric;
use burn_train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use ruccl_burn::{DataParallel, broadcast_module};
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Result, World};

use crate::{assert_reports, assert_same, leaf, on_ranks, random};

/// No number of ranks here divides the items, and the last batch leaves some ranks with none.
const ITEMS: usize = 13;
const BATCH: usize = 6;

#[derive(Module, Debug)]
struct Model {
    weight: Param<Tensor<2>>,
}

fn model(seed: usize) -> Model {
    Model { weight: Param::from_tensor(leaf([3, 1], seed)) }
}

impl InferenceStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> RegressionOutput {
        let (output, targets) =
            (points.clone().matmul(self.weight.val()).tanh(), points.mean_dim(1));
        RegressionOutput::new((output.clone() - targets.clone()).square().mean(), output, targets)
    }
}

impl TrainStep for Model {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let item = InferenceStep::step(self, points);
        TrainOutput::new(self, item.loss.backward(), item)
    }
}

struct Points;

impl Batcher<usize, Tensor<2>> for Points {
    fn batch(&self, items: Vec<usize>, device: &Device) -> Tensor<2> {
        let points = Tensor::cat(items.into_iter().map(|item| random([1, 3], item)).collect(), 0);
        Tensor::from_data(points.into_data(), device)
    }
}

/// It trains on every `ranks`-th item from `rank` on.
fn training(
    folder: &Path,
    (rank, ranks): (usize, usize),
    batch: usize,
) -> SupervisedTraining<Model> {
    let loader = |items: Vec<usize>| {
        DataLoaderBuilder::new(Points).batch_size(batch).build(InMemDataset::new(items))
    };
    let (train, valid) = (loader((rank..ITEMS).step_by(ranks).collect()), loader(vec![20, 21]));
    let training = SupervisedTraining::new(folder, train, valid).with_application_logger(None);
    training.metrics((LossMetric::new(),)).with_default_checkpointers().num_epochs(3)
}

fn learner(model: Model) -> Learner<Model> {
    Learner::new(model, AdamConfig::new().init(), 0.05)
}

fn assert_close(actual: &Model, expected: &Model) {
    assert!((actual.weight.val() - expected.weight.val()).abs().max().into_scalar::<f32>() < 1e-5);
}

#[test]
fn any_number_of_ranks_has_the_gradients_of_one_and_the_weights_of_burn_alone() {
    for accumulation in [1, 2] {
        let folder = tempfile::tempdir().unwrap();
        let alone = training(folder.path(), (0, 1), BATCH)
            .grads_accumulation(accumulation)
            .launch(learner(model(0)));
        let train = |comm: Comm| -> Result<()> {
            let ranks = comm.world_size();
            let training = training(folder.path(), (comm.rank(), ranks), BATCH / ranks)
                .grads_accumulation(accumulation);
            let learner = learner(broadcast_module(&comm, model(comm.rank()), 0)?);
            assert_close(
                &DataParallel::new(&comm).with_own_data().launch(training, learner)?.model,
                &alone.model,
            );
            Ok(())
        };
        assert_eq!(same_as_one_rank([2, 3, 6].map(World::cpu), train).unwrap().values, 3 * 9);
    }
}

#[test]
fn it_splits_the_data_keeps_metrics_and_resumes_from_burns_checkpoint_on_other_ranks() {
    let [straight, resumed] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let alone =
        training(straight.path(), (0, 1), ITEMS).num_epochs(5).launch(learner(model(0))).model;
    let train = |ranks, finish: fn(SupervisedTraining<Model>) -> SupervisedTraining<Model>| {
        on_ranks(ranks, |comm| {
            let learner = learner(broadcast_module(comm, model(0), 0)?);
            Ok(DataParallel::new(comm)
                .launch(finish(training(resumed.path(), (0, 1), ITEMS)), learner)?
                .model)
        })
    };
    train(3, |training| training);
    let models = train(2, |training| training.checkpoint(3).num_epochs(5));
    assert_same(&models[0].weight, &models[1].weight);
    assert_close(&models[0], &alone);

    let loss = |folder: &Path| -> f32 {
        let log = std::fs::read_to_string(folder.join("valid/epoch-5/Loss.log")).unwrap();
        log.split([',', '\n']).next().unwrap().parse().unwrap()
    };
    assert!((loss(resumed.path()) - loss(straight.path())).abs() < 1e-5);
}

#[test]
fn models_that_differ_or_are_shared_are_refused_and_one_rank_can_stop_all() {
    let (folder, shared) = (tempfile::tempdir().unwrap(), model(0));
    on_ranks(2, |comm| {
        let training = || training(folder.path(), (0, 1), 2);
        let launch = |training, model| DataParallel::new(comm).launch(training, learner(model));
        let error = launch(training(), model(comm.rank())).err().unwrap();
        assert_reports(&error, ErrorKind::Mismatch, &["the buffer differs", "broadcast_module"]);
        let error = launch(training(), shared.clone()).err().unwrap();
        assert_reports(
            &error,
            ErrorKind::InvalidArgument,
            &["share the variable \"weight\"", "broadcast_module"],
        );

        let interrupted = training();
        if comm.rank() == 1 {
            interrupted.interrupter().stop(None);
        }
        let result = launch(interrupted, model(0))?;
        assert!(result.interrupted.is_some());
        assert_same(&result.model.weight, &model(0).weight);
        Ok(())
    });
}
