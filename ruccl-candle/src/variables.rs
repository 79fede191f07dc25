//! A model's variables, matched between ranks by name.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use candle_core::{Result, Tensor, Var};
use ruccl_core::Communicator;
use ruccl_tensor::{Parameter, identify};

use crate::framework::call;
use crate::to_candle_error;

/// The variables of a `VarMap`, given its `data()`, in the order of their names. The lock is released, so no
/// call holds it while it waits for other ranks.
pub fn variables(map: &Mutex<HashMap<String, Var>>) -> Vec<(String, Var)> {
    let mut all = Vec::from_iter(map.lock().unwrap_or_else(PoisonError::into_inner).clone());
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

/// Sets each of `variables` to the root's of the same name. The order is free.
///
/// Ranks that share a variable get an error. After any error, no variable has changed.
///
/// ```
/// # use std::{collections::HashMap, sync::Mutex};
/// # use candle_core::{Result, Var};
/// use ruccl_candle::{broadcast_variables, variables};
///
/// fn start(comm: &impl ruccl_core::Communicator, data: &Mutex<HashMap<String, Var>>) -> Result<()> {
///     broadcast_variables(comm, variables(data), 0)
/// }
/// ```
#[track_caller]
pub fn broadcast_variables(
    comm: &impl Communicator,
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Var>)>,
    root: usize,
) -> Result<()> {
    let (vars, parameters) = parameters(variables);
    let values = call(comm, "broadcast_variables").broadcast_parameters(&parameters, root);
    vars.iter().zip(values.map_err(to_candle_error)?).try_for_each(|(var, values)| var.set(&values))
}

/// The variables, and each as ranks compare it.
pub(crate) fn parameters(
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Var>)>,
) -> (Vec<Var>, Vec<Parameter<Tensor>>) {
    let pairs = variables.into_iter().map(|(name, var)| {
        let (name, var) = (name.as_ref().to_owned(), var.borrow());
        (var.clone(), Parameter { name, values: var.detach(), identity: Some(identify(var.id())) })
    });
    pairs.unzip()
}
