//! Taking a tensor of any back end apart into its values on the host, and putting one together.

use burn_core::backend::autodiff::ops::NodeGuard;
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::tensor::FloatTensor;
use burn_core::backend::{
    Autodiff, AutodiffBackend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, Flex,
};
use burn_core::tensor::kind::Basic;
use burn_core::tensor::{Device, Tensor};
use ruccl_core::Result;
use ruccl_tensor::TensorType;

use crate::storage::tensor_type;

/// A tensor of Flex's as a node of burn's graph.
pub(crate) type GraphTensor = FloatTensor<Autodiff<Flex>>;

pub(crate) fn type_of<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> TensorType {
    tensor_type(tensor.dtype(), &tensor.shape())
}

/// The values of `tensor`, which share its storage if it is Flex's, and its node if it is tracked.
pub(crate) fn to_host<const D: usize, K: Basic>(
    tensor: &Tensor<D, K>,
) -> Result<(FlexTensor, Option<NodeGuard>)> {
    type_of(tensor).element()?;
    let mut kind = moved(tensor.clone(), &Device::flex()).into_dispatch().kind;
    if let DispatchTensorKind::Autodiff(inner) = kind {
        kind = *inner;
    }
    Ok(match kind {
        DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor)) => {
            let is_tracked = tensor.is_tracked();
            let (values, node) = tensor.into_parts();
            (values, is_tracked.then_some(node))
        }
        DispatchTensorKind::Flex(
            BackendTensor::Float(values) | BackendTensor::Int(values) | BackendTensor::Bool(values),
        ) => (values, None),
        _ => unreachable!("it has been moved to Flex, and is not quantized"),
    })
}

/// A constant on `device`. The type of `values` is of the kind `K`.
pub(crate) fn from_host<const D: usize, K: Basic>(
    values: FlexTensor,
    device: &Device,
) -> Tensor<D, K> {
    let tensor = match values.dtype() {
        dtype if dtype.is_bool() => BackendTensor::Bool(values),
        dtype if !dtype.is_float() => BackendTensor::Int(values),
        _ if device.is_autodiff() => {
            return from_graph(Autodiff::<Flex>::from_inner(values), device);
        }
        _ => BackendTensor::Float(values),
    };
    place(DispatchTensorKind::Flex(tensor), device)
}

/// `tensor` on `device`, which has autodiff.
pub(crate) fn from_graph<const D: usize, K: Basic>(
    tensor: GraphTensor,
    device: &Device,
) -> Tensor<D, K> {
    let inner = DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor));
    place(DispatchTensorKind::Autodiff(Box::new(inner)), device)
}

fn place<const D: usize, K: Basic>(kind: DispatchTensorKind, device: &Device) -> Tensor<D, K> {
    let autodiff = device
        .gradient_checkpointing_strategy()
        .map_or(DispatchAutodiffContext::Disabled, DispatchAutodiffContext::Enabled);
    moved(Tensor::from_dispatch(DispatchTensor { kind, autodiff }), device)
}

/// burn carries gradients through a move between back ends, and records one that goes nowhere too.
fn moved<const D: usize, K: Basic>(tensor: Tensor<D, K>, device: &Device) -> Tensor<D, K> {
    if tensor.device() == *device { tensor } else { tensor.to_device(device) }
}
