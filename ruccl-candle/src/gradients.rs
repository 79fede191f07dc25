//! Averaging the gradients of a replicated model.

use std::borrow::Borrow;
use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use ruccl_core::observation::{Origin, observe};
use ruccl_core::{Communicator, Placement, ReduceOp};
use ruccl_tensor::{Averaging, Buckets, Caller, gradient_buckets, verifies_replicas};

use crate::observation::snapshot;
use crate::variables::parameter;
use crate::{Loss, all_reduce, check_replicated, to_candle_error};

/// Replaces the gradient of each of `variables` with its mean over the ranks.
///
/// Ranks match their variables by name, so the order is free. For a `VarMap`, pass
/// [`variables(varmap.data())`](crate::variables()). `averaging` is the size of the buckets in which small
/// gradients travel together, or an [`Averaging`] that also gives this rank a weight. A gradient that some ranks
/// lack counts as zero there, and one that all lack stays absent. Ranks that share a variable get an error.
///
/// In a comparison with one rank it observes each mean as `NAME.gradient`, if `comm` is the whole world. There,
/// and under strict checks, it verifies that the variables are the same on every rank.
///
/// It runs after `backward`, and does not overlap it.
///
/// ```
/// # use candle_core::{Result, Tensor, Var};
/// # use ruccl_core::Communicator;
/// fn step(comm: &impl Communicator, weight: &Var, loss: &Tensor) -> Result<()> {
///     let mut gradients = loss.backward()?;
///     ruccl_candle::average_gradients(comm, [("weight", weight)], &mut gradients, 25 << 20)?;
///     let Some(gradient) = gradients.get(weight) else { return Ok(()) };
///     weight.set(&weight.sub(&(gradient * 0.01)?)?)
/// }
/// ```
#[track_caller]
pub fn average_gradients(
    comm: &impl Communicator,
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Var>)>,
    gradients: &mut GradStore,
    averaging: impl Into<Averaging>,
) -> Result<()> {
    let given = Vec::from_iter(variables);
    let named = Vec::from_iter(given.iter().map(|(name, var)| (name.as_ref(), var.borrow())));
    let parameters =
        named.iter().map(|&(name, var)| parameter(name, var, gradients.get(var).unwrap_or(var)));
    let caller = Caller::new("average_gradients");
    let attributed = caller.on(comm);
    let has = |index: usize| gradients.get(named[index].1).is_some();
    let Buckets { indices, factor, op } = gradient_buckets(
        (comm, &attributed),
        caller,
        &Vec::from_iter(parameters),
        has,
        averaging.into(),
    )
    .map_err(to_candle_error)?;
    let averaged = Vec::from_iter(indices.iter().flatten().map(|&index| named[index]));
    if verifies_replicas(comm) {
        averaged
            .iter()
            .try_for_each(|(name, var)| check_replicated(&attributed.with_label(name), var))?;
    }
    if factor == 0.0 {
        let kept = HashSet::<_>::from_iter(averaged.iter().map(|(_, var)| var.id()));
        named
            .iter()
            .filter(|(_, var)| !kept.contains(&var.id()))
            .for_each(|(_, var)| drop(gradients.remove(var)));
    }
    for bucket in &indices {
        let vars = Vec::from_iter(bucket.iter().map(|&index| named[index].1));
        average_bucket(&attributed, &vars, gradients, (factor, op))?;
    }
    let means = averaged.iter().filter_map(|(name, var)| {
        Some((format!("{name}.gradient"), gradients.get(var)?, Placement::Replicated))
    });
    observe(comm, Origin::Library, means, snapshot).map_err(to_candle_error)
}

/// This rank's gradients are multiplied by `factor` first.
fn average_bucket(
    comm: &impl Communicator,
    vars: &[&Var],
    gradients: &mut GradStore,
    (factor, op): (f64, ReduceOp),
) -> Result<()> {
    let flatten = |var: &&Var| {
        let gradient = match gradients.get(var) {
            None => var.zeros_like(),
            Some(own) if factor == 0.0 => own.zeros_like(),
            Some(own) if factor == 1.0 => Ok(own.detach()),
            Some(own) => own.detach() * factor,
        };
        gradient?.flatten_all()?.to_device(vars[0].device())
    };
    let bucket = Tensor::cat(&vars.iter().map(flatten).collect::<Result<Vec<_>>>()?, 0)?;
    let mean = all_reduce(comm, &bucket, op, Loss::PerRank)?;
    let mut start = 0;
    for var in vars {
        let part = mean.narrow(0, start, var.elem_count())?;
        gradients.insert(var, part.reshape(var.shape())?.to_device(var.device())?);
        start += var.elem_count();
    }
    Ok(())
}
