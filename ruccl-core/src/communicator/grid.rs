//! Ranks arranged along named axes.

use std::collections::HashSet;
use std::fmt::Display;

use super::phases::Phases;
use crate::backend::{Backend, Summary};
use crate::observation::{Layout, Origin, Snapshot, observe};
use crate::{Buffer, Comm, Communicator, Error, ErrorKind, Placement, Result};

/// An arrangement of ranks along named axes, with this rank's group for each axis.
///
/// Ranks are numbered in row-major order, so they are consecutive along the last axis. A rank's
/// coordinate on an axis is its rank in that axis's group.
///
/// ```
/// use ruccl_core::{Communicator, Grid, ReduceOp, Result};
///
/// fn step(comm: &impl Communicator, gradient: &mut [f32], keys: &[f32]) -> Result<Vec<f32>> {
///     let grid = Grid::new(comm, &[("data", 2), ("context", 3), ("tensor", 2)])?;
///     grid.axis("tensor")?.all_reduce(gradient, ReduceOp::Sum)?;
///     grid.split_along(&["data", "context"])?.all_reduce(gradient, ReduceOp::Mean)?;
///
///     let next = grid.wrapping_neighbor("context", 1)?;
///     let previous = grid.wrapping_neighbor("context", -1)?;
///     let mut received = keys.to_vec();
///     comm.send_recv(keys, &mut received, next, previous, 0)?;
///     Ok(received)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Grid<C = Comm> {
    comm: C,
    axes: Vec<Axis>,
    /// This rank's group for each axis.
    pub(super) groups: Vec<C>,
}

#[derive(Clone, Debug)]
struct Axis {
    name: String,
    size: usize,
    /// The difference in rank between neighbours on this axis.
    stride: usize,
}

impl Axis {
    fn coordinate(&self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    /// Returns the rank that has `coordinate` on this axis, and the coordinates of `rank` on the
    /// others.
    fn moved(&self, rank: usize, coordinate: usize) -> usize {
        rank - self.coordinate(rank) * self.stride + coordinate * self.stride
    }
}

impl<C: Communicator> Grid<C> {
    /// Arranges the ranks of `comm` along `axes`, each a name and a size.
    ///
    /// The names must be distinct, and the product of the sizes must be the size of `comm`. Every
    /// rank must call this, with the same axes.
    #[track_caller]
    pub fn new(comm: &C, axes: &[(&str, usize)]) -> Result<Self> {
        let phases = Phases::new(comm.as_comm(), "Grid::new", None);
        let (names, sizes): (Vec<&str>, Vec<usize>) = axes.iter().copied().unzip();
        let text = format!("{axes:?}");
        phases.all_or_none(Ok(()))?;
        phases.agree(summary(&names, sizes.clone()), &text)?;

        check_distinct(&names)?;
        let ranks = comm.world_size();
        if sizes.into_iter().try_fold(1, usize::checked_mul) != Some(ranks) {
            return Err(invalid(format!("a grid of {text} does not have {ranks} ranks")));
        }
        Self::from_checked(comm, axes, phases)
    }

    /// Makes the groups of `axes`, which fit `comm` and are the same on every rank.
    pub(super) fn from_checked(
        comm: &C,
        axes: &[(&str, usize)],
        phases: Phases<'_>,
    ) -> Result<Self> {
        let mut stride = comm.world_size();
        let axes = Vec::from_iter(axes.iter().map(|&(name, size)| {
            stride /= size;
            Axis { name: name.to_owned(), size, stride }
        }));
        let groups = axes.iter().map(|axis| split(comm, &[axis], &phases));
        Ok(Self { comm: comm.clone(), groups: groups.collect::<Result<_>>()?, axes })
    }

    /// The communicator that the grid was made from.
    pub fn communicator(&self) -> &C {
        &self.comm
    }

    /// The names of the axes, in order.
    pub fn axis_names(&self) -> impl Iterator<Item = &str> {
        self.axes.iter().map(|axis| &*axis.name)
    }

    /// Returns the group of the ranks that differ from this one only on the axis `name`. Reports
    /// call the group by that name.
    pub fn axis(&self, name: &str) -> Result<&C> {
        Ok(&self.groups[self.position(name)?])
    }

    /// Makes a group of the ranks that differ from this one only on the axes `names`.
    ///
    /// The group's ranks are in row-major order of `names`. Reports join the names, as in
    /// `data+context`. Like [`split`](Communicator::split), this is a collective: every rank of the
    /// grid must call it, with the same list.
    #[track_caller]
    pub fn split_along(&self, names: &[&str]) -> Result<C> {
        let phases = Phases::new(self.comm.as_comm(), "split_along", None);
        let axes = check_distinct(names)
            .and_then(|()| names.iter().map(|name| Ok(&self.axes[self.position(name)?])).collect());
        let axes: Vec<&Axis> = phases.all_or_none(axes)?;
        // Ranks may have called this on different grids of one group.
        let layout = axes.iter().flat_map(|axis| [axis.size, axis.stride]).collect();
        phases.agree(summary(names, layout), &format!("{names:?}"))?;
        split(&self.comm, &axes, &phases)
    }

