//! A node of candle's graph whose values have been computed already.

use std::sync::{Mutex, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};

/// A tensor with this `storage`, which depends on both `parents`. They are on the storage's device.
///
/// `backward` gets the first parent, the tensor and its gradient, and returns the gradient of that parent.
/// The second parent gets none. It only keeps the node in the graph.
pub(crate) fn node(
    parents: [&Tensor; 2],
    (storage, shape): (Storage, Shape),
    backward: impl Fn(&Tensor, &Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let node = Node { storage: Mutex::new(Some(storage)), shape, backward: Box::new(backward) };
    parents[0].apply_op2(parents[1], node)
}

/// A copy of the elements of `tensor`, for a [`node`].
pub(crate) fn copy_of(tensor: &Tensor) -> Result<(Storage, Shape)> {
    let is_in_order = tensor.is_contiguous() && tensor.layout().start_offset() == 0;
    let ordered = if is_in_order { tensor.clone() } else { tensor.force_contiguous()? };
    let (storage, layout) = ordered.storage_and_layout();
    Ok((storage.try_clone(layout)?, tensor.shape().clone()))
}

type Backward = dyn Fn(&Tensor, &Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync;

struct Node {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
    backward: Box<Backward>,
}

macro_rules! hand_over {
    ($($method:ident: $variant:ident($storage:ty)),*) => {$(
        fn $method(&self, _: &$storage, _: &Layout, _: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            match self.storage.lock().unwrap_or_else(PoisonError::into_inner).take() {
                Some(Storage::$variant(storage)) => Ok((storage, self.shape.clone())),
                _ => bail!("a result is on another device than its input"),
            }
        }
    )*};
}

impl CustomOp2 for Node {
    fn name(&self) -> &'static str {
        "ruccl"
    }

    hand_over!(cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage));

    fn bwd(
        &self,
        first: &Tensor,
        _: &Tensor,
        output: &Tensor,
        of_output: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok(((self.backward)(first, output, of_output)?, None))
    }
}
