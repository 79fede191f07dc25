//! Taking a tensor of any back end apart into its values on the host, and putting one together.

use burn_core::backend::flex::FlexTensor;
use burn_core::backend::tensor::FloatTensor;
use burn_core::backend::{
    Autodiff, AutodiffBackend, BackendTensor, DispatchAutodiffContext, DispatchTensor,
    DispatchTensorKind, Flex,
};
use burn_core::tensor::kind::Basic;
use burn_core::tensor::{Device, Tensor};
use ruccl_tensor::TensorType;

use crate::framework::tensor_type;

/// A tensor of Flex's as a node of burn's graph.
pub(crate) type GraphTensor = FloatTensor<Autodiff<Flex>>;

/// A tensor of any kind and number of dimensions, on Flex.
#[derive(Clone, Debug)]
pub(crate) enum HostTensor {
    Constant(FlexTensor),
    Tracked(GraphTensor),
    /// One of a type that cannot travel.
    Refused(TensorType),
}

impl HostTensor {
    /// It shares the storage of `tensor` if that is Flex's.
    pub(crate) fn of<const D: usize, K: Basic>(tensor: &Tensor<D, K>) -> Self {
        let tensor_type = tensor_type(tensor.dtype(), &tensor.shape());
        if tensor_type.element.is_err() {
            return Self::Refused(tensor_type);
        }
        match on_flex(moved(tensor.clone(), &Device::flex())) {
            Some(BackendTensor::Autodiff(tensor)) if tensor.is_tracked() => Self::Tracked(tensor),
            Some(BackendTensor::Autodiff(tensor)) => Self::Constant(tensor.into_primitive()),
            Some(
                BackendTensor::Float(values)
                | BackendTensor::Int(values)
                | BackendTensor::Bool(values),
            ) => Self::Constant(values),
            _ => unreachable!("it has been moved to Flex, and is not quantized"),
        }
    }

    /// The same values, outside the graph.
    pub(crate) fn detach(self) -> Self {
        if let Self::Tracked(tensor) = self {
            Self::Constant(tensor.into_primitive())
        } else {
            self
        }
    }

    /// The values of a tensor that can travel.
    pub(crate) fn values(&self) -> &FlexTensor {
        match self {
            Self::Constant(values) => values,
            Self::Tracked(tensor) => tensor.primitive(),
            Self::Refused(_) => unreachable!("its type has been checked"),
        }
    }

    /// The tensor on `device`. It can travel, and its type is of the kind `K`.
    pub(crate) fn place<const D: usize, K: Basic>(self, device: &Device) -> Tensor<D, K> {
        let in_graph = |tensor| {
            DispatchTensorKind::Autodiff(Box::new(DispatchTensorKind::Flex(
                BackendTensor::Autodiff(tensor),
            )))
        };
        let values = self.values().clone();
        let kind = match (self, values.dtype()) {
            (Self::Tracked(tensor), _) => in_graph(tensor),
            (_, dtype) if dtype.is_bool() => DispatchTensorKind::Flex(BackendTensor::Bool(values)),
            (_, dtype) if !dtype.is_float() => DispatchTensorKind::Flex(BackendTensor::Int(values)),
            _ if device.is_autodiff() => in_graph(Autodiff::<Flex>::from_inner(values)),
            _ => DispatchTensorKind::Flex(BackendTensor::Float(values)),
        };
        let autodiff = device
            .gradient_checkpointing_strategy()
            .map_or(DispatchAutodiffContext::Disabled, DispatchAutodiffContext::Enabled);
        moved(Tensor::from_dispatch(DispatchTensor { kind, autodiff }), device)
    }
}

/// What is inside `tensor`, unless it belongs to another back end.
pub(crate) fn on_flex<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
) -> Option<BackendTensor<Flex>> {
    let mut kind = tensor.into_dispatch().kind;
    if let DispatchTensorKind::Autodiff(inner) = kind {
        kind = *inner;
    }
    if let DispatchTensorKind::Flex(tensor) = kind { Some(tensor) } else { None }
}

/// burn carries gradients through a move between back ends, and records one that goes nowhere too.
fn moved<const D: usize, K: Basic>(tensor: Tensor<D, K>, device: &Device) -> Tensor<D, K> {
    if tensor.device() == *device { tensor } else { tensor.to_device(device) }
}
