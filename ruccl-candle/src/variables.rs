//! A model's variables, matched between ranks by name.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use candle_core::{Result, Tensor, Var};
use ruccl_core::Communicator;
use ruccl_tensor::{Caller, Parameter, agree_on_parameters, agree_on_root};

use crate::storage::type_of;
use crate::{broadcast, to_candle_error};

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
    let given = Vec::from_iter(variables);
    let named = Vec::from_iter(given.iter().map(|(name, var)| (name.as_ref(), var.borrow())));
    let parameters = Vec::from_iter(named.iter().map(|&(name, var)| parameter(name, var, var)));
    let caller = Caller::new("broadcast_variables");
    let attributed = caller.on(comm);
    let order = agree_on_root(&attributed, root)
        .and_then(|agreeing| agree_on_parameters((comm, &agreeing), caller, &parameters, ""));
    let vars =
        Vec::from_iter(order.map_err(to_candle_error)?.into_iter().map(|index| named[index].1));
    let values = vars.iter().map(|var| broadcast(&attributed, &var.detach(), root));
    let values = values.collect::<Result<Vec<_>>>()?;
    vars.iter().zip(values).try_for_each(|(var, values)| var.set(&values))
}

/// `var` as ranks compare it, with the type and shape of `like`.
pub(crate) fn parameter<'a>(name: &'a str, var: &Var, like: &Tensor) -> Parameter<'a> {
    Parameter { name, tensor: type_of(like), identity: Some(Parameter::identify(var.id())) }
}
