//! candle as a [`Framework`]: lending its storage to a communicator, where it lies.

use std::ops::Range;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, D, DType, Device, Shape, Storage, Tensor};
use ruccl_core::{
    Comm, Communicator, ElementType, Error, ErrorKind, InProcessDevice, Request, Result,
};
use ruccl_tensor::training::Arithmetic;
use ruccl_tensor::{Backward, Framework, Runs, Step, TensorCall, TensorType};

use crate::graph::node;
use crate::{to_candle_error, to_ruccl_error};

pub(crate) enum Candle {}

/// The user's call of `method`.
#[track_caller]
pub(crate) fn call<C: Communicator>(
    comm: &C,
    method: &'static str,
) -> TensorCall<Candle, C::Device> {
    TensorCall::new(comm, method)
}

/// The types that can travel.
const DTYPES: [(DType, ElementType); 10] = [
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
/// `$variant` makes the enum of such contents.
macro_rules! with_elements {
    ($enum:ident, $variant:ident($input:ident, $output:ident) => $body:expr) => {
        with_elements!($enum, $variant($input, $output) => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($enum:ident, $variant:ident($input:ident, $output:ident) => $body:expr; $($dtype:ident)*) => {
        match ($input, $output) {
            $(($enum::$dtype($input), $enum::$dtype($output)) => {
                let $variant = $enum::$dtype;
                $body
            })*
            _ => unreachable!("the type has been checked"),
        }
    };
}

pub(crate) fn tensor_type(dtype: DType, dims: &[usize]) -> TensorType {
    let element = DTYPES.iter().find(|it| it.0 == dtype).map(|it| it.1).ok_or(dtype.as_str());
    TensorType { element, dims: dims.to_vec() }
}

fn dtype_of(element: ElementType) -> Result<DType> {
    let lacks =
        || Error::new(ErrorKind::Unsupported, format!("candle has no tensors of {element}"));
    DTYPES.iter().find(|it| it.1 == element).map(|it| it.0).ok_or_else(lacks)
}

/// The device on which `comm` takes a tensor that lives on `home`.
fn working_device(comm: &impl Communicator, home: &Device) -> Device {
    #[cfg(feature = "cuda")]
    if home.is_cuda() && cuda::on_gpu(comm).is_some() {
        return home.clone();
    }
    let _ = (comm, home);
    Device::Cpu
}

/// Orders this thread's kernels on `device` with those of other threads. candle's usual stream is a
/// different one on each.
fn order_with_other_threads(comm: &impl Communicator, device: &Device) -> Result<()> {
    let engine = comm.device().access().engine().filter(|_| device.is_cuda());
    engine.map_or(Ok(()), |engine| engine.order_threads())
}

impl Framework for Candle {
    type Tensor = Tensor;
    type Device = Device;
    type Storage = Storage;

    fn tensor_type(tensor: &Tensor) -> TensorType {
        tensor_type(tensor.dtype(), tensor.dims())
    }

    fn device(tensor: &Tensor) -> Device {
        tensor.device().clone()
    }

    fn is_tracked(tensor: &Tensor) -> bool {
        tensor.track_op()
    }

    fn zeros(
        comm: &Comm<impl InProcessDevice>,
        device: &Device,
        element: ElementType,
        len: usize,
    ) -> Result<Storage> {
        let dtype = dtype_of(element)?;
        match working_device(comm, device) {
            // `cuMemAlloc` refuses zero bytes.
            Device::Cuda(gpu) => gpu.zeros_impl(&Shape::from(len.max(1)), dtype).map(Storage::Cuda),
            _ => candle_core::cpu_backend::CpuDevice
                .zeros_impl(&Shape::from(len), dtype)
                .map(Storage::Cpu),
        }
        .map_err(to_ruccl_error)
    }

    fn read<R>(
        comm: &Comm<impl InProcessDevice>,
        device: &Device,
        tensor: &Tensor,
        read: impl FnOnce(&Storage, usize) -> R,
    ) -> Result<R> {
        order_with_other_threads(comm, tensor.device())?;
        let moved = tensor.contiguous().and_then(|it| it.to_device(&working_device(comm, device)));
        let moved = moved.map_err(to_ruccl_error)?;
        let (storage, layout) = moved.storage_and_layout();
        // An empty tensor may claim to start past the end.
        Ok(read(&storage, if moved.elem_count() == 0 { 0 } else { layout.start_offset() }))
    }

    fn copy(from: &Storage, to: &mut Storage, runs: Runs) -> Result<()> {
        fn copy<S: BackendStorage>(from: &S, to: &mut S, runs: Runs) -> candle_core::Result<()> {
            let Runs { count, len, starts, strides } = runs;
            from.copy2d(to, count, len, strides[0], strides[1], starts[0], starts[1])
        }
        match (from, to) {
            (Storage::Cpu(from), Storage::Cpu(to)) => copy(from, to, runs),
            (Storage::Cuda(from), Storage::Cuda(to)) => copy(from, to, runs),
            _ => unreachable!("both are on the working device"),
        }
        .map_err(to_ruccl_error)
    }

    fn run(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        (input, from): (&Storage, Range<usize>),
        (output, to): (&mut Storage, Range<usize>),
    ) -> Result<()> {
        match (input, output) {
            (Storage::Cpu(input), Storage::Cpu(output)) => with_elements!(
                CpuStorage, _variant(input, output) => step.run(comm, &input[from], &mut output[to])
            ),
            #[cfg(feature = "cuda")]
            (Storage::Cuda(input), Storage::Cuda(output)) => {
                cuda::run(comm, step, (input, from), (output, to))
            }
            _ => unreachable!("both are on the working device"),
        }
    }

    fn start(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        (input, sent): (Storage, usize),
        (output, len): (Storage, usize),
    ) -> Request<'static, Storage> {
        match (input, output) {
            (Storage::Cpu(input), Storage::Cpu(output)) => {
                with_elements!(CpuStorage, variant(input, output) => {
                    step.start(comm, (input, sent), (output, len)).map(move |it| Storage::Cpu(variant(it)))
                })
            }
            #[cfg(feature = "cuda")]
            (Storage::Cuda(input), Storage::Cuda(output)) => {
                cuda::start(comm, step, (input, sent), (output, len))
            }
            _ => unreachable!("both are on the working device"),
        }
    }

    fn tensor(
        comm: &Comm<impl InProcessDevice>,
        device: &Device,
        storage: Storage,
        dims: &[usize],
        parent: Option<(Tensor, Backward<Tensor>)>,
    ) -> Result<Tensor> {
        let tensor = match parent {
            None => Ok(Tensor::from_storage(storage, dims, BackpropOp::none(), false)),
            Some((input, backward)) => input.to_device(&storage.device()).and_then(|input| {
                node([&input, &input], (storage, dims.into()), move |_, _, of_output| {
                    backward(of_output).map(Some).map_err(to_candle_error)
                })
            }),
        };
        let tensor = tensor.and_then(|it| it.to_device(device)).map_err(to_ruccl_error)?;
        order_with_other_threads(comm, device).map(|()| tensor)
    }

    fn scale(tensor: &Tensor, factor: f64) -> Result<Tensor> {
        (tensor * factor).map_err(to_ruccl_error)
    }

    fn to_bytes(tensor: &Tensor) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if tensor.elem_count() > 0 {
            tensor.write_bytes(&mut bytes).map_err(to_ruccl_error)?;
        }
        Ok(bytes)
    }
}

impl Arithmetic for Candle {
    fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
        (a + b).map_err(to_ruccl_error)
    }

    fn sum_of_squares(tensor: &Tensor) -> Result<f64> {
        if tensor.elem_count() == 0 {
            return Ok(0.0);
        }
        // One long sum in `f32` would lose digits, so the sums of the rows are added on the host.
        let rows = || {
            let wide = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let rows = tensor.detach().to_dtype(wide)?.sqr()?.unsqueeze(0)?.sum(D::Minus1)?;
            rows.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.sum_all()?.to_scalar()
        };
        rows().map_err(to_ruccl_error)
    }

    fn from_bytes(device: &Device, tensor: &TensorType, bytes: &[u8]) -> Result<Tensor> {
        Tensor::from_raw_buffer(bytes, dtype_of(tensor.element()?)?, &tensor.dims, device)
            .map_err(to_ruccl_error)
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::any::Any;

    use candle_core::CudaStorage;
    use candle_core::cuda::CudaStorageSlice;
    use ruccl_cuda::CudaDevice;

    use super::*;

    /// The same communicator, if its device is a GPU.
    pub(super) fn on_gpu(comm: &impl Communicator) -> Option<Comm<CudaDevice>> {
        let device = (comm.device() as &dyn Any).downcast_ref::<CudaDevice>()?;
        Some(comm.as_comm().on_device(device.clone()))
    }

    pub(super) fn run(
        comm: &impl Communicator,
        step: Step<'_>,
        (input, from): (&CudaStorage, Range<usize>),
        (output, to): (&mut CudaStorage, Range<usize>),
    ) -> Result<()> {
        let comm = &on_gpu(comm).expect("other communicators are given host tensors");
        let (input, output) = (&input.slice, &mut output.slice);
        with_elements!(CudaStorageSlice, _variant(input, output) => {
            step.run(comm, &input.slice(from), &mut output.slice_mut(to))
        })
    }

    pub(super) fn start(
        comm: &impl Communicator,
        step: Step<'_>,
        (CudaStorage { slice: input, .. }, sent): (CudaStorage, usize),
        (CudaStorage { slice: output, device }, len): (CudaStorage, usize),
    ) -> Request<'static, Storage> {
        let comm = &on_gpu(comm).expect("other communicators are given host tensors");
        with_elements!(CudaStorageSlice, variant(input, output) => {
            let request = step.start(comm, (input, sent), (output, len));
            request.map(move |it| Storage::Cuda(CudaStorage { slice: variant(it), device }))
        })
    }
}