    /// Like [`Communicator::observe`], with one [`Placement`] for each axis.
    ///
    /// If several axes shard the same dimension, the earlier axis splits it first, and later axes
    /// split those pieces. For another order, observe on a group from
    /// [`split_along`](Self::split_along).
    #[track_caller]
    pub fn observe<B: Buffer<C::Device> + ?Sized>(
        &self,
        name: impl Display,
        buffer: &B,
        placements: impl Layout<Self>,
    ) -> Result<()> {
        self.observe_together([(name, buffer, placements)])
    }

    /// Like [`Communicator::observe_together`], with one [`Placement`] for each axis.
    #[track_caller]
    pub fn observe_together<'a, B: Buffer<C::Device> + ?Sized + 'a>(
        &self,
        values: impl IntoIterator<Item = (impl Display, &'a B, impl Layout<Self>)>,
    ) -> Result<()> {
        observe(self, Origin::Program, values, |buffer| {
            Snapshot::of_buffer(self.comm.device(), buffer)
        })
    }

    /// This rank's coordinate on each axis.
    pub fn coordinates(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.coordinate(self.comm.rank())).collect()
    }

    /// The rank at `coordinates`, in the communicator that the grid was made from.
    pub fn rank_at(&self, coordinates: &[usize]) -> Result<usize> {
        let pairs = || self.axes.iter().zip(coordinates);
        if coordinates.len() != self.axes.len() || pairs().any(|(axis, &at)| at >= axis.size) {
            let sizes: Vec<usize> = self.axes.iter().map(|axis| axis.size).collect();
            let problem = format!("{coordinates:?} is not a place in a grid of {sizes:?}");
            return Err(Error::new(ErrorKind::OutOfBounds, problem));
        }
        Ok(pairs().map(|(axis, at)| at * axis.stride).sum())
    }

    /// Returns the rank that is `steps` further along `axis`, or `None` if that is beyond the edge.
    ///
    /// The result is a rank of the communicator that the grid was made from, not of the axis's
    /// group.
    pub fn neighbor(&self, axis: &str, steps: isize) -> Result<Option<usize>> {
        let (axis, rank) = (&self.axes[self.position(axis)?], self.comm.rank());
        let coordinate = axis.coordinate(rank).checked_add_signed(steps);
        Ok(coordinate.filter(|&at| at < axis.size).map(|at| axis.moved(rank, at)))
    }

    /// Like [`neighbor`](Self::neighbor), but wraps around at the ends of the axis.
    pub fn wrapping_neighbor(&self, axis: &str, steps: isize) -> Result<usize> {
        let (axis, rank) = (&self.axes[self.position(axis)?], self.comm.rank());
        let steps = steps.rem_euclid(axis.size.cast_signed()).cast_unsigned();
        Ok(axis.moved(rank, (axis.coordinate(rank) + steps) % axis.size))
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.axes.iter().position(|axis| axis.name == name).ok_or_else(|| {
            let names = Vec::from_iter(self.axis_names());
            invalid(format!("the grid has no axis {name:?}, only {names:?}"))
        })
    }
}

impl<C: Communicator> Layout<Grid<C>> for &[Placement] {
    fn backend(grid: &Grid<C>) -> &dyn Backend {
        &**grid.comm.backend()
    }

    fn axes(&self, grid: &Grid<C>) -> Result<Vec<(Placement, usize)>> {
        let sizes = grid.groups.iter().map(C::world_size);
        if sizes.len() == self.len() {
            return Ok(self.iter().copied().zip(sizes).collect());
        }
        let problem = format!("the grid has {} axes, but the placements are {self:?}", sizes.len());
        Err(invalid(problem))
    }
}

impl<C: Communicator, const N: usize> Layout<Grid<C>> for [Placement; N] {
    fn backend(grid: &Grid<C>) -> &dyn Backend {
        <&[Placement]>::backend(grid)
    }

    fn axes(&self, grid: &Grid<C>) -> Result<Vec<(Placement, usize)>> {
        self.as_slice().axes(grid)
    }
}

fn split<C: Communicator>(comm: &C, axes: &[&Axis], phases: &Phases<'_>) -> Result<C> {
    let rank = comm.rank();
    let color = axes.iter().fold(rank, |rank, axis| axis.moved(rank, 0));
    let key = axes.iter().fold(0, |key, axis| key * axis.size + axis.coordinate(rank));
    let names: Vec<&str> = axes.iter().map(|axis| &*axis.name).collect();
    Ok(comm.with_backend(phases.on_host().split(color, key)?).with_name(names.join("+")))
}

fn summary(names: &[&str], shape: Vec<usize>) -> Summary {
    Summary::default().with("operation", names).with("shape", shape)
}

fn check_distinct(names: &[&str]) -> Result<()> {
    let mut seen = HashSet::new();
    let repeated = names.iter().find(|&name| !seen.insert(name));
    repeated.map_or(Ok(()), |name| Err(invalid(format!("the axis {name:?} is listed twice"))))
}

fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, problem)
}
