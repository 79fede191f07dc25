//! Averaging the gradients of a replicated model.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use ruccl_core::{Communicator, ReduceOp};
use ruccl_tensor::{Caller, Parameter, gradient_buckets};

use crate::storage::type_of;
use crate::{Loss, all_reduce, to_candle_error};

/// Replaces the gradient of each of `variables` with its mean over the ranks.
///
/// Ranks match their variables by name, so the order is free, and a `VarMap`'s will do. Small
/// gradients travel together, in buckets of up to `bucket_bytes`, which does not affect the result.
/// A gradient that some ranks lack counts as zero there, and one that all lack stays absent.
///
/// candle's `backward` has no hooks, so this runs after it and cannot overlap it.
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
pub fn average_gradients<'a>(
    comm: &impl Communicator,
    variables: impl IntoIterator<Item = (impl AsRef<str>, &'a Var)>,
    gradients: &mut GradStore,
    bucket_bytes: usize,
) -> Result<()> {
    let named: Vec<_> = variables.into_iter().collect();
    let parameters = Vec::from_iter(named.iter().map(|(name, var)| Parameter {
        name: name.as_ref(),
        tensor: type_of(gradients.get(var).unwrap_or(var)),
    }));
    let caller = Caller::new("average_gradients");
    let attributed = caller.on(comm);
    let has = |index: usize| gradients.get(named[index].1).is_some();
    let buckets = gradient_buckets((comm, &attributed), caller, &parameters, has, bucket_bytes);
    for bucket in buckets.map_err(to_candle_error)? {
        let vars = Vec::from_iter(bucket.into_iter().map(|index| named[index].1));
        average_bucket(&attributed, &vars, gradients)?;
    }
    Ok(())
}

fn average_bucket(
    comm: &impl Communicator,
    vars: &[&Var],
    gradients: &mut GradStore,
) -> Result<()> {
    let flatten = |var: &&Var| {
        let gradient = gradients.get(var).map_or_else(|| var.zeros_like(), |own| Ok(own.detach()));
        gradient?.flatten_all()?.to_device(vars[0].device())
    };
    let bucket = Tensor::cat(&vars.iter().map(flatten).collect::<Result<Vec<_>>>()?, 0)?;
    let mean = all_reduce(comm, &bucket, ReduceOp::Mean, Loss::PerRank)?;
    let mut start = 0;
    for var in vars {
        let part = mean.narrow(0, start, var.elem_count())?;
        gradients.insert(var, part.reshape(var.shape())?.to_device(var.device())?);
        start += var.elem_count();
    }
    Ok(())
}
