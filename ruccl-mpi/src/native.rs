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
        let operator =
            call.form.op.and_then(|op| Operator::new(op.folded_type(call.element), op))?;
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
        // A mean sums inputs that are divided by this power of two, so that the sum cannot overflow.
        let scale = (self.call.form.op == Some(ReduceOp::Mean)).then(|| ranks.next_power_of_two());
        let bytes = match scale {
            Some(_) => input.len().min(PIECE),
            None if self.call.in_place => output.len().min(PIECE),
            None => 0,
        };
        // SAFETY: the scratch lives to the end of the function, and `complete` leaves no request.
        let temporary = unsafe { scratch.span(bytes) }.ok_or_else(|| context.no_room(bytes))?;

        for (reduction, input, output) in parts {
            for piece in 0..input.len().div_ceil(PIECE) {
                let (input, output) = (input.window(piece, PIECE), output.window(piece, PIECE));
                // `MPI_IN_PLACE` must be given by all ranks or none, and ruccl lets them differ.
                let (input, result) = match scale {
                    Some(scale) => {
                        let scaled = temporary.part(0..input.len());
                        divide(self.call.element.basic(), input, scaled, scale as f64);
                        (scaled, output)
                    }
                    None if self.call.in_place => (input, temporary.part(0..output.len())),
                    None => (input, output),
                };
                // SAFETY: the ranks agree on the call, make it in its turn, and cut the same pieces.
                let request =
                    unsafe { self.comm.reduce(reduction, self.operator, (input, result)) };
                context.complete(vec![request], &peers, Ok(())).await?;
                output.copy_from(result);
            }
        }
        if let Some(scale) = scale {
            let terms = if self.collective == Collective::Scan { rank + 1 } else { ranks };
            divide(self.call.element.basic(), output, output, terms as f64 / scale as f64);
        }
        let mut stats = CollectiveStats::default();
        stats.algorithm = CollectiveAlgorithm::Native;
        Ok(stats)
    }
}

/// Writes each element of `from`, divided, to `to`. They are the same or apart, and hold `f32` or `f64`.
fn divide(element: ElementType, from: Span, to: Span, divisor: f64) {
    fn each<T: std::ops::Div<Output = T> + Copy>(from: Span, to: Span, divisor: T) {
        let len = from.len().min(to.len()) / size_of::<T>();
        let (from, to) = (from.address().cast::<T>(), to.address().cast::<T>());
        // SAFETY: `to` is an output or scratch, so it is writable and holds aligned elements.
        let quotients = unsafe { std::slice::from_raw_parts_mut(to, len) };
        if from == to {
            quotients.iter_mut().for_each(|element| *element = *element / divisor);
        } else {
            // SAFETY: `from` is an input, which holds aligned elements, and is apart from `to`.
            let elements = unsafe { std::slice::from_raw_parts(from, len) };
            quotients.iter_mut().zip(elements).for_each(|(to, &from)| *to = from / divisor);
        }
    }
    match element {
        ElementType::F32 => each(from, to, divisor as f32),
        _ => each(from, to, divisor),
    }
}
