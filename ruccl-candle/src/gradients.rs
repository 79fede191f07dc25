//! Averaging the gradients of a replicated model.

use std::borrow::Borrow;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use ruccl_core::Communicator;
use ruccl_tensor::Averaging;

use crate::framework::call;
use crate::to_candle_error;
use crate::variables::parameters;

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
/// It runs after `backward`. [`Parameters`](crate::Parameters) overlaps the two.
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
    let (vars, parameters) = parameters(variables);
    let own = Vec::from_iter(vars.iter().map(|var| gradients.get(var).map(Tensor::detach)));
    let means =
        call(comm, "average_gradients").average_gradients(&parameters, &own, averaging.into());
    for (var, mean) in vars.iter().zip(means.map_err(to_candle_error)?) {
        gradients.remove(var);
        mean.map(|mean| gradients.insert(var, mean));
    }
    Ok(())
}
