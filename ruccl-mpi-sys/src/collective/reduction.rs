//! Reductions. The checker folds the types and operators that ruccl has. For the others, a rank
//! gathers the operands and folds them itself.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use super::{Collective, Exchange, Route};
use crate::argument::Arg;
use crate::datatype::Items;
use crate::memory::{Buffer, Span};
use crate::operator::Operator;
use crate::request::Request;
use crate::sys::{MPI_Datatype, MPI_Op};
use crate::wire::{Bytes, list};
use crate::{Result, invalid};

/// The arguments that every reduction has.
pub(crate) struct Operands {
    pub(crate) sendbuf: Arg<*const c_void>,
    pub(crate) recvbuf: Arg<*mut c_void>,
    pub(crate) datatype: Arg<MPI_Datatype>,
    pub(crate) op: Arg<MPI_Op>,
}

/// Who gets what.
pub(crate) enum Reduction {
    ToRoot(Arg<c_int>),
    ToAll,
    Scan,
    ExclusiveScan,
    /// Each rank of this group gets its count of the items.
    Scatter(Vec<usize>),
}

/// What is left to do with the operands that a rank has received.
pub(crate) struct Fold {
    operator: Operator,
    /// How many of them count.
    operands: usize,
    /// The bytes of the result that the rank keeps.
    kept: Range<usize>,
}

impl Fold {
    pub(crate) fn apply(self, mut received: Bytes, store: impl FnOnce(&[u8])) -> Result<()> {
        if !self.kept.is_empty() {
            received.truncate(self.operands * self.operator.items().bytes());
            store(&self.operator.reduce(received)?[self.kept]);
        }
        Ok(())
    }
}

impl Exchange {
    pub(crate) fn reduce_scatter(self, counts: Vec<usize>, given: Operands) -> Result<Request> {
        let count = counts.iter().sum();
        self.reduce(Reduction::Scatter(counts), count, given)
    }

    pub(crate) fn reduce(
        mut self,
        reduction: Reduction,
        count: usize,
        given: Operands,
    ) -> Result<Request> {
        let (rank, peers, is_inter) = (self.comm.rank, self.peers(), self.comm.is_inter());
        let root =
            if let Reduction::ToRoot(root) = reduction { Some(self.set_root(root)?) } else { None };
        if is_inter && matches!(reduction, Reduction::Scan | Reduction::ExclusiveScan) {
            return Err(invalid("an inter-communicator has no scans"));
        } else if root.is_some_and(|root| root.peer.is_none() && !root.is_here) {
            return self.start(Route::Pairwise, None);
        }
        let items = Items::new(count, given.datatype.committed()?)?;
        let operator = Operator::new(given.op, given.datatype.value(), items.clone())?;
        let (mut operands, mut kept) = (peers, 0..count);
        let mut arguments = items.to_string();
        let (folding, gathering) = match &reduction {
            Reduction::ToRoot(_) => (Some(Collective::Reduce), Collective::Gather),
            Reduction::ToAll => (Some(Collective::AllReduce), Collective::AllGather),
            Reduction::Scan => {
                operands = rank + 1;
                (Some(Collective::Scan), Collective::AllGather)
            }
            Reduction::ExclusiveScan => {
                (operands, kept.end) = (rank, if rank == 0 { 0 } else { count });
                (None, Collective::AllGather)
            }
            Reduction::Scatter(counts) => {
                kept.start = counts[..rank].iter().sum();
                kept.end = kept.start + counts[rank];
                arguments = format!("[{}] x {}", list(counts.iter()), items.datatype());
                self.terms.extend((!is_inter).then(|| ("counts", format!("{counts:?}"))));
                (Some(Collective::AllReduce), Collective::AllGather)
            }
        };
        self.arguments = Some(format!("{arguments}, {operator}"));
        self.terms.insert(0, ("operator", operator.to_string()));

        let (send, receive) = (Buffer::from(given.sendbuf), Buffer::from(given.recvbuf));
        let has_result = root.is_none_or(|root| root.is_here);
        let targets = root.map_or(0..peers, |root| root.peer.map_or(0..0, |peer| peer..peer + 1));
        if !targets.is_empty() {
            let own = send.span(0, items.clone())?;
            self.sends = targets.map(|peer| (peer, own.clone())).collect();
        }
        let route = match folding.zip(operator.arithmetic()).filter(|_| !is_inter) {
            Some((collective, arithmetic)) => {
                operands = 1;
                Route::Even(collective, Some(arithmetic))
            }
            None => Route::Even(gathering, None),
        };
        if !has_result {
            return self.start(route, None);
        }
        self.receives = (0..peers).map(|peer| (peer, Span::nowhere(items.clone()))).collect();
        let result = receive.span(0, Items::new(kept.len(), items.datatype().clone())?)?;
        let size = items.datatype().size;
        let fold = Fold { operator, operands, kept: kept.start * size..kept.end * size };
        self.start(route, Some((fold, result)))
    }
}
