//! Calls on Cartesian and distributed graph topologies.

use std::ffi::c_int;

use super::*;
use crate::argument::Arg;
use crate::entry::calls;
use crate::topology::{Edges, Grid, Topology, balance, rank_or_null};
use crate::{Result, invalid};

/// The address that stands for `MPI_UNWEIGHTED`.
const UNWEIGHTED: usize = 10;

calls! { call;
    fn MPI_Topo_test(comm: MPI_Comm, status: *mut c_int) {
        status.set(match comm.communicator()?.topology {
            Some(Topology::Cartesian(_)) => MPI_CART as c_int,
            Some(Topology::Graph(_)) => MPI_DIST_GRAPH as c_int,
            None => MPI_UNDEFINED,
        })
    }

    fn MPI_Dims_create(nnodes: c_int, ndims: c_int, dims: *mut c_int) {
        let mut lens = read(dims.as_const(), ndims, Arg::count)?;
        balance(nnodes.count()?, &mut lens)?;
        dims.set_all(lens.into_iter().map(|len| len as c_int))
    }

    fn MPI_Cart_create(
        comm_old: MPI_Comm, ndims: c_int, dims: *const c_int, periods: *const c_int, reorder: c_int,
        comm_cart: *mut MPI_Comm,
    ) {
        let comm = comm_old.communicator()?;
        comm_cart.create(Grid::of(&comm, ndims, dims, periods)?.create(call, &comm)?)
    }

    fn MPI_Cart_map(
        comm: MPI_Comm, ndims: c_int, dims: *const c_int, periods: *const c_int,
        newrank: *mut c_int,
    ) {
        let comm = comm.communicator()?;
        let is_member = comm.rank < Grid::of(&comm, ndims, dims, periods)?.size();
        newrank.set(if is_member { comm.rank as c_int } else { MPI_UNDEFINED })
    }

    fn MPI_Cart_sub(comm: MPI_Comm, remain_dims: *const c_int, newcomm: *mut MPI_Comm) {
        let comm = comm.communicator()?;
        let kept = remain_dims.list(comm.grid()?.0.len())?;
        let kept = Vec::from_iter(kept.iter().map(|it| it.value() != 0));
        newcomm.create(comm.grid()?.slice(call, &comm, &kept)?)
    }

    fn MPI_Cartdim_get(comm: MPI_Comm, ndims: *mut c_int) {
        ndims.set_count(comm.communicator()?.grid()?.0.len())
    }

    fn MPI_Cart_get(
        comm: MPI_Comm, maxdims: c_int, dims: *mut c_int, periods: *mut c_int, coords: *mut c_int,
    ) {
        let comm = comm.communicator()?;
        let grid = comm.grid()?;
        set_coordinates(grid, comm.rank, maxdims, coords)?;
        dims.set_all(grid.0.iter().map(|dimension| dimension.len as c_int))?;
        periods.set_all(grid.0.iter().map(|dimension| dimension.is_periodic.into()))
    }

    fn MPI_Cart_coords(comm: MPI_Comm, rank: c_int, maxdims: c_int, coords: *mut c_int) {
        let comm = comm.communicator()?;
        set_coordinates(comm.grid()?, rank.index(comm.size(), "ranks")?, maxdims, coords)
    }

    fn MPI_Cart_rank(comm: MPI_Comm, coords: *const c_int, rank: *mut c_int) {
        let comm = comm.communicator()?;
        let given = coords.list(comm.grid()?.0.len())?;
        let given = Vec::from_iter(given.iter().map(|it| it.value().into()));
        let found = comm.grid()?.rank(&given);
        rank.set_count(found.ok_or_else(|| invalid(format!("{given:?} is outside the grid")))?)
    }

    fn MPI_Cart_shift(
        comm: MPI_Comm, direction: c_int, disp: c_int, rank_source: *mut c_int,
        rank_dest: *mut c_int,
    ) {
        let comm = comm.communicator()?;
        let (grid, by) = (comm.grid()?, i64::from(disp.value()));
        let axis = direction.index(grid.0.len(), "dimensions")?;
        rank_source.set(rank_or_null(grid.shift(comm.rank, axis, -by)))?;
        rank_dest.set(rank_or_null(grid.shift(comm.rank, axis, by)))
    }

    fn MPI_Dist_graph_create_adjacent(
        comm_old: MPI_Comm, indegree: c_int, sources: *const c_int, sourceweights: *const c_int,
        outdegree: c_int, destinations: *const c_int, destweights: *const c_int, info: MPI_Info,
        reorder: c_int, comm_dist_graph: *mut MPI_Comm,
    ) {
        let comm = comm_old.communicator()?;
        let rank = |rank: Arg<c_int>| rank.index(comm.size(), "ranks");
        let ranks = [read(sources, indegree, rank)?, read(destinations, outdegree, rank)?];
        let weights = |list, len| read(list, len, Arg::count);
        let weights = match [sourceweights, destweights].map(|it| it.value().addr()) {
            [UNWEIGHTED, _] | [_, UNWEIGHTED] => None,
            _ => Some([weights(sourceweights, indegree)?, weights(destweights, outdegree)?]),
        };
        comm_dist_graph.create(Edges { ranks, weights }.create(call, comm)?)
    }

    fn MPI_Dist_graph_neighbors_count(
        comm: MPI_Comm, indegree: *mut c_int, outdegree: *mut c_int, weighted: *mut c_int,
    ) {
        let comm = comm.communicator()?;
        let Edges { ranks: [sources, destinations], weights } = comm.edges()?;
        indegree.set_count(sources.len()).and(outdegree.set_count(destinations.len()))?;
        weighted.set_flag(weights.is_some())
    }

    fn MPI_Dist_graph_neighbors(
        comm: MPI_Comm, maxindegree: c_int, sources: *mut c_int, sourceweights: *mut c_int,
        maxoutdegree: c_int, destinations: *mut c_int, destweights: *mut c_int,
    ) {
        let comm = comm.communicator()?;
        let Edges { ranks, weights } = comm.edges()?;
        let ends = [(maxindegree, sources, sourceweights), (maxoutdegree, destinations, destweights)];
        for (end, (most, their_ranks, their_weights)) in ends.into_iter().enumerate() {
            let write = |to: Arg<*mut c_int>, values: &[usize]| {
                to.set_all(values.iter().take(most.count()?).map(|&value| value as c_int))
            };
            write(their_ranks, &ranks[end])?;
            let weights = weights.as_ref().filter(|_| their_weights.value().addr() != UNWEIGHTED);
            weights.map_or(Ok(()), |weights| write(their_weights, &weights[end]))?;
        }
        Ok(())
    }
}

/// `MPI_UNWEIGHTED`.
///
/// # Safety
///
/// Always safe to call. It is `unsafe` only to match `mpi-sys`.
pub unsafe extern "C" fn RSMPI_UNWEIGHTED() -> *mut c_int {
    std::ptr::without_provenance_mut(UNWEIGHTED)
}

fn read(
    list: Arg<*const c_int>,
    len: Arg<c_int>,
    check: impl Fn(Arg<c_int>) -> Result<usize>,
) -> Result<Vec<usize>> {
    list.list(len.count()?)?.into_iter().map(check).collect()
}

fn set_coordinates(
    grid: &Grid,
    rank: usize,
    room: Arg<c_int>,
    coords: Arg<*mut c_int>,
) -> Result<()> {
    if room.count()? < grid.0.len() {
        return Err(invalid(format!(
            "{} is {room}, and the grid has {} dimensions",
            room.name(),
            grid.0.len()
        )));
    }
    coords.set_all(grid.coordinates(rank).into_iter().map(|coordinate| coordinate as c_int))
}
