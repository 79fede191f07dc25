//! The gradient of each collective.
//!
//! A framework's order in a backward pass depends on how each rank wrote its loss. So a backward call
//! has the number of its forward call among its terms, and matches only the gradient of that very call.

use ruccl_core::backend::{Backend, Description};
use ruccl_core::{Communicator, Error, ErrorKind, InProcessDevice, ReduceOp, Result};

use crate::call::verifies_replicas;
use crate::cut::Cut;
use crate::exchange::{Exchange, Kind};
use crate::operation::describe;
use crate::{Backward, Framework, Loss, Operand, Operation, TensorCall};

impl<F: Framework, D: InProcessDevice> TensorCall<F, D> {
    /// The backward pass of one `operand`. `forward` tells it from those of all other calls and operands.
    pub(crate) fn backward(
        &self,
        operand: &Operand<'_, F>,
        forward: (u64, usize),
    ) -> Backward<F::Tensor> {
        let description =
            describe::<F>(std::slice::from_ref(operand)).with("forward call", forward);
        let (mut call, operation) = (self.on(self.comm.clone()), operand.0.clone());
        call.method = operation.names()[1];
        Box::new(move |of_output| {
            let _held = F::BACKWARD_LOCK.map(|lock| HeldLock::new(&**call.comm.backend(), lock));
            let total = call.adjoint(&operation, of_output, description.clone())?;
            match operation.op() {
                Some(ReduceOp::Mean) => F::scale(&total, 1.0 / call.comm.world_size() as f64),
                _ => Ok(total),
            }
        })
    }

    /// The gradient of the input of `operation`, with a mean taken for a sum.
    fn adjoint(
        &self,
        operation: &Operation,
        of_output: &F::Tensor,
        description: Description,
    ) -> Result<F::Tensor> {
        let (op, loss) = (ReduceOp::Sum, Loss::PerRank);
        let adjoint = match operation.clone() {
            _ if !matches!(operation.op(), None | Some(ReduceOp::Sum | ReduceOp::Mean)) => {
                return Err(self.no_gradient(operation));
            }
            Operation::Broadcast { .. } => return Err(self.no_gradient(operation)),
            Operation::AllReduce { loss: Loss::Replicated, .. } => {
                return self.verify(of_output, description).map(|()| of_output.clone());
            }
            Operation::AllGather { dim, counts, loss: Loss::Replicated } => {
                self.verify(of_output, description)?;
                return self.own_share(of_output, dim, counts);
            }
            Operation::AllReduce { .. } | Operation::FanOut => Operation::AllReduce { op, loss },
            Operation::Shard { dim } => Operation::AllGather { dim, counts: None, loss },
            Operation::AllGather { dim, counts, .. } => {
                Operation::ReduceScatter { dim, counts, op }
            }
            Operation::ReduceScatter { dim, counts, .. } => {
                Operation::AllGather { dim, counts, loss }
            }
            Operation::AllToAll { split_dim, join_dim } => {
                Operation::AllToAll { split_dim: join_dim, join_dim: split_dim }
            }
            Operation::AllToAllV { dim, send_counts, recv_counts } => {
                Operation::AllToAllV { dim, send_counts: recv_counts, recv_counts: send_counts }
            }
        };
        Ok(self.run_described(&[(adjoint, of_output)], description).map_err(explain)?.remove(0))
    }

    /// If replicas are verified, checks that every rank has the same gradient.
    fn verify(&self, of_output: &F::Tensor, description: Description) -> Result<()> {
        if !verifies_replicas(&self.comm) {
            return Ok(());
        }
        let comm = self.attributed().with_description(description);
        comm.barrier().map_err(explain)?;
        let hint = "\n  hint: `Loss::Replicated` needs the same gradient on every rank; \
                    is a later `fan_out` missing, or is the loss `PerRank`?";
        Self::check_bits(&comm, of_output, hint)
    }

    fn own_share(
        &self,
        whole: &F::Tensor,
        dim: usize,
        counts: Option<Vec<usize>>,
    ) -> Result<F::Tensor> {
        let (comm, tensor) = (&self.comm, F::tensor_type(whole));
        let (rank, ranks) = (comm.rank(), comm.world_size());
        let cut = Cut { element: tensor.element()?, dims: &tensor.dims, dim, ranks };
        let counts = counts.map_or_else(|| cut.evenly("all_gather_v"), Ok)?;
        let exchange =
            Exchange::new(vec![cut.part(Kind::Keep(rank), &counts, (cut, &[counts[rank]]))?])?;
        let share = Self::keep(comm, &exchange, whole, rank)?;
        F::tensor(comm, &F::device(whole), share, &exchange.output_dims[0], None)
    }

    fn no_gradient(&self, operation: &Operation) -> Error {
        let (name, file, line) = (operation.name(), self.site.file(), self.site.line());
        let by = operation.op().map(|op| format!(" by {op}")).unwrap_or_default();
        let problem = format!("{name}{by} at {file}:{line} has no gradient; detach its input");
        Error::new(ErrorKind::Unsupported, problem)
    }
}

/// Tells a back end that the rank holds a lock, until this is dropped.
struct HeldLock<'a>(&'a dyn Backend);

impl<'a> HeldLock<'a> {
    fn new(backend: &'a dyn Backend, lock: &'static str) -> Self {
        backend.note_lock(Some(lock));
        Self(backend)
    }
}

impl Drop for HeldLock<'_> {
    fn drop(&mut self) {
        self.0.note_lock(None);
    }
}

fn explain(error: Error) -> Error {
    let hint =
        "\n  hint: backward must reach the same forward calls in the same order on every rank";
    if error.kind() == ErrorKind::Mismatch { error.with_notes(hint) } else { error }
}
