//! Matching a model's parameters between ranks by name, and putting their gradients in buckets.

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
}

/// Returns the indices of `parameters` in an order that is the same on every rank, or names the first
/// that differs. `arguments` must be the same too, and each follows a comma.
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
        return Ok(order);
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
    Ok(order)
}

/// Returns, in buckets, the indices of the `gradients` for which any rank `has` a value. A bucket
/// holds one type, and at most `bucket_bytes` unless it holds one gradient.
///
/// The ranks talk on `attributed`, which `caller` made of the user's `comm`.
pub fn gradient_buckets<C: Communicator>(
    (comm, attributed): (&C, &C),
    caller: Caller,
    gradients: &[Parameter<'_>],
    has: impl Fn(usize) -> bool,
    bucket_bytes: usize,
) -> Result<Vec<Vec<usize>>> {
    let arguments = format!(", buckets of {bucket_bytes} bytes");
    let order = agree_on_parameters((comm, attributed), caller, gradients, &arguments)?;
    let mut is_used = Vec::from_iter(order.iter().map(|&index| has(index)));
    attributed.all_reduce(&mut is_used, ReduceOp::BitOr)?;
    let used = order.into_iter().zip(is_used).filter_map(|(index, used)| used.then_some(index));
    Ok(fill_buckets(gradients, used.collect(), bucket_bytes))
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
            Parameter { name: "", tensor: TensorType { dtype, element: Some(it), dims: vec![len] } }
        });
        let buckets = fill_buckets(&all, (0..6).collect(), 16);
        assert_eq!(buckets, [&[0, 2][..], &[3], &[4], &[5], &[1]]);
    }
}
