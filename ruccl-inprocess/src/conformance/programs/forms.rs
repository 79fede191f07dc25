//! Groups, and the methods that are made of several calls.

use ruccl_core::{Comm, Communicator, ErrorKind, Grid, InProcessDevice, Result};

use super::{Program, expect, values};

pub(super) fn all<D: InProcessDevice>() -> Vec<Program<D>> {
    vec![
        ("group", group),
        ("Grid", grid),
        ("vectors of any length", vectors),
        ("check_replicated", replicated),
        #[cfg(feature = "serde")]
        ("values", serde_values),
        #[cfg(feature = "ndarray")]
        ("arrays along an axis", arrays),
    ]
}

/// The ranks of `comm` that answer a call in `group`, in its order.
fn present(comm: &impl Communicator, group: &impl Communicator) -> Result<Vec<usize>> {
    Ok(group.all_gather_vec(&[comm.rank()])?.concat())
}

fn group<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let (rank, ranks) = (comm.rank(), 0..comm.world_size());
    let same_parity: Vec<usize> = ranks.rev().filter(|other| other % 2 == rank % 2).collect();
    // The odd ranks make one group more, without the even ones.
    let mut lists = vec![same_parity; 1 + rank % 2];
    lists.push(vec![rank]);
    let found = lists.iter().map(|list| present(comm, &comm.group(list)?));
    expect(found.collect::<Result<Vec<_>>>()?, lists)
}

fn grid<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let width = (2..ranks).find(|&width| ranks.is_multiple_of(width)).unwrap_or(1);
    let grid = Grid::new(comm, &[("down", ranks / width), ("across", width)])?;
    let transposed = grid.split_along(&["across", "down"])?;
    let groups = [grid.axis("down")?, grid.axis("across")?, &transposed];
    let found = groups.into_iter().map(|group| present(comm, group)).collect::<Result<Vec<_>>>()?;
    let column = |first| (first..ranks).step_by(width);
    let expected = vec![
        column(rank % width).collect(),
        (rank - rank % width..).take(width).collect(),
        (0..width).flat_map(column).collect(),
    ];
    expect(found, expected)
}

fn vectors<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let all = Vec::from_iter((0..comm.world_size()).map(|rank| values(rank, 3 * rank % 5)));
    let (own, root) = (&all[comm.rank()], comm.world_size() - 1);
    expect(&comm.scatter_vec(&all, root)?, own)?;
    let found =
        (comm.broadcast_vec(own, root)?, comm.gather_vec(own, root)?, comm.all_gather_vec(own)?);
    expect(found, (all[root].clone(), (comm.rank() == root).then(|| all.clone()), all))
}

fn replicated<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let (last, mut own) = (comm.world_size() - 1, values(0, 73));
    comm.check_replicated(&comm.upload(&own)?)?;
    own[70] += u32::from(comm.rank() == last);
    let error = comm.check_replicated(&comm.upload(&own)?).err();
    let found =
        error.map(|it| (it.kind(), it.ranks().to_vec(), it.to_string().contains("element 70")));
    // Of two ranks, the higher in the world is the one that differs.
    let odd = comm.members()[last].max(if last == 1 { comm.members()[0] } else { 0 });
    expect(found, (last > 0).then(|| (ErrorKind::Mismatch, vec![odd], true)))
}

#[cfg(feature = "serde")]
fn serde_values<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    let all = Vec::from_iter((0..comm.world_size()).map(|rank| ("é".repeat(rank), rank)));
    let (rank, own, root) = (comm.rank(), &all[comm.rank()], comm.world_size() - 1);
    let sent = match rank {
        _ if root == 0 => own.clone(),
        0 => comm.recv_value(root, 0)?,
        _ if rank == root => comm.send_value(own, 0, 0).map(|()| own.clone())?,
        _ => all[root].clone(),
    };
    let broadcast = comm.broadcast_value(Some(own), root)?;
    let gathered = (comm.gather_value(own, root)?, comm.all_gather_value(own)?);
    expect([&sent, &broadcast], [&all[root]; 2])?;
    expect(gathered, ((rank == root).then(|| all.clone()), all))
}

#[cfg(feature = "ndarray")]
fn arrays<D: InProcessDevice>(comm: &Comm<D>) -> Result<()> {
    use ndarray::{Array2, Axis};

    let shape = (2, comm.world_size());
    let whole = Array2::from_shape_fn(shape, |(row, column)| values(column, 2)[row]);
    let (mut own, mut all, mut on_root) =
        (Array2::zeros((2, 1)), Array2::zeros(shape), Array2::zeros(shape));
    comm.scatter_along(&whole, &mut own, Axis(1), 0)?;
    comm.all_gather_along(&own, &mut all, Axis(1))?;
    comm.gather_along(&own, &mut on_root, Axis(1), 0)?;
    expect(own.into_iter().collect(), values(comm.rank(), 2))?;
    expect([all, on_root], [whole.clone(), whole * u32::from(comm.rank() == 0)])
}
