//! Broadcasting variables, weighing gradients, and what calls assume about replicas.

use std::collections::HashMap;
use std::sync::Mutex;

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use ruccl_candle::{
    Averaging, Loss, all_reduce, average_gradients, broadcast_variables, check_replicated, fan_out,
    observe, shard, to_ruccl_error, variables,
};
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Comm, Communicator, ErrorKind, Placement, ReduceOp, World};

use crate::{assert_same, on_ranks, random};

/// Eight variables of one shape, as a `VarMap` holds them.
fn model(seed: usize) -> Mutex<HashMap<String, Var>> {
    let variable = |index| Var::from_tensor(&random(3, 10 * seed + index)).unwrap();
    Mutex::new((0..8).map(|index| (index.to_string(), variable(index))).collect())
}

#[test]
fn variables_are_broadcast_by_name() {
    on_ranks(3, |comm| {
        let own = model(comm.rank());
        broadcast_variables(comm, own.lock().unwrap().clone(), 1)?;
        variables(&own)
            .iter()
            .zip(variables(&model(1)))
            .for_each(|(own, due)| assert_same(&own.1, &due.1));
        Ok(())
    });
}

#[test]
fn ranks_that_share_a_variable_are_told() {
    let shared = model(0);
    on_ranks(2, |comm| {
        let averaged =
            average_gradients(comm, variables(&shared), &mut GradStore::default(), 1 << 20);
        for result in [averaged, broadcast_variables(comm, variables(&shared), 0)] {
            let error = to_ruccl_error(result.unwrap_err());
            assert!(
                error.to_string().contains("ranks 0 and 1 share the variable \"0\""),
                "{error}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_mean_is_weighted_and_ignores_a_rank_with_no_weight() {
    let mean = |comm: &Comm, weights: [f64; 3]| {
        let (var, mut gradients) = (Var::new(0f32, &Device::Cpu)?, GradStore::default());
        gradients.insert(&var, Tensor::new([2.0, 10.0, f32::NAN][comm.rank()], &Device::Cpu)?);
        let averaging = Averaging::new(1 << 20).with_weight(weights[comm.rank()]);
        average_gradients(comm, [("x", &var)], &mut gradients, averaging)?;
        gradients.get(&var).map(Tensor::to_scalar::<f32>).transpose()
    };
    on_ranks(3, |comm| {
        assert_eq!(mean(comm, [3.0, 1.0, 0.0])?, Some(4.0));
        assert_eq!([mean(comm, [0.0; 3])?, mean(comm, [1e300, 0.0, 0.0])?], [None, Some(2.0)]);
        for bad in [-1.0, f64::NAN, f64::INFINITY] {
            let error = to_ruccl_error(mean(comm, [1.0, bad, 1.0]).unwrap_err());
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::InvalidArgument, &[1][..]));
        }
        Ok(())
    });
}

#[test]
fn strict_checks_verify_what_calls_assume_about_replicas() {
    type Wrong = fn(&Comm, &Var) -> Result<()>;
    let cases: [(Wrong, &str); 4] = [
        (|comm, own| fan_out(comm, own).map(drop), "the same on every rank"),
        (|comm, own| shard(comm, own, 0).map(drop), "the same on every rank"),
        (
            |comm, own| {
                all_reduce(comm, own, ReduceOp::Sum, Loss::Replicated)?
                    .mul(&own.detach())?
                    .backward()
                    .map(drop)
            },
            "`Loss::Replicated` needs the same gradient",
        ),
        (
            |comm, own| average_gradients(comm, [("bias", own)], &mut own.sqr()?.backward()?, 8),
            "\"bias\"",
        ),
    ];
    for (wrong, words) in cases {
        let program = |comm: Comm| {
            wrong(&comm, &Var::from_tensor(&random(4, comm.rank())).unwrap())
                .map_err(to_ruccl_error)
        };
        World::cpu(2).run(program).unwrap();
        let error = World::cpu(2).with_strict_checks().run(program).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(
            ["the buffer differs", "variables.rs", words]
                .iter()
                .all(|it| error.to_string().contains(it)),
            "{error}"
        );
    }
}

#[test]
fn a_tensor_is_checked_and_observed_in_logical_order() {
    let whole = random((6, 4), 0);
    let program = |comm: &Comm| {
        check_replicated(comm, &whole.t()?)?;
        assert_eq!(check_replicated(comm, &random(2, comm.rank())).is_ok(), comm.world_size() == 1);
        let len = 6 / comm.world_size();
        observe(
            comm,
            "columns",
            &whole.t()?.narrow(1, comm.rank() * len, len)?,
            Placement::Shard(1),
        )
    };
    same_as_one_rank([2, 3].map(World::cpu), |comm| program(&comm).map_err(to_ruccl_error))
        .unwrap();
}

#[test]
fn averaged_gradients_must_be_observed_as_often_as_on_one_rank() {
    let compare = |steps: fn(usize) -> usize| {
        let program = |comm: &Comm| {
            let var = Var::new(1f32, &Device::Cpu)?;
            // The program's own value is another one, although it has the same name.
            observe(comm, "x.gradient", &var, Placement::Replicated)?;
            (0..steps(comm.world_size())).try_for_each(|_| {
                average_gradients(comm, [("x", &var)], &mut var.sqr()?.backward()?, 8)
            })
        };
        let compared =
            same_as_one_rank([World::cpu(2)], |comm| program(&comm).map_err(to_ruccl_error));
        compared.map(|agreement| agreement.values).map_err(|error| error.to_string())
    };
    assert_eq!(compare(|_| 2), Ok(3));
    assert!(compare(|ranks| 3 - ranks).unwrap_err().contains("2 times, and ranks 0-1 only 1"));
    assert!(compare(|ranks| ranks).unwrap_err().contains("more often"));
    // A program may average only if it has several ranks.
    assert_eq!(compare(|ranks| ranks - 1), Ok(1));
}
