//! Cartesian and distributed graph topologies. Ranks are never reordered.

use std::ffi::c_int;
use std::sync::Arc;

use crate::argument::Arg;
use crate::collective::{Exchange, Route};
use crate::communicator::Communicator;
use crate::datatype::Items;
use crate::entry::Entry;
use crate::memory::Span;
use crate::regroup::Regrouping;
use crate::sys::{MPI_ERR_DIMS, MPI_PROC_NULL};
use crate::wire::list;
use crate::{Error, Result, invalid};

#[derive(Clone, Debug)]
pub(crate) enum Topology {
    Cartesian(Grid),
    Graph(Edges),
}

/// Its last dimension has adjacent ranks.
#[derive(Clone, Debug)]
pub(crate) struct Grid(pub(crate) Vec<Dimension>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dimension {
    pub(crate) len: usize,
    pub(crate) is_periodic: bool,
}

/// A rank's sources, and then its destinations.
#[derive(Clone, Debug)]
pub(crate) struct Edges {
    pub(crate) ranks: [Vec<usize>; 2],
    pub(crate) weights: Option<[Vec<usize>; 2]>,
}

impl Topology {
    /// The sources and destinations of `rank`, with none beyond the edge of a grid.
    pub(crate) fn neighbours(&self, rank: usize) -> [Vec<Option<usize>>; 2] {
        match self {
            Self::Cartesian(grid) => {
                let pairs =
                    (0..grid.0.len()).flat_map(|axis| [-1, 1].map(|by| grid.shift(rank, axis, by)));
                let neighbours = Vec::from_iter(pairs);
                [neighbours.clone(), neighbours]
            }
            Self::Graph(edges) => {
                edges.ranks.clone().map(|ranks| ranks.into_iter().map(Some).collect())
            }
        }
    }

    /// Puts what comes from each source in the order in which it is sent. In a grid, what is sent
    /// downwards comes from above, which matters where both neighbours are one rank.
    pub(crate) fn order_as_sent<T>(&self, received: &mut [T]) {
        if let Self::Cartesian(_) = self {
            received.chunks_mut(2).for_each(<[T]>::reverse);
        }
    }
}

impl Grid {
    /// The grid that a call describes, which must fit in `comm`.
    pub(crate) fn of(
        comm: &Communicator,
        ndims: Arg<c_int>,
        dims: Arg<*const c_int>,
        periods: Arg<*const c_int>,
    ) -> Result<Self> {
        comm.check_inter(false)?;
        let given = dims.list(ndims.count()?)?.into_iter().zip(periods.list(ndims.count()?)?);
        let given = given.map(|(len, period)| {
            Ok(Dimension { len: len.count()?, is_periodic: period.value() != 0 })
        });
        let grid = Self(given.collect::<Result<_>>()?);
        if grid.size() > comm.size() {
            return Err(invalid(format!(
                "{} ranks cannot hold a grid of {}",
                comm.size(),
                grid.describe()
            )));
        }
        Ok(grid)
    }

    pub(crate) fn size(&self) -> usize {
        self.0.iter().fold(1, |size, dimension| size.saturating_mul(dimension.len))
    }

    fn describe(&self) -> String {
        let lens = self
            .0
            .iter()
            .map(|it| format!("{}{}", it.len, if it.is_periodic { " periodic" } else { "" }));
        format!("[{}]", Vec::from_iter(lens).join(", "))
    }

    pub(crate) fn coordinates(&self, mut rank: usize) -> Vec<i64> {
        let mut coordinates = vec![0; self.0.len()];
        for (coordinate, dimension) in coordinates.iter_mut().zip(&self.0).rev() {
            (*coordinate, rank) = ((rank % dimension.len) as i64, rank / dimension.len);
        }
        coordinates
    }

    /// None if `coordinates` are beyond an edge that does not wrap.
    pub(crate) fn rank(&self, coordinates: &[i64]) -> Option<usize> {
        self.0.iter().zip(coordinates).try_fold(0, |rank, (dimension, &given)| {
            let wrapped = given.rem_euclid(dimension.len as i64);
            (dimension.is_periodic || wrapped == given)
                .then_some(rank * dimension.len + wrapped as usize)
        })
    }

    pub(crate) fn shift(&self, rank: usize, axis: usize, by: i64) -> Option<usize> {
        let mut coordinates = self.coordinates(rank);
        coordinates[axis] += by;
        self.rank(&coordinates)
    }

    pub(crate) fn create(self, call: Entry, comm: &Communicator) -> Result<Option<Communicator>> {
        let regrouping =
            Regrouping::new(call, comm, self.describe()).with_term("grid", self.describe());
        let color = (comm.rank < self.size()).then_some(0);
        Ok(with_topology(regrouping.split(color, 0)?, Topology::Cartesian(self)))
    }

    /// The grid of the ranks that differ from this one only in the dimensions that are `kept`.
    pub(crate) fn slice(
        &self,
        call: Entry,
        comm: &Communicator,
        kept: &[bool],
    ) -> Result<Option<Communicator>> {
        let mut corner = self.coordinates(comm.rank);
        corner.iter_mut().zip(kept).filter(|it| *it.1).for_each(|it| *it.0 = 0);
        let grid = Self(self.0.iter().zip(kept).filter(|it| *it.1).map(|it| *it.0).collect());
        let text = format!("{kept:?}");
        let regrouping = Regrouping::new(call, comm, text.clone()).with_term("dimensions", text);
        Ok(with_topology(regrouping.split(self.rank(&corner), 0)?, Topology::Cartesian(grid)))
    }
}

impl Edges {
    pub(crate) fn create(
        self,
        call: Entry,
        comm: Arc<Communicator>,
    ) -> Result<Option<Communicator>> {
        comm.check_inter(false)?;
        let [sources, destinations] = self.ranks.each_ref().map(|ranks| list(ranks.iter()));
        let arguments = format!("from [{sources}], to [{destinations}]");
        // An empty part along each edge makes the world check that both of its ends have it.
        let mut check = Exchange::on(call, Arc::clone(&comm));
        let parts = |ranks: &Vec<usize>| {
            ranks.iter().map(|&rank| (rank, Span::nowhere(Items::none()))).collect()
        };
        [check.receives, check.sends] = self.ranks.each_ref().map(parts);
        check.arguments = Some(arguments.clone());
        check.start(Route::Pairwise, None)?.finish()?;
        let new = Regrouping::new(call, &comm, arguments).split(Some(0), 0)?;
        Ok(with_topology(new, Topology::Graph(self)))
    }
}

fn with_topology(mut comm: Option<Communicator>, topology: Topology) -> Option<Communicator> {
    comm.as_mut()?.topology = Some(topology);
    comm
}

impl Communicator {
    pub(crate) fn grid(&self) -> Result<&Grid> {
        let Topology::Cartesian(grid) = self.topology()? else {
            return Err(invalid("the topology is not Cartesian"));
        };
        Ok(grid)
    }

    pub(crate) fn edges(&self) -> Result<&Edges> {
        let Topology::Graph(edges) = self.topology()? else {
            return Err(invalid("the topology is not a graph"));
        };
        Ok(edges)
    }
}

/// Fills in the zeros of `lens`, so that a grid has `ranks` ranks and sides that are about equal.
pub(crate) fn balance(ranks: usize, lens: &mut [usize]) -> Result<()> {
    let fixed =
        lens.iter().filter(|&&len| len > 0).fold(1usize, |all, &len| all.saturating_mul(len));
    let mut free = vec![1; lens.iter().filter(|&&len| len == 0).count()];
    if ranks == 0 || !ranks.is_multiple_of(fixed) || free.is_empty() && ranks != fixed {
        let problem = format!("{ranks} ranks do not make a grid of [{}]", list(lens.iter()));
        return Err(Error::of_class(MPI_ERR_DIMS, problem));
    }
    // Each prime factor, from the largest, goes to the side that is shortest so far.
    for factor in prime_factors(ranks / fixed).into_iter().rev() {
        free.iter_mut().min().into_iter().for_each(|shortest| *shortest *= factor);
    }
    free.sort_unstable();
    lens.iter_mut().filter(|len| **len == 0).for_each(|len| *len = free.pop().unwrap_or(1));
    Ok(())
}

/// In ascending order.
fn prime_factors(mut number: usize) -> Vec<usize> {
    let mut factors = Vec::new();
    for factor in 2..=number.isqrt() {
        while number.is_multiple_of(factor) {
            factors.push(factor);
            number /= factor;
        }
    }
    factors.extend((number > 1).then_some(number));
    factors
}

pub(crate) fn rank_or_null(rank: Option<usize>) -> c_int {
    rank.map_or(MPI_PROC_NULL, |rank| rank as c_int)
}
