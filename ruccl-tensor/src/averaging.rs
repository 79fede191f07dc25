//! Averaging the gradients of a replicated model, in buckets.

use ruccl_core::observation::{Origin, observe};
use ruccl_core::{Communicator, Error, ErrorKind, InProcessDevice, Placement, ReduceOp, Result};

use crate::call::verifies_replicas;
use crate::observation::snapshot;
use crate::{Framework, Loss, Operation, Parameter, TensorCall, TensorType};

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

impl<F: Framework, D: InProcessDevice> TensorCall<F, D> {
    /// Returns the mean over the ranks of each of `gradients`, which are those of `parameters`.
    ///
    /// A gradient that some ranks lack counts as zero there. One that no rank with a weight has stays absent.
    #[track_caller]
    pub fn average_gradients(
        &self,
        parameters: &[Parameter<F::Tensor>],
        gradients: &[Option<F::Tensor>],
        Averaging { bucket_bytes, weight }: Averaging,
    ) -> Result<Vec<Option<F::Tensor>>> {
        assert_eq!(parameters.len(), gradients.len(), "each parameter has a place for a gradient");
        let call = self.on(self.attributed());
        let like = |index: usize| gradients[index].as_ref().unwrap_or(&parameters[index].values);
        let arguments = format!(", buckets of {bucket_bytes} bytes");
        let order = call.agree_on_parameters(parameters, like, &arguments)?;
        let (factor, op) = call.weigh(weight)?;

        let own = |index: usize| gradients[index].as_ref().filter(|_| weight > 0.0);
        let mut is_used = Vec::from_iter(order.iter().map(|&index| own(index).is_some()));
        call.comm.all_reduce(&mut is_used, ReduceOp::BitOr)?;
        let used = Vec::from_iter(order.into_iter().zip(is_used).filter(|it| it.1).map(|it| it.0));
        if verifies_replicas(&call.comm) {
            for Parameter { name, values, .. } in used.iter().map(|&index| &parameters[index]) {
                call.on(call.comm.with_label(name)).check_replicated(values)?;
            }
        }

        let weighted = |&index: &usize| match own(index) {
            Some(gradient) if factor == 1.0 => Ok(gradient.clone()),
            Some(gradient) => F::scale(gradient, factor),
            None => call.zeros(&F::device(like(index)), &F::tensor_type(like(index))),
        };
        let mut means = vec![None; parameters.len()];
        for bucket in fill_buckets(&used, |index| F::tensor_type(like(index)), bucket_bytes) {
            let terms = bucket.iter().map(weighted).collect::<Result<Vec<_>>>()?;
            let operation = Operation::AllReduce { op, loss: Loss::PerRank };
            let operands = Vec::from_iter(terms.iter().map(|term| (operation.clone(), term)));
            for (index, mean) in bucket.into_iter().zip(call.run_together(&operands)?) {
                means[index] = Some(mean);
            }
        }
        let named = used.iter().filter_map(|&index| {
            let name = format!("{}.gradient", parameters[index].name);
            Some((name, means[index].as_ref()?, Placement::Replicated))
        });
        observe(&self.comm, Origin::Library, named, snapshot::<F>)?;
        Ok(means)
    }

    /// What this rank multiplies its gradients by, and how they are then reduced.
    fn weigh(&self, weight: f64) -> Result<(f64, ReduceOp)> {
        let mut weights = vec![0.0; self.comm.world_size()];
        self.comm.all_gather(&weight, &mut weights)?;
        let mut of_ranks = weights.iter().zip(self.comm.members());
        if let Some((bad, &rank)) = of_ranks.find(|it| !(0.0..f64::INFINITY).contains(it.0)) {
            let problem = format!(
                "{self}: rank {rank} has the weight {bad}, which must be finite and 0 or more"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, problem).with_ranks([rank]));
        }
        let largest = weights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        if weights.iter().all(|&it| it == largest) {
            return Ok((1.0, ReduceOp::Mean));
        }
        // No factor is above 1, so no gradient overflows.
        let total = weights.iter().map(|it| it / largest).sum::<f64>().max(1.0);
        Ok((weight / largest / total, ReduceOp::Sum))
    }
}

/// Groups the tensors with these `indices` by type, and then in their order, up to `limit` bytes at a time.
pub(crate) fn fill_buckets(
    indices: &[usize],
    tensor: impl Fn(usize) -> TensorType,
    limit: usize,
) -> Vec<Vec<usize>> {
    let mut tensors = Vec::from_iter(indices.iter().map(|&index| (index, tensor(index))));
    tensors.sort_by_cached_key(|(_, tensor)| tensor.element_name());
    let (mut buckets, mut bytes, mut element) = (Vec::<Vec<usize>>::new(), 0, None);
    for (index, tensor) in tensors {
        bytes += tensor.bytes();
        match buckets.last_mut() {
            Some(bucket) if bytes <= limit && element == Some(tensor.element) => bucket.push(index),
            _ => {
                buckets.push(vec![index]);
                (bytes, element) = (tensor.bytes(), Some(tensor.element));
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
        let all = [(F32, 2), (F64, 1), (F32, 2), (F32, 1), (F32, 9), (F32, 1)];
        let tensor =
            |index: usize| TensorType { element: Ok(all[index].0), dims: vec![all[index].1] };
        let buckets = fill_buckets(&[0, 1, 2, 3, 4, 5], tensor, 16);
        assert_eq!(buckets, [&[0, 2][..], &[3], &[4], &[5], &[1]]);
    }
}
