//! Lending candle's storage to a communicator, where it lies.

use std::ops::Range;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, DType, Device, Shape};
use ruccl_core::{
    Buffer, BufferMut, Communicator, Error, ErrorKind, InProcessDevice, ReduceOp, Result,
};

use crate::to_ruccl_error;

/// The types that can travel. `F8E4M3` does so as bytes, and cannot be reduced.
pub(crate) const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

pub(crate) fn check_dtype(dtype: DType, op: Option<ReduceOp>) -> Result<()> {
    let name = dtype.as_str();
    match op {
        _ if !DTYPES.contains(&dtype) => {
            Err(Error::new(ErrorKind::Unsupported, format!("{name} tensors cannot travel")))
        }
        Some(op) if dtype == DType::F8E4M3 => Err(Error::new(
            ErrorKind::UnsupportedOperator,
            format!("{name} has no {op}; convert the tensor to a wider type"),
        )),
        Some(op) => op.check(name.parse()?),
        None => Ok(()),
    }
}

/// One call on a communicator. Counts are in elements, and are absent where shares are even.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    Broadcast(usize),
    AllReduce(ReduceOp),
    AllGather(Option<&'a [usize]>),
    ReduceScatter(ReduceOp, Option<&'a [usize]>),
    AllToAll(Option<[&'a [usize]; 2]>),
    Send(usize, u32),
    Recv(usize, u32),
}

impl Step<'_> {
    fn run<C: Communicator, I: Buffer<C::Device> + ?Sized>(
        self,
        comm: &C,
        input: &I,
        output: &mut (impl BufferMut<C::Device, Element = I::Element> + ?Sized),
    ) -> Result<()> {
        match self {
            Self::Broadcast(root) => comm.broadcast(output, root),
            Self::AllReduce(op) => comm.all_reduce_into(input, output, op),
            Self::AllGather(None) => comm.all_gather(input, output),
            Self::AllGather(Some(counts)) => comm.all_gather_v(input, output, counts),
            Self::ReduceScatter(op, None) => comm.reduce_scatter(input, output, op),
            Self::ReduceScatter(op, Some(counts)) => {
                comm.reduce_scatter_v(input, output, counts, op)
            }
            Self::AllToAll(None) => comm.all_to_all(input, output),
            Self::AllToAll(Some([send, recv])) => comm.all_to_all_v(input, output, send, recv),
            Self::Send(peer, tag) => comm.send(input, peer, tag),
            Self::Recv(peer, tag) => comm.recv(output, peer, tag),
        }
        .map(drop)
    }
}

/// Storage whose elements a communicator can use in place.
pub(crate) trait Lendable: BackendStorage {
    /// Runs `step` on these ranges of two storages of one type.
    fn lend(
        comm: &impl Communicator,
        step: Step<'_>,
        input: (&Self, Range<usize>),
        output: (&mut Self, Range<usize>),
    ) -> Result<()>;

    /// At least `len` zeros of this one's type, on its device.
    fn zeros(&self, len: usize) -> Result<Self>;
}

fn zeros<D: BackendDevice>(device: &D, dtype: DType, len: usize) -> Result<D::Storage> {
    device.zeros_impl(&Shape::from(len), dtype).map_err(to_ruccl_error)
}

impl Lendable for CpuStorage {
    fn lend(
        comm: &impl Communicator,
        step: Step<'_>,
        (input, from): (&Self, Range<usize>),
        (output, to): (&mut Self, Range<usize>),
    ) -> Result<()> {
        macro_rules! by_type {
            ($($dtype:ident)*) => {
                match (input, output) {
                    $((Self::$dtype(input), Self::$dtype(output)) => {
                        step.run(comm, &input[from], &mut output[to])
                    })*
                    (Self::F8E4M3(input), Self::F8E4M3(output)) => {
                        let input: &[u8] = bytemuck::cast_slice(&input[from]);
                        step.run(comm, input, bytemuck::cast_slice_mut::<_, u8>(&mut output[to]))
                    }
                    _ => unreachable!("the type has been checked"),
                }
            };
        }
        by_type!(U8 U32 I16 I32 I64 BF16 F16 F32 F64)
    }

    fn zeros(&self, len: usize) -> Result<Self> {
        zeros(self.device(), self.dtype(), len)
    }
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

/// Orders this thread's kernels on `device` with those of other threads.
///
/// candle's usual stream is a different one on each thread. A `CudaDevice` made of it marks its entry
/// on the default stream, which CUDA orders with all of them.
pub(crate) fn order_with_other_threads(comm: &impl Communicator, device: &Device) -> Result<()> {
    let engine = comm.device().access().engine().filter(|_| device.is_cuda());
    engine.map_or(Ok(()), |engine| engine.enter().map(drop))
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::any::Any;

    use candle_core::CudaStorage;
    use candle_core::cuda::CudaStorageSlice as Slice;
    use ruccl_core::Comm;
    use ruccl_cuda::CudaDevice;

    use super::*;

    /// The same communicator, if its device is a GPU.
    pub(super) fn on_gpu(comm: &impl Communicator) -> Option<Comm<CudaDevice>> {
        let device = (comm.device() as &dyn Any).downcast_ref::<CudaDevice>()?;
        Some(Comm::new(device.clone(), comm.backend().clone()))
    }

    impl Lendable for CudaStorage {
        fn lend(
            comm: &impl Communicator,
            step: Step<'_>,
            (input, from): (&Self, Range<usize>),
            (output, to): (&mut Self, Range<usize>),
        ) -> Result<()> {
            let comm = &on_gpu(comm).expect("other communicators are given host tensors");
            macro_rules! by_type {
                ($($dtype:ident)*) => {
                    match (&input.slice, &mut output.slice) {
                        $((Slice::$dtype(input), Slice::$dtype(output)) => {
                            step.run(comm, &input.slice(from), &mut output.slice_mut(to))
                        })*
                        (Slice::F8E4M3(input), Slice::F8E4M3(output)) => {
                            // SAFETY: both types are one byte, of which every pattern is valid.
                            let bytes = unsafe {
                                input.transmute::<u8>(from.end).zip(output.transmute_mut::<u8>(to.end))
                            };
                            let (input, mut output) = bytes.expect("the ranges lie within");
                            step.run(comm, &input.slice(from), &mut output.slice_mut(to))
                        }
                        _ => unreachable!("the type has been checked"),
                    }
                };
            }
            by_type!(U8 U32 I16 I32 I64 BF16 F16 F32 F64)
        }

        /// `cuMemAlloc` refuses zero bytes.
        fn zeros(&self, len: usize) -> Result<Self> {
            zeros(self.device(), self.dtype(), len.max(1))
        }
    }
}
