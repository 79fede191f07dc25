//! Observing values on a group or a grid.

use std::panic::Location;

use super::{Observation, Origin, Placement, Snapshot};
use crate::Result;
use crate::backend::Backend;

/// How a value is divided among the ranks of `G`: a [`Placement`] for a communicator, or one
/// placement per axis for a [`Grid`](crate::Grid).
pub trait Layout<G> {
    /// This rank's back end for the whole of `group`.
    fn backend(group: &G) -> &dyn Backend;

    /// The placement and the size of each axis of `group`. Ranks are in row-major order.
    fn axes(&self, group: &G) -> Result<Vec<(Placement, usize)>>;

    /// The number of ranks that the layout accounts for. It exceeds the size of `group` if other
    /// ranks are known to hold no part of the value, such as other stages of a pipeline. See
    /// [`Origin::Library`].
    fn known_ranks(group: &G) -> usize {
        Self::backend(group).members().len()
    }
}

/// Observes `values` together, each with its name and layout. Outside a comparison, the values are
/// not read.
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
