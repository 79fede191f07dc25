//! Lending the storage of Flex's tensors to a communicator, where it lies.

use std::ops::Range;

use burn_core::backend::flex::FlexTensor;
use burn_core::tensor::{BoolStore, DType, Shape, bf16, f16};
use ruccl_core::{Communicator, ElementType, Result};
use ruccl_tensor::{Runs, Step, Storage, TensorType};

/// Names this adapter's impl of [`Storage`].
pub(crate) enum Burn {}

/// The types that can travel.
pub(crate) const DTYPES: [(DType, ElementType); 13] = [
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
    let element = DTYPES.iter().find(|it| it.0 == dtype).map(|it| it.1);
    TensorType { dtype: dtype.name(), element, dims: shape.to_vec() }
}

/// The tensor itself if it is contiguous, or else a copy, and where its elements lie in its storage.
pub(crate) fn contiguous(tensor: FlexTensor) -> (FlexTensor, Range<usize>) {
    let len = tensor.layout().num_elements();
    match tensor.layout().contiguous_offsets() {
        // An empty one may claim to start past the end.
        _ if len == 0 => (tensor, 0..0),
        Some((start, end)) => (tensor, start..end),
        None => (tensor.to_contiguous(), 0..len),
    }
}

/// `FlexTensor::zeros` allocates bytes, and then copies them to align them.
pub(crate) fn zeros(shape: Shape, dtype: DType) -> FlexTensor {
    fn of<T: Element>(shape: Shape, dtype: DType) -> FlexTensor {
        FlexTensor::filled_typed(shape, dtype, T::zeroed())
    }
    typed!(dtype, of(shape, dtype))
}

impl Storage<Burn> for FlexTensor {
    fn lend(
        comm: &impl Communicator,
        step: Step<'_>,
        input: (&Self, Range<usize>),
        output: (&mut Self, Range<usize>),
    ) -> Result<()> {
        typed!(input.0.dtype(), lend(comm, step, input, output))
    }

    fn new_zeros(&self, len: usize) -> Result<Self> {
        Ok(zeros([len].into(), self.dtype()))
    }

    fn copy_runs(&self, to: &mut Self, runs: Runs) -> Result<()> {
        typed!(self.dtype(), copy_runs(self, to, runs));
        Ok(())
    }
}

fn lend<T: Element>(
    comm: &impl Communicator,
    step: Step<'_>,
    (input, from): (&FlexTensor, Range<usize>),
    (output, to): (&mut FlexTensor, Range<usize>),
) -> Result<()> {
    step.run(comm, &input.storage::<T>()[from], &mut output.storage_mut::<T>()[to])
}

fn copy_runs<T: Element>(from: &FlexTensor, to: &mut FlexTensor, runs: Runs) {
    let (from, to) = (from.storage::<T>(), to.storage_mut::<T>());
    for run in 0..runs.count {
        let [source, destination] = [0, 1].map(|end| runs.starts[end] + run * runs.strides[end]);
        to[destination..][..runs.len].copy_from_slice(&from[source..][..runs.len]);
    }
}
