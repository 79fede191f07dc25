//! Matching a model's parameters between ranks by name, and putting their gradients in buckets.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::LazyLock;

use ruccl_core::{Communicator, Error, ErrorKind, ReduceOp, Result};

use crate::agreement::{Terms, agree, alike};
use crate::{Caller, TensorType};

/// A parameter of a model, or its gradient.
#[derive(Debug)]
pub struct Parameter<'a> {
    /// Its name, or its path in the model.
    pub name: &'a str,
    /// What every rank must have under that name.
    pub tensor: TensorType,
    /// If the rank will change it in place, a number that only the same variable of this process has.
    pub identity: Option<u64>,
}

impl Parameter<'_> {
    /// The identity of the variable that has this `id` in the framework. The same `id` in another process
    /// gives another number.
    pub fn identify(id: impl Hash) -> u64 {
        static PROCESS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        PROCESS.hash_one(id)
    }
}

/// How `average_gradients` works. A plain number converts to one, as the size of its buckets.
#[derive(Clone, Copy, Debug)]
pub struct Averaging {
    bucket_bytes: usize,
    weight: f64,
}

impl Averaging {
    /// Small gradients travel together, in buckets of up to this size. That does not affect the result.
    pub fn new(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, weight: 1.0 }
    }

    /// Gives this rank's gradients a weight in the mean, such as the number of tokens that its loss is a mean
    /// over. With 0 they are not read, so a rank with an empty batch may have none, or NaNs.
    #[must_use]
    pub fn with_weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }
}

impl From<usize> for Averaging {
    fn from(bucket_bytes: usize) -> Self {
        Self::new(bucket_bytes)
    }
}

/// The gradients that the ranks have agreed to average.
#[derive(Debug)]
pub struct Buckets {
    /// The indices of the gradients for which any rank with a weight has a value. A bucket holds one type.
    /// A rank must discard any other gradient that it has.
    pub indices: Vec<Vec<usize>>,
    /// What this rank multiplies its gradients by first. With 0 it gives zeros.
    pub factor: f64,
    /// How they are then reduced.
    pub op: ReduceOp,
}

