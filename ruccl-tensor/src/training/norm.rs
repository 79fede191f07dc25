//! The norm of tensors that are spread over ranks.

use ruccl_core::{
    Communicator, Error, ErrorKind, Grid, InProcessDevice, Placement, ReduceOp, Result,
};

use super::reduction::observe_number;
use super::{Arithmetic, Model};
use crate::TensorCall;
use crate::step::Refused;

/// The Euclidean norm of all `tensors` together, as one rank would compute it. Every rank of `grid` gets it.
///
/// Each tensor has a placement for each axis, and a replica counts once. On an axis whose ranks have different
/// tensors, as a pipeline's do, give any [`Placement::Shard`]. [`Placement::Partial`] is refused.
#[track_caller]
pub fn global_norm<'a, F: Arithmetic>(
    grid: &Grid<impl Communicator>,
    tensors: impl IntoIterator<Item = (&'a F::Tensor, impl AsRef<[Placement]>)>,
) -> Result<f64> {
    let coordinates = grid.coordinates();
    let square = |(tensor, placements): (&F::Tensor, &[Placement])| {
        if placements.len() != coordinates.len() || placements.contains(&Placement::Partial) {
            let axes = coordinates.len();
            let problem =
                format!("{placements:?} is not {axes} placements that are `Replicated` or `Shard`");
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
        let mut axes = placements.iter().zip(&coordinates);
        let is_copy = axes.any(|(&placement, &at)| placement == Placement::Replicated && at > 0);
        if is_copy { Ok(0.0) } else { F::sum_of_squares(tensor) }
    };
    let own = tensors.into_iter().map(|(tensor, it)| square((tensor, it.as_ref()))).sum();
    root_of_sum(&TensorCall::<F, _>::new(grid.communicator(), "global_norm"), own)
}

impl<F: Arithmetic, D: InProcessDevice> Model<F, D> {
    /// The norm of the whole model's gradient, given this rank's piece for each entry. It is observed as `gradient_norm`.
    #[track_caller]
    pub fn gradient_norm(
        &self,
        call: &TensorCall<F, D>,
        gradients: &[Option<F::Tensor>],
    ) -> Result<f64> {
        let counted =
            self.entries.iter().zip(gradients).filter(|(entry, _)| self.is_first_holder(entry));
        let own =
            counted.filter_map(|(_, gradient)| gradient.as_ref()).map(F::sum_of_squares).sum();
        let norm = root_of_sum(&call.on(self.groups.all.with_label("gradient norm")), own)?;
        observe_number(&self.groups.all, "gradient_norm", norm).map(|()| norm)
    }
}

fn root_of_sum<F: Arithmetic>(
    call: &TensorCall<F, impl InProcessDevice>,
    own: Result<f64>,
) -> Result<f64> {
    let comm = call.attributed();
    let mut sum = own.map_err(|error| Refused(error).meet(&comm))?;
    comm.all_reduce(&mut sum, ReduceOp::Sum).map(|_| sum.sqrt())
}
