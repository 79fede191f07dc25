//! Reductions that MPI does itself, in whatever order it likes.

use ruccl_core::backend::{Call, Shares};
use ruccl_core::{Collective, CollectiveAlgorithm, CollectiveStats, ElementType, ReduceOp, Result};

use crate::context::Context;
use crate::group::Group;
use crate::raw::{Operator, RawComm, Reduction};
use crate::span::{Scratch, Span};

/// The most bytes in one of MPI's calls. It keeps counts far below 2^31, and bounds the scratch.
const PIECE: usize = 4 << 20;

/// A call that MPI will reduce.
pub(crate) struct Native<'a> {
    comm: &'a RawComm,
    call: &'a Call<'a>,
    collective: Collective,
    operator: Operator,
}

impl<'a> Native<'a> {
    /// The choice depends only on what the ranks of a call agree on.
    #[inline]
    pub(crate) fn choose(group: &'a Group, call: &'a Call<'a>) -> Option<Self> {
        let comm = group.native.as_ref().filter(|_| !group.plans.depend_on_placement())?;
        let collective = call.form.collective()?;
        let operator = Operator::new(call.element, call.form.op?)?;
        Some(Self { comm, call, collective, operator })
    }

    /// # Safety
    ///
    /// The ranks have compared their calls and agree, and it is this call's turn in the group's order.
    pub(crate) async unsafe fn perform(
        &self,
        context: &Context<'_>,
        [input, output]: [Span; 2],
    ) -> Result<CollectiveStats> {
        let (rank, ranks) = (context.group.rank, context.group.size());
        let parts = match self.collective {
            Collective::Reduce { root } => vec![(Reduction::To(root), input, output)],
            Collective::Scan => vec![(Reduction::Scan, input, output)],
            // `MPI_Reduce_scatter` takes the input whole, which its counts may not reach.
            Collective::ReduceScatter => {
                let size = self.call.element.size();
                let sizes = match &self.call.form.shares {
                    Shares::Counts(counts) => counts.iter().map(|count| count * size).collect(),
                    _ => vec![self.call.len * size; ranks],
                };
                let result = |root| if root == rank { output } else { output.part(0..0) };
                let shares = input.split(&sizes).into_iter().enumerate();
                shares.map(|(root, share)| (Reduction::To(root), share, result(root))).collect()
            }
            _ => vec![(Reduction::All, input, output)],
        };
        let peers: Vec<usize> = context.group.peers().collect();
        let mut scratch = Scratch::default();
        let bytes = if self.call.in_place { output.len().min(PIECE) } else { 0 };
        // SAFETY: the scratch lives to the end of the function, and `complete` leaves no request.
        let temporary = unsafe { scratch.span(bytes) }.ok_or_else(|| context.no_room(bytes))?;

        for (reduction, input, output) in parts {
            for piece in 0..input.len().div_ceil(PIECE) {
                let (input, output) = (input.window(piece, PIECE), output.window(piece, PIECE));
                // `MPI_IN_PLACE` must be given by all ranks or none, and ruccl lets them differ.
                let result =
                    if self.call.in_place { temporary.part(0..output.len()) } else { output };
                // SAFETY: the ranks agree on the call, make it in its turn, and cut the same pieces.
                let request =
                    unsafe { self.comm.reduce(reduction, self.operator, (input, result)) };
                context.complete(vec![request], &peers, Ok(())).await?;
                output.copy_from(result);
            }
        }
        if self.call.form.op == Some(ReduceOp::Mean) {
            let terms = if self.collective == Collective::Scan { rank + 1 } else { ranks };
            divide(output, self.call.element, terms);
        }
        let mut stats = CollectiveStats::default();
        stats.algorithm = CollectiveAlgorithm::Native;
        Ok(stats)
    }
}

/// `sums` holds `f32` or `f64`.
fn divide(sums: Span, element: ElementType, terms: usize) {
    fn each<T: std::ops::DivAssign + Copy>(sums: Span, terms: T) {
        let (address, len) = (sums.address().cast::<T>(), sums.len() / size_of::<T>());
        // SAFETY: the span is the call's output, so it holds aligned elements and is writable.
        let sums = unsafe { std::slice::from_raw_parts_mut(address, len) };
        sums.iter_mut().for_each(|sum| *sum /= terms);
    }
    match element {
        ElementType::F32 => each(sums, terms as f32),
        _ => each(sums, terms as f64),
    }
}