/// Returns the indices of `parameters` in an order that is the same on every rank, or names the first
/// that differs or that two ranks share. `arguments` must be the same too, and each follows a comma.
///
/// The ranks talk on `attributed`, which `caller` made of the user's `comm`.
pub fn agree_on_parameters<C: Communicator>(
    (comm, attributed): (&C, &C),
    caller: Caller,
    parameters: &[Parameter<'_>],
    arguments: &str,
) -> Result<Vec<usize>> {
    let mut order = Vec::from_iter(0..parameters.len());
    order.sort_by_key(|&index| parameters[index].name);
    let sorted = Vec::from_iter(order.iter().map(|&index| &parameters[index]));
    let terms_of =
        |it: &&Parameter<'_>| Terms::new(caller, &it.tensor, format!(", {:?}{arguments}", it.name));
    let mut terms = Vec::from_iter(sorted.iter().map(terms_of));
    let repeated = sorted.windows(2).find(|pair| pair[0].name == pair[1].name);
    // It takes one call if all is well.
    if alike(attributed, repeated.is_none().then_some(&terms))?.is_some() {
        return refuse_shared(attributed, caller, &sorted).map(|()| order);
    }
    let unique = repeated.map_or(Ok(()), |pair| {
        let problem = format!("two variables are called {:?}", pair[0].name);
        Err(Error::new(ErrorKind::InvalidArgument, problem))
    });
    let nothing = TensorType { dtype: "none", element: None, dims: Vec::new() };
    terms.push(Terms::new(caller, &nothing, ", no more variables".into()));
    for terms in &terms {
        agree((comm, attributed), terms, unique.clone())?;
    }
    refuse_shared(attributed, caller, &sorted).map(|()| order)
}

/// Fails on all ranks if two hold the very same variable. Each would then apply every step to it.
fn refuse_shared(
    comm: &impl Communicator,
    caller: Caller,
    parameters: &[&Parameter<'_>],
) -> Result<()> {
    let own = Vec::from_iter(parameters.iter().filter_map(|it| it.identity));
    if own.is_empty() {
        return Ok(());
    }
    let (mut all, mut owners) = (vec![0; own.len() * comm.world_size()], HashMap::new());
    comm.all_gather(&own, &mut all)?;
    let names = parameters.iter().filter(|it| it.identity.is_some()).map(|it| it.name);
    for (identities, &rank) in all.chunks(own.len()).zip(comm.members()) {
        for (identity, name) in identities.iter().zip(names.clone()) {
            let first = *owners.entry(identity).or_insert(rank);
            if first != rank {
                let problem = format!(
                    "{caller}: ranks {first} and {rank} share the variable {name:?}, and each would change it\n  \
                     hint: make the model inside each rank's program, and then broadcast its variables"
                );
                return Err(
                    Error::new(ErrorKind::InvalidArgument, problem).with_ranks([first, rank])
                );
            }
        }
    }
    Ok(())
}

/// Puts in buckets those `gradients` for which any rank with a weight `has` a value.
///
/// The ranks talk on `attributed`, which `caller` made of the user's `comm`.
pub fn gradient_buckets<C: Communicator>(
    (comm, attributed): (&C, &C),
    caller: Caller,
    gradients: &[Parameter<'_>],
    has: impl Fn(usize) -> bool,
    Averaging { bucket_bytes, weight }: Averaging,
) -> Result<Buckets> {
    let arguments = format!(", buckets of {bucket_bytes} bytes");
    let order = agree_on_parameters((comm, attributed), caller, gradients, &arguments)?;
    let mut weights = vec![0.0; comm.world_size()];
    attributed.all_gather(&weight, &mut weights)?;
    if let Some((bad, &rank)) =
        weights.iter().zip(comm.members()).find(|it| !(0.0..f64::INFINITY).contains(it.0))
    {
        let problem = format!(
            "{caller}: rank {rank} has the weight {bad}, which must be finite and 0 or more"
        );
        return Err(Error::new(ErrorKind::InvalidArgument, problem).with_ranks([rank]));
    }
    let largest = weights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let (factor, op) = match weights.iter().all(|&it| it == largest) {
        true => (1.0, ReduceOp::Mean),
        // No factor is above 1, so no gradient overflows.
        false => (
            weight / largest / weights.iter().map(|it| it / largest).sum::<f64>().max(1.0),
            ReduceOp::Sum,
        ),
    };

    let mut is_used = Vec::from_iter(order.iter().map(|&index| weight > 0.0 && has(index)));
    attributed.all_reduce(&mut is_used, ReduceOp::BitOr)?;
    let used = order.into_iter().zip(is_used).filter_map(|(index, used)| used.then_some(index));
    Ok(Buckets { indices: fill_buckets(gradients, used.collect(), bucket_bytes), factor, op })
}

fn fill_buckets(all: &[Parameter<'_>], mut indices: Vec<usize>, limit: usize) -> Vec<Vec<usize>> {
    indices.sort_by_key(|&index| all[index].tensor.dtype);
    let (mut buckets, mut bytes) = (Vec::<Vec<usize>>::new(), 0);
    for index in indices {
        let tensor = &all[index].tensor;
        bytes += tensor.bytes();
        match buckets.last_mut() {
            Some(bucket) if bytes <= limit && all[bucket[0]].tensor.dtype == tensor.dtype => {
                bucket.push(index);
            }
            _ => {
                buckets.push(vec![index]);
                bytes = tensor.bytes();
            }
        }
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;
    use ruccl_core::ElementType::{F32, F64};

    #[test]
    fn a_bucket_holds_one_type_and_stays_within_its_limit_unless_it_holds_one_gradient() {
        let all = [(F32, 2), (F64, 1), (F32, 2), (F32, 1), (F32, 9), (F32, 1)].map(|(it, len)| {
            let dtype = if it == F32 { "f32" } else { "f64" };
            let tensor = TensorType { dtype, element: Some(it), dims: vec![len] };
            Parameter { name: "", tensor, identity: None }
        });
        let buckets = fill_buckets(&all, (0..6).collect(), 16);
        assert_eq!(buckets, [&[0, 2][..], &[3], &[4], &[5], &[1]]);
    }
}
