//! burn as a [`Framework`]: lending the storage of Flex's tensors to a communicator, where it lies.

use std::marker::PhantomData;
use std::ops::Range;

use burn_core::backend::Flex;
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::ops::FloatTensorOps;
use burn_core::tensor::{BoolStore, DType, Shape, bf16, f16};
use ruccl_core::{
    Buffer, BufferMut, Comm, Communicator, ElementType, Error, ErrorKind, InProcessDevice, Loan,
    LoanMut, Request, Result,
};
use ruccl_tensor::{Backward, Framework, Runs, Step, TensorCall, TensorType};

use crate::graph::node;
use crate::host::HostTensor;

pub(crate) enum Burn {}

/// The user's call of `method`.
#[track_caller]
pub(crate) fn call<C: Communicator>(comm: &C, method: &'static str) -> TensorCall<Burn, C::Device> {
    TensorCall::new(comm, method)
}

/// The types that can travel.
const DTYPES: [(DType, ElementType); 13] = [
    (DType::F32, ElementType::F32),
    (DType::F64, ElementType::F64),
    (DType::F16, ElementType::F16),
    (DType::BF16, ElementType::Bf16),
    (DType::I8, ElementType::I8),
    (DType::I16, ElementType::I16),
    (DType::I32, ElementType::I32),
    (DType::I64, ElementType::I64),
    (DType::U8, ElementType::U8),
    (DType::U16, ElementType::U16),
    (DType::U32, ElementType::U32),
    (DType::U64, ElementType::U64),
    (DType::Bool(BoolStore::Native), ElementType::Bool),
];

/// Calls the instance of `$function` for one of [`DTYPES`]. Flex keeps a `bool` as a byte, for which
/// the operators that it has give the same.
macro_rules! typed {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            DType::F32 => $function::<f32>$arguments,
            DType::F64 => $function::<f64>$arguments,
            DType::F16 => $function::<f16>$arguments,
            DType::BF16 => $function::<bf16>$arguments,
            DType::I8 => $function::<i8>$arguments,
            DType::I16 => $function::<i16>$arguments,
            DType::I32 => $function::<i32>$arguments,
            DType::I64 => $function::<i64>$arguments,
            DType::U8 | DType::Bool(_) => $function::<u8>$arguments,
            DType::U16 => $function::<u16>$arguments,
            DType::U32 => $function::<u32>$arguments,
            DType::U64 => $function::<u64>$arguments,
            DType::Flex32 | DType::QFloat(_) => unreachable!("the type has been checked"),
        }
    };
}

/// An element to both libraries.
trait Element: burn_core::tensor::Element + ruccl_core::Element + bytemuck::Pod {}

impl<T: burn_core::tensor::Element + ruccl_core::Element + bytemuck::Pod> Element for T {}

pub(crate) fn tensor_type(dtype: DType, shape: &Shape) -> TensorType {
    // How a back end stores a `bool` is its own affair.
    let dtype = if dtype.is_bool() { DType::Bool(BoolStore::Native) } else { dtype };
    let element = DTYPES.iter().find(|it| it.0 == dtype).map(|it| it.1).ok_or(dtype.name());
    TensorType { element, dims: shape.to_vec() }
}

/// The tensor itself if it is contiguous, or else a copy, and where its elements lie in its storage.
fn contiguous(tensor: FlexTensor) -> (FlexTensor, Range<usize>) {
    let len = tensor.layout().num_elements();
    match tensor.layout().contiguous_offsets() {
        // An empty one may claim to start past the end.
        _ if len == 0 => (tensor, 0..0),
        Some((start, end)) => (tensor, start..end),
        None => (tensor.to_contiguous(), 0..len),
    }
}

impl Framework for Burn {
    type Tensor = HostTensor;
    type Device = ();
    type Storage = FlexTensor;

