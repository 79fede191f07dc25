//! Lending candle's storage to a communicator, where it lies.

use std::ops::Range;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, DType, Device, Layout, Shape, Tensor};
use ruccl_core::{Communicator, ElementType, InProcessDevice, Result};
use ruccl_tensor::{Runs, Step, Storage, TensorType};

use crate::to_ruccl_error;

/// Names this adapter's impls of [`Storage`].
pub(crate) enum Candle {}

/// The types that can travel.
pub(crate) const DTYPES: [(DType, ElementType); 10] = [
    (DType::U8, ElementType::U8),
    (DType::U32, ElementType::U32),
    (DType::I16, ElementType::I16),
    (DType::I32, ElementType::I32),
    (DType::I64, ElementType::I64),
    (DType::BF16, ElementType::Bf16),
    (DType::F16, ElementType::F16),
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
    (DType::F8E4M3, ElementType::F8E4M3),
];

/// Evaluates `$body` on the contents of two of candle's enums, which have the same of [`DTYPES`].
macro_rules! with_elements {
    ($enum:ident, ($input:ident, $output:ident) => $body:expr) => {
        with_elements!($enum, ($input, $output) => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($enum:ident, ($input:ident, $output:ident) => $body:expr; $($dtype:ident)*) => {
        match ($input, $output) {
            $(($enum::$dtype($input), $enum::$dtype($output)) => $body,)*
            _ => unreachable!("the type has been checked"),
        }
    };
}

pub(crate) fn type_of(tensor: &Tensor) -> TensorType {
    let element = DTYPES.iter().find(|it| it.0 == tensor.dtype()).map(|it| it.1);
    TensorType { dtype: tensor.dtype().as_str(), element, dims: tensor.dims().to_vec() }
}

/// The tensor itself, if it is contiguous and `comm` can reach it, or else a copy.
pub(crate) fn make_lendable(comm: &impl Communicator, tensor: &Tensor) -> Result<Tensor> {
    order_with_other_threads(comm, tensor.device())?;
    let device = working_device(comm, tensor.device());
    tensor.contiguous().and_then(|tensor| tensor.to_device(&device)).map_err(to_ruccl_error)
}

/// Where a contiguous tensor starts in its storage. An empty one may claim to start past the end.
pub(crate) fn start_of(layout: &Layout) -> usize {
    if layout.shape().elem_count() == 0 { 0 } else { layout.start_offset() }
}

/// The device on which `comm` takes a tensor that lives on `home`.
pub(crate) fn working_device(comm: &impl Communicator, home: &Device) -> Device {
    #[cfg(feature = "cuda")]
    if home.is_cuda() && cuda::on_gpu(comm).is_some() {
        return home.clone();
    }
    let _ = (comm, home);
    Device::Cpu
}

/// Orders this thread's kernels on `device` with those of other threads. candle's usual stream is a
/// different one on each.
pub(crate) fn order_with_other_threads(comm: &impl Communicator, device: &Device) -> Result<()> {
    let engine = comm.device().access().engine().filter(|_| device.is_cuda());
    engine.map_or(Ok(()), |engine| engine.order_threads())
}

fn zeros<D: BackendDevice>(device: &D, dtype: DType, len: usize) -> Result<D::Storage> {
    device.zeros_impl(&Shape::from(len), dtype).map_err(to_ruccl_error)
}

fn copy_runs<S: BackendStorage>(from: &S, to: &mut S, runs: Runs) -> Result<()> {
    let Runs { count, len, starts, strides } = runs;
    from.copy2d(to, count, len, strides[0], strides[1], starts[0], starts[1])
        .map_err(to_ruccl_error)
}

impl Storage<Candle> for CpuStorage {
    fn lend(
        comm: &impl Communicator,
        step: Step<'_>,
        (input, from): (&Self, Range<usize>),
        (output, to): (&mut Self, Range<usize>),
    ) -> Result<()> {
        with_elements!(Self, (input, output) => step.run(comm, &input[from], &mut output[to]))
    }

    fn new_zeros(&self, len: usize) -> Result<Self> {
        zeros(self.device(), self.dtype(), len)
    }

    fn copy_runs(&self, to: &mut Self, runs: Runs) -> Result<()> {
        copy_runs(self, to, runs)
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::any::Any;

    use candle_core::CudaStorage;
    use candle_core::cuda::CudaStorageSlice;
    use ruccl_core::Comm;
    use ruccl_cuda::CudaDevice;

    use super::*;

    /// The same communicator, if its device is a GPU.
    pub(super) fn on_gpu(comm: &impl Communicator) -> Option<Comm<CudaDevice>> {
        let device = (comm.device() as &dyn Any).downcast_ref::<CudaDevice>()?;
        Some(comm.as_comm().on_device(device.clone()))
    }

    impl Storage<Candle> for CudaStorage {
        fn lend(
            comm: &impl Communicator,
            step: Step<'_>,
            (input, from): (&Self, Range<usize>),
            (output, to): (&mut Self, Range<usize>),
        ) -> Result<()> {
            let comm = &on_gpu(comm).expect("other communicators are given host tensors");
            let (input, output) = (&input.slice, &mut output.slice);
            with_elements!(CudaStorageSlice, (input, output) => {
                step.run(comm, &input.slice(from), &mut output.slice_mut(to))
            })
        }

        /// `cuMemAlloc` refuses zero bytes.
        fn new_zeros(&self, len: usize) -> Result<Self> {
            zeros(self.device(), self.dtype(), len.max(1))
        }

        fn copy_runs(&self, to: &mut Self, runs: Runs) -> Result<()> {
            copy_runs(self, to, runs)
        }
    }
}
