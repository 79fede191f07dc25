//! Sending a tensor to a rank that does not know its shape: a header goes first, then the elements.

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage as AnyStorage, Tensor};
use ruccl_core::{Communicator, Result};
use ruccl_tensor::{Caller, Step, Storage, recv_header, send_header};

use crate::storage::{
    Candle, DTYPES, make_lendable, order_with_other_threads, start_of, type_of, working_device,
};
use crate::to_candle_error;

/// Sends `tensor`, with its shape and type, and waits until `peer` has called [`recv`].
///
/// Gradients do not follow it: a pipeline sends them back as tensors of their own.
#[track_caller]
pub fn send(
    comm: &impl Communicator,
    tensor: &Tensor,
    peer: usize,
    tag: u32,
) -> candle_core::Result<()> {
    let comm = &Caller::new("send").on(comm);
    let lendable = send_header(comm, (peer, tag), &type_of(tensor), || make_lendable(comm, tensor));
    let (tensor, step) = (lendable.map_err(to_candle_error)?, Step::Send { peer, tag });
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        AnyStorage::Cpu(storage) => send_elements(comm, step, storage, layout),
        #[cfg(feature = "cuda")]
        AnyStorage::Cuda(storage) => send_elements(comm, step, storage, layout),
        _ => unreachable!("it has been copied to the host"),
    }
    .map_err(to_candle_error)
}

fn send_elements<S: Storage<Candle>>(
    comm: &impl Communicator,
    step: Step<'_>,
    input: &S,
    layout: &Layout,
) -> Result<()> {
    let elements = start_of(layout)..start_of(layout) + layout.shape().elem_count();
    S::lend(comm, step, (input, elements), (&mut input.new_zeros(0)?, 0..0))
}

/// Returns, on `device`, the next tensor that `peer` [`send`]s with this tag.
#[track_caller]
pub fn recv(
    comm: &impl Communicator,
    device: &Device,
    peer: usize,
    tag: u32,
) -> candle_core::Result<Tensor> {
    let comm = &Caller::new("recv").on(comm);
    let (dtype, dims) = recv_header(comm, (peer, tag), &DTYPES).map_err(to_candle_error)?;
    // `cuMemAlloc` refuses zero bytes, so an empty tensor is a view of one element.
    let len = dims.iter().product::<usize>();
    let tensor = Tensor::zeros(len.max(1), dtype, &working_device(comm, device))?;
    let tensor = tensor.narrow(0, 0, len)?.reshape(dims)?;
    // Nobody else has this storage yet, so its lock can be held while waiting.
    tensor.inplace_op1(&Fill(comm, Step::Recv { peer, tag }))?;
    let tensor = tensor.to_device(device)?;
    order_with_other_threads(comm, device).map_err(to_candle_error)?;
    Ok(tensor)
}

struct Fill<'a, C>(&'a C, Step<'a>);

impl<C: Communicator> Fill<'_, C> {
    fn fill<S: Storage<Candle>>(&self, output: &mut S, layout: &Layout) -> candle_core::Result<()> {
        let elements = 0..layout.shape().elem_count();
        let nothing = output.new_zeros(0).map_err(to_candle_error)?;
        S::lend(self.0, self.1, (&nothing, 0..0), (output, elements)).map_err(to_candle_error)
    }
}

impl<C: Communicator> InplaceOp1 for Fill<'_, C> {
    fn name(&self) -> &'static str {
        "recv"
    }

    fn cpu_fwd(&self, output: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        self.fill(output, layout)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        output: &mut candle_core::CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<()> {
        self.fill(output, layout)
    }
}