    const BACKWARD_LOCK: Option<&'static str> = Some(
        "burn's lock on a graph, which blocks any rank that shares a tracked tensor with it; \
         give each rank its own with `broadcast_module` or `detach().require_grad()`",
    );

    fn tensor_type(tensor: &HostTensor) -> TensorType {
        match tensor {
            HostTensor::Refused(tensor_type) => tensor_type.clone(),
            _ => tensor_type(tensor.values().dtype(), tensor.values().layout().shape()),
        }
    }

    fn device(_: &HostTensor) {}

    fn is_tracked(tensor: &HostTensor) -> bool {
        matches!(tensor, HostTensor::Tracked(_))
    }

    fn zeros(
        _: &Comm<impl InProcessDevice>,
        (): &(),
        element: ElementType,
        len: usize,
    ) -> Result<FlexTensor> {
        // `FlexTensor::zeros` allocates bytes, and then copies them to align them.
        fn zeros<T: Element>(len: usize, dtype: DType) -> FlexTensor {
            FlexTensor::filled_typed([len].into(), dtype, T::zeroed())
        }
        let lacks =
            || Error::new(ErrorKind::Unsupported, format!("burn has no tensors of {element}"));
        let dtype = DTYPES.iter().find(|it| it.1 == element).ok_or_else(lacks)?.0;
        Ok(typed!(dtype, zeros(len, dtype)))
    }

    fn read<R>(
        _: &Comm<impl InProcessDevice>,
        (): &(),
        tensor: &HostTensor,
        read: impl FnOnce(&FlexTensor, usize) -> R,
    ) -> Result<R> {
        let (values, elements) = contiguous(tensor.values().clone());
        Ok(read(&values, elements.start))
    }

    fn copy(from: &FlexTensor, to: &mut FlexTensor, runs: Runs) -> Result<()> {
        fn copy<T: Element>(from: &FlexTensor, to: &mut FlexTensor, runs: Runs) {
            let (from, to) = (from.storage::<T>(), to.storage_mut::<T>());
            runs.ranges()
                .for_each(|[source, destination]| to[destination].copy_from_slice(&from[source]));
        }
        typed!(from.dtype(), copy(from, to, runs));
        Ok(())
    }

    fn run(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        input: (&FlexTensor, Range<usize>),
        output: (&mut FlexTensor, Range<usize>),
    ) -> Result<()> {
        fn run<T: Element>(
            comm: &Comm<impl InProcessDevice>,
            step: Step<'_>,
            (input, from): (&FlexTensor, Range<usize>),
            (output, to): (&mut FlexTensor, Range<usize>),
        ) -> Result<()> {
            step.run(comm, &input.storage::<T>()[from], &mut output.storage_mut::<T>()[to])
        }
        typed!(input.0.dtype(), run(comm, step, input, output))
    }

    fn start(
        comm: &Comm<impl InProcessDevice>,
        step: Step<'_>,
        input: (FlexTensor, usize),
        output: (FlexTensor, usize),
    ) -> Request<'static, FlexTensor> {
        fn start<T: Element>(
            comm: &Comm<impl InProcessDevice>,
            step: Step<'_>,
            buffers: [(FlexTensor, usize); 2],
        ) -> Request<'static, FlexTensor> {
            let [input, output] =
                buffers.map(|(values, len)| (Typed::<T>(values, PhantomData), len));
            step.start(comm, input, output).map(|output| output.0)
        }
        typed!(input.0.dtype(), start(comm, step, [input, output]))
    }

    fn tensor(
        _: &Comm<impl InProcessDevice>,
        (): &(),
        storage: FlexTensor,
        dims: &[usize],
        parent: Option<(HostTensor, Backward<HostTensor>)>,
    ) -> Result<HostTensor> {
        let values = storage.reshape(dims.into());
        Ok(match parent {
            Some((HostTensor::Tracked(input), backward)) => {
                HostTensor::Tracked(node(&input, values, backward))
            }
            _ => HostTensor::Constant(values),
        })
    }

    fn scale(tensor: &HostTensor, factor: f64) -> Result<HostTensor> {
        Ok(HostTensor::Constant(Flex::float_mul_scalar(tensor.values().clone(), factor.into())))
    }

    fn to_bytes(tensor: &HostTensor) -> Result<Vec<u8>> {
        let size = Self::tensor_type(tensor).element()?.size();
        let (values, elements) = contiguous(tensor.values().clone());
        Ok(values.bytes()[elements.start * size..elements.end * size].to_vec())
    }
}

/// A flat tensor whose elements are of type `T`, as a buffer that a request can own.
struct Typed<T>(FlexTensor, PhantomData<T>);

impl<T: Element, D: InProcessDevice> Buffer<D> for Typed<T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        Ok(Loan::host(self.0.storage()))
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for Typed<T> {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut::host(self.0.storage_mut()))
    }
}
