//! Observing values on a group or a grid.

use std::panic::Location;

use super::{Observation, Origin, Placement, Snapshot};
use crate::Result;
use crate::backend::Backend;

/// How a value lies on `G`. For a communicator that is a [`Placement`], and for a [`Grid`](crate::Grid) a list with one
/// for each axis.
pub trait Layout<G> {
    /// This rank's connection to all of `group`.
    fn backend(group: &G) -> &dyn Backend;

    /// The placement and the size of each axis of `group`. Ranks are in row-major order.
    fn axes(&self, group: &G) -> Result<Vec<(Placement, usize)>>;

    /// How many ranks the layout accounts for. That is more than `group` has if the others are known to hold
    /// nothing of the value, as other stages of a pipeline do. See [`Origin::Library`].
    fn known_ranks(group: &G) -> usize {
        Self::backend(group).members().len()
    }
}

/// Observes `values` together, each with its name and layout. Outside a comparison it does not look at them.
#[track_caller]
pub fn observe<G, L: Layout<G>, T>(
    group: &G,
    origin: Origin,
    values: impl IntoIterator<Item = (impl ToString, T, L)>,
    snapshot: impl Fn(T) -> Result<Snapshot>,
) -> Result<()> {
    let (backend, site) = (L::backend(group), Location::caller());
    let Some(observer) = backend.observer() else { return Ok(()) };
    let together = values.into_iter().map(|(name, value, layout)| {
        let name = name.to_string();
        let parts = layout.axes(group).and_then(|axes| Ok((axes, snapshot(value)?)));
        let (axes, piece) = parts.map_err(|error| {
            error.context(format!("cannot observe {name:?} at {}:{}", site.file(), site.line()))
        })?;
        Ok(Observation { name, piece, axes, known_ranks: L::known_ranks(group), origin, site })
    });
    observer.take(backend.rank(), backend.members(), together.collect::<Result<_>>()?)
}
