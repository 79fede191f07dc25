//! Broadcasting a module's weights, and averaging its gradients.

use burn::module::{Module, Param, ParamId, RunningState};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_core as burn;
use burn_optim::GradientsParams;
use ruccl_burn::*;
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Communicator, ErrorKind, Placement, ReduceOp, World};

use crate::{assert_reports, assert_same, leaf, on_ranks, random, sum};

#[derive(Module, Debug)]
struct Model {
    layers: Vec<Param<Tensor<2>>>,
    tied: Param<Tensor<2>>,
    wide: Param<Tensor<1>>,
    frozen: Param<Tensor<1>>,
    mean: RunningState<Tensor<1>>,
    steps: Param<Tensor<1, Int>>,
}

fn model(seed: usize) -> Model {
    let layers = Vec::from_iter((0..3).map(|it| Param::from_tensor(leaf([2, 3], 10 * seed + it))));
    Model {
        tied: layers[0].clone(),
        layers,
        wide: Param::from_tensor(random([40], seed).cast(DType::F64).autodiff()),
        frozen: Param::from_tensor(leaf([2], seed)).set_require_grad(false),
        mean: RunningState::new(random([2], seed + 1)),
        steps: Param::initialized(
            ParamId::new(),
            Tensor::from_data([seed as i32], &Device::flex()),
        ),
    }
}

#[test]
fn every_rank_gets_the_roots_weights_and_keeps_its_own_structure() {
    on_ranks(3, |comm| {
        let (own, roots) = (model(comm.rank()), model(1));
        let id = own.wide.id;
        // Under strict checks, too, the root may have a line of its own.
        let own = match comm.rank() {
            1 => broadcast_module(comm, own, 1)?,
            _ => broadcast_module(comm, own, 1)?,
        };
        own.layers.iter().zip(&roots.layers).for_each(|(own, roots)| assert_same(own, roots));
        assert_same(&own.wide, &roots.wide);
        assert_same(&own.frozen, &roots.frozen);
        assert_same(&own.mean.value(), &roots.mean.value());
        assert_eq!(own.steps.val().into_scalar::<i32>(), 1);
        assert!(own.wide.id == id && own.wide.is_require_grad() && !own.frozen.is_require_grad());

        let gradients = (own.layers[0].val() + own.tied.val()).sum().backward();
        assert_same(
            &own.tied.grad(&gradients).unwrap(),
            &Tensor::full([2, 3], 2.0, &Device::flex()),
        );
        Ok(())
    });
}

#[test]
fn clones_of_one_module_share_no_graph_after_a_broadcast() {
    let shared = model(0);
    on_ranks(2, |comm| {
        let own = broadcast_module(comm, shared.clone(), 0)?;
        let gradients =
            backward(&all_reduce(comm, &own.tied.val(), ReduceOp::Sum, Loss::PerRank)?)?;
        assert_same(
            &own.tied.grad(&gradients).unwrap(),
            &Tensor::full([2, 3], 2.0, &Device::flex()),
        );
        Ok(())
    });
}

#[test]
fn the_mean_does_not_depend_on_the_buckets_and_a_missing_gradient_is_zero() {
    let wide = |rank| random([40], rank).cast(DType::F64);
    for bucket_bytes in [0, 50, usize::MAX] {
        on_ranks(4, |comm| {
            let (own, mut gradients) = (model(0), GradientsParams::new());
            gradients.register(own.layers[0].id, random([3, 2], comm.rank()).transpose());
            gradients.register(own.wide.id, wide(comm.rank()));
            if comm.rank() == 2 {
                gradients.register(own.layers[2].id, random([2, 3], 7));
            }
            average_gradients(comm, &own, &mut gradients, bucket_bytes)?;

            let first = sum((0..4).map(|rank| random([3, 2], rank).transpose())) / 4.0;
            assert_same(&gradients.get(own.tied.id).unwrap(), &first);
            assert_same(&gradients.get(own.wide.id).unwrap(), &(sum((0..4).map(wide)) / 4.0));
            let rare: Tensor<2> = gradients.get(own.layers[2].id).unwrap();
            assert_same(&rare, &(random([2, 3], 7) / 4.0));
            assert!(!rare.is_autodiff() && gradients.len() == 3);
            Ok(())
        });
    }
}

#[test]
fn ranks_with_other_modules_are_told_which_parameter_differs() {
    on_ranks(3, |comm| {
        let mut own = model(0);
        if comm.rank() == 2 {
            own.layers[1] = Param::from_tensor(leaf([3, 2], 0));
        }
        let averaged = average_gradients(comm, &own, &mut GradientsParams::new(), 8).unwrap_err();
        for error in [averaged, broadcast_module(comm, own, 0).unwrap_err()] {
            assert_reports(&error, ErrorKind::Mismatch, &["([3, 2] x f32, \"layers.1\"", file!()]);
            assert_eq!(error.ranks(), [2]);
        }
        let error = broadcast_module(comm, model(0), 3).unwrap_err();
        assert_reports(&error, ErrorKind::OutOfBounds, &["root 3"]);
        Ok(())
    });
}

#[test]
fn a_weighted_mean_is_one_ranks_gradient_and_a_mean_of_means_is_not() {
    let compare = |is_weighted: bool| {
        same_as_one_rank([World::cpu(3)], |comm| {
            let start = |rank: usize| 7 * rank / comm.world_size();
            let len = start(comm.rank() + 1) - start(comm.rank());
            let rows = random([2, 7], 1).transpose().narrow(0, start(comm.rank()), len);
            observe(&comm, "batch", &rows, Placement::Shard(0))?;

            let own = model(0);
            let loss = rows.autodiff().matmul(own.layers[1].val()).square().mean();
            let mut gradients = GradientsParams::from_grads(loss.backward(), &own);
            let weight = if is_weighted { len as f64 } else { 1.0 };
            average_gradients(&comm, &own, &mut gradients, Averaging::new(64).with_weight(weight))
        })
    };
    assert_eq!(compare(true).unwrap().values, 2);
    assert_reports(
        &compare(false).unwrap_err(),
        ErrorKind::Mismatch,
        &["\"layers.1.gradient\" differs", file!()],
    );
}

#[test]
fn strict_checks_verify_the_weights_whose_gradients_are_averaged() {
    on_ranks(2, |comm| {
        let (own, mut gradients) = (model(comm.rank()), GradientsParams::new());
        gradients.register(own.layers[1].id, random([2, 3], 0));
        let error = average_gradients(comm, &own, &mut gradients, 64).unwrap_err();
        assert_reports(&error, ErrorKind::Mismatch, &["\"layers.1\"", "the buffer differs"]);
        Ok(())
    });
}

#[test]
fn clones_of_one_module_get_running_state_of_their_own_and_keep_their_modes() {
    let norm = || burn_nn::BatchNormConfig::new(2).init(&Device::flex().autodiff());
    let shared = vec![norm(), norm().valid()];
    let means = on_ranks(2, |comm| {
        let own = broadcast_module(comm, shared.clone(), 0)?;
        let modes = own.iter().map(|it| [it.training.is_enabled(), it.gamma.is_require_grad()]);
        assert_eq!(Vec::from_iter(modes), [[true; 2], [false; 2]]);
        own[0].forward(Tensor::<2>::full(
            [3, 2],
            10.0 * comm.rank() as f32,
            &Device::flex().autodiff(),
        ));
        comm.barrier()?;
        Ok(own[0].running_mean.value_sync().sum().into_scalar::<f32>())
    });
    assert_eq!(means, [0.0, 2.0]);
}
