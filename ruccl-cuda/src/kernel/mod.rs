//! Loading and launching the kernels of `kernels/fold.cu`.

mod table;

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, PushKernelArg};
use cudarc::nvrtc::Ptx;
use ruccl_core::{ElementType, Error, ErrorKind, ReduceOp, Result};

use crate::CudaMemory;
use crate::driver::{StreamExt, in_context};
pub(crate) use table::{PACK, TransferTable};

const PTX: &str = include_str!("../../kernels/fold.ptx");

/// The words of a table that fit in a launch's 4 KiB of parameters.
const WORDS_BY_VALUE: usize = 500;

/// The longest copy from ordinary host memory that CUDA promises not to wait for.
const ASYNCHRONOUS_UPLOAD: usize = 64 << 10;

/// The kernels, loaded into one context.
pub(crate) struct CudaKernels(HashMap<(ElementType, ReduceOp), CudaKernel>);

/// Runs transfers of one element type under one operator.
pub(crate) struct CudaKernel {
    name: String,
    function: CudaFunction,
}

impl CudaKernels {
    /// Loads every kernel now, since a load in the middle of a call could wait for the whole GPU.
    pub(crate) fn load(context: &Arc<CudaContext>) -> Result<Self> {
        in_context(context, "load ruccl's kernels", || {
            let module = context.load_module(Ptx::from_src(PTX))?;
            let mut kernels = HashMap::new();
            for &element in ElementType::ALL {
                for &op in ReduceOp::ALL {
                    let name = kernel_name(element, op);
                    let function = module.load_function(&name)?;
                    kernels.insert((element, op), CudaKernel { name, function });
                }
            }
            Ok(Self(kernels))
        })
    }

    pub(crate) fn get(&self, element: ElementType, op: ReduceOp) -> Result<&CudaKernel> {
        self.0.get(&(element, op)).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, format!("there is no kernel for {op} of {element}"))
        })
    }
}

/// The kernel for a type and operator. If the type lacks the operator, the job only copies, so any
/// kernel for that element size will do.
fn kernel_name(element: ElementType, op: ReduceOp) -> String {
    let bits = 8 * element.size();
    match op {
        _ if op.check(element).is_err() => format!("or_u{bits}"),
        ReduceOp::BitAnd => format!("and_u{bits}"),
        ReduceOp::BitOr => format!("or_u{bits}"),
        ReduceOp::BitXor => format!("xor_u{bits}"),
        ReduceOp::Sum | ReduceOp::Product if !element.is_float() => format!("{op}_u{bits}"),
        _ => format!("{op}_{element}"),
    }
}

impl CudaKernel {
    /// Queues one launch for all of the table's transfers, if it has any.
    ///
    /// # Safety
    ///
    /// In the order of `stream`, this GPU may use every range in the table, and no transfer writes
    /// what another, or anything else, reads or writes.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Arc<CudaStream>,
        table: &TransferTable,
    ) -> Result<()> {
        let Some(shape) = table.launch_shape() else { return Ok(()) };
        let (words, transfers) = table.encode()?;
        let mut by_value = [0u64; WORDS_BY_VALUE];
        let spilled = match by_value.get_mut(..words.len()) {
            Some(room) => {
                room.copy_from_slice(&words);
                None
            }
            None => Some(spill(stream, bytemuck::cast_slice(&words))?),
        };
        let spilled_at = spilled.as_ref().map_or(Ok(0), CudaMemory::address)?;
        in_context(stream.context(), format_args!("launch {}", self.name), || {
            let mut launch = stream.launch_builder(&self.function);
            launch.arg(&by_value).arg(&spilled_at).arg(&transfers);
            // SAFETY: these are the parameters that fold.cu declares, and the caller has made the
            // table's ranges usable in the order of this stream.
            unsafe { launch.launch(shape) }.map(drop)
        })
    }
}

/// Puts a table in device memory, without making the host wait.
fn spill(stream: &Arc<CudaStream>, bytes: &[u8]) -> Result<CudaMemory> {
    let memory = CudaMemory::uninitialised(stream, bytes.len())?;
    let addresses = (memory.address()?..).step_by(ASYNCHRONOUS_UPLOAD);
    for (piece, to) in bytes.chunks(ASYNCHRONOUS_UPLOAD).zip(addresses) {
        // SAFETY: the piece is not pinned, so it is read before this returns, and `memory` was just
        // allocated on this stream.
        unsafe { stream.upload(to, piece.as_ptr(), piece.len()) }?;
    }
    Ok(memory)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_ptx_has_exactly_the_kernels_that_are_asked_for() {
        let shipped: BTreeSet<String> = PTX
            .lines()
            .filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('))
            .map(String::from)
            .collect();
        let for_element = |&element| ReduceOp::ALL.iter().map(move |&op| kernel_name(element, op));
        assert_eq!(shipped, ElementType::ALL.iter().flat_map(for_element).collect());
    }
}
