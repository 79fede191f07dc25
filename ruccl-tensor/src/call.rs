//! One call of a collective on a tensor, from the ranks' agreement to its gradient.

use ruccl_core::backend::Site;
use ruccl_core::{Communicator, Error, ErrorKind, ReduceOp, Result};

use crate::agreement::{Terms, agree, agree_on_root};
use crate::exchange::Exchange;
use crate::{Caller, Loss, Operation, Step, Storage, TensorType};

/// A call that every rank has agreed to.
#[derive(Debug)]
pub struct TensorCall<C> {
    comm: C,
    /// The handle for the forward call.
    attributed: C,
    operation: Operation,
    exchange: Exchange,
    /// The number of elements in the input.
    len: usize,
    /// With the id that the ranks gave the call.
    terms: Terms,
}

/// How the gradient of a call's input follows from that of its output.
#[derive(Debug)]
pub struct Gradient<C> {
    /// If the output's gradient is to be verified, the handle for an [`Operation::CheckReplicated`] on it.
    pub check: Option<C>,
    /// What to make of the output's gradient.
    pub source: GradientSource<C>,
    /// What to divide that by, if anything.
    pub divisor: Option<usize>,
}

/// What a [`Gradient`] is made from.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are arguments of the frameworks' `narrow`")]
pub enum GradientSource<C> {
    /// The whole of it.
    Whole,
    /// This rank's share of it.
    Share { dim: usize, start: usize, len: usize },
    /// This operation on it, on this handle, which reports attribute to the forward call's line.
    Collective(C, Operation),
}

impl<C> Gradient<C> {
    /// Adds its probable cause to the `error` of the [`check`](Self::check).
    pub fn explain(error: Error) -> Error {
        let hint = "\n  hint: `Loss::Replicated` needs the same gradient on every rank; \
                    is a later `fan_out` missing, or is the loss `PerRank`?";
        explain_mismatch(error, hint)
    }
}

/// Whether calls on `comm` verify what they assume about replicas.
pub fn verifies_replicas(comm: &impl Communicator) -> bool {
    comm.world_size() > 1 && comm.backend().verifies_replicas()
}

fn explain_mismatch(error: Error, hint: &str) -> Error {
    if error.kind() == ErrorKind::Mismatch { error.with_notes(hint) } else { error }
}

impl<C: Communicator> TensorCall<C> {
    /// Returns the call and what `prepare` made, such as a contiguous copy of the tensor. If any rank
    /// has bad arguments or other ones, or fails to prepare, it fails on all.
    pub fn agree<T>(
        comm: &C,
        (operation, site): (Operation, Site),
        tensor: &TensorType,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let mut terms = operation.terms(tensor, site);
        let attributed = terms.caller.on(comm);
        let for_agreeing = match operation {
            Operation::Broadcast { root } => agree_on_root(&attributed, root)?,
            _ => attributed.clone(),
        };
        let exchange = operation.exchange(tensor, comm.rank(), comm.world_size());
        let prepared = exchange.and_then(|exchange| Ok((exchange, prepare()?)));
        let ((exchange, prepared), id) = agree((comm, &for_agreeing), &terms, prepared)?;
        terms.forward = Some(id);
        let len = tensor.dims.iter().product();
        Ok((Self { comm: comm.clone(), attributed, operation, exchange, len, terms }, prepared))
    }

    /// The name of its function.
    pub fn method(&self) -> &'static str {
        self.terms.caller.method
    }

    /// Where the user called it.
    pub fn site(&self) -> Site {
        self.terms.caller.site
    }

    /// The dimensions of its output.
    pub fn output_dims(&self) -> &[usize] {
        &self.exchange.output_dims
    }

    /// Runs it on the tensor that is contiguous in `input` from `start` on, and returns the output.
    pub fn run<A, S: Storage<A>>(&self, input: &S, start: usize) -> Result<S> {
        let claim = match self.operation {
            Operation::CheckReplicated => Some(""),
            Operation::FanOut | Operation::Shard { .. } if verifies_replicas(&self.comm) => {
                Some("\n  hint: this call needs a tensor that is the same on every rank")
            }
            _ => None,
        };
        if let Some(hint) = claim {
            let (elements, nothing) = (start..start + self.len, &mut input.new_zeros(0)?);
            S::lend(&self.attributed, Step::CheckReplicated, (input, elements), (nothing, 0..0))
                .map_err(|error| explain_mismatch(error, hint))?;
        }
        self.exchange.run(&self.attributed, input, start)
    }

    /// Its gradient. If that is a collective, every rank has reached it when this returns.
    pub fn gradient(&self) -> Result<Gradient<C>> {
        let divisor = match self.operation.op() {
            None | Some(ReduceOp::Sum) => None,
            Some(ReduceOp::Mean) => Some(self.comm.world_size()),
            Some(_) => return Err(self.no_gradient()),
        };
        let local = |source| {
            let check = verifies_replicas(&self.comm).then(|| self.join_backward()).transpose()?;
            Ok(Gradient { check, source, divisor })
        };
        let (op, loss) = (ReduceOp::Sum, Loss::PerRank);
        let adjoint = match self.operation.clone() {
            Operation::Broadcast { .. } => return Err(self.no_gradient()),
            Operation::CheckReplicated => {
                return Ok(Gradient { check: None, source: GradientSource::Whole, divisor });
            }
            Operation::AllReduce { loss: Loss::Replicated, .. } => {
                return local(GradientSource::Whole);
            }
            Operation::AllGather { dim, counts, loss: Loss::Replicated } => {
                let (rank, ranks) = (self.comm.rank(), self.comm.world_size());
                let counts = counts.unwrap_or_else(|| vec![self.output_dims()[dim] / ranks; ranks]);
                let (start, len) = (counts[..rank].iter().sum(), counts[rank]);
                return local(GradientSource::Share { dim, start, len });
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
        Ok(Gradient {
            check: None,
            source: GradientSource::Collective(self.join_backward()?, adjoint),
            divisor,
        })
    }

    /// Waits until every rank has reached the gradient of this very call, and returns the handle to
    /// compute it on. A framework's order depends on how each rank wrote its loss.
    fn join_backward(&self) -> Result<C> {
        let attributed =
            Caller { method: self.operation.names()[1], site: self.site() }.on(&self.comm);
        agree((&self.comm, &attributed), &self.terms, Ok(())).map_err(|error| {
            match error.kind() {
                ErrorKind::Mismatch => error.context(
                    "backward must reach the same forward calls in the same order on every rank",
                ),
                _ => error,
            }
        })?;
        Ok(attributed)
    }

    fn no_gradient(&self) -> Error {
        let problem = format!("{} has no gradient; detach its input", self.terms.text(&self.comm));
        Error::new(ErrorKind::Unsupported, problem)
    }
}
