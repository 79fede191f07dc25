//! Data, tensor and pipeline groups.

use super::phases::Phases;
use crate::{Collective, Comm, Communicator, Error, ErrorKind, Grid, ReduceOp, Result};

/// A rank's three groups for data, tensor and pipeline parallelism.
///
/// A mesh is a [`Grid`] with the axes `pipeline`, `data` and `tensor`. Tensor-parallel ranks are
/// consecutive, so that they can share a node, and pipeline stages are furthest apart. A rank's
/// coordinate on an axis is its rank in that axis's group.
///
/// ```
/// use ruccl_core::{Communicator, Mesh, ReduceOp, Result};
///
/// fn average_and_pass_on(comm: &impl Communicator, values: &mut [f32]) -> Result<()> {
///     let mesh = Mesh::new(comm, 2, 1, comm.world_size() / 2)?;
///     mesh.data().all_reduce(values, ReduceOp::Mean)?;
///     if let Some(next) = mesh.next_stage() {
///         mesh.pipeline().send(values, next, 0)?;
///     }
///     if let Some(previous) = mesh.previous_stage() {
///         mesh.pipeline().recv(values, previous, 0)?;
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Mesh<C = Comm> {
    grid: Grid<C>,
}

impl<C: Communicator> Mesh<C> {
    /// Splits `comm` into groups of these sizes, whose product must be the size of `comm`. Every
    /// rank must call this, with the same sizes.
    #[track_caller]
    pub fn new(comm: &C, data: usize, tensor: usize, pipeline: usize) -> Result<Self> {
        let (phases, ranks) = (Phases::new(comm.as_comm(), "Mesh::new", None), comm.world_size());
        let sizes = [data, tensor, pipeline].map(|size| size as u64);
        // Every rank learns of any rank's mistake, so that none is left waiting in a split.
        let mut extremes = [sizes, sizes.map(|size| !size)].concat();
        let form = phases.form(Collective::AllReduce).op(ReduceOp::Max);
        phases.on_host().in_place(form, &mut extremes)?;
        let describe = |sizes: &[u64]| format!("{} x {} x {}", sizes[0], sizes[1], sizes[2]);
        if (0..3).any(|axis| extremes[axis] != !extremes[3 + axis]) {
            let mismatch = phases.judge_on(0, &sizes, |all| {
                let Some(other) = all.iter().position(|sizes| *sizes != all[0]) else {
                    return Ok(());
                };
                let [first, odd] = [0, other].map(|rank| comm.members()[rank]);
                let report = format!(
                    "ranks disagree on the mesh: {} on rank {first}, {} on rank {odd}",
                    describe(&all[0]),
                    describe(&all[other]),
                );
                Err(Error::new(ErrorKind::Mismatch, report).with_ranks([odd]))
            })?;
            mismatch.map_or(Ok(()), Err)?;
        }
        if data.checked_mul(tensor).and_then(|size| size.checked_mul(pipeline)) != Some(ranks) {
            let report = format!("a mesh of {} does not have {ranks} ranks", describe(&sizes));
            return Err(Error::new(ErrorKind::InvalidArgument, report));
        }

        let axes = [("pipeline", pipeline), ("data", data), ("tensor", tensor)];
        Ok(Self { grid: Grid::from_checked(comm, &axes, phases)? })
    }

    /// The underlying grid.
    pub fn grid(&self) -> &Grid<C> {
        &self.grid
    }

    /// The data-parallel group: the ranks that hold replicas of this rank's part of the model.
    pub fn data(&self) -> &C {
        &self.grid.groups[1]
    }

    /// The tensor-parallel group: the ranks that divide this rank's layers among them.
    pub fn tensor(&self) -> &C {
        &self.grid.groups[2]
    }

    /// The pipeline group: the stages of this rank's pipeline, in order.
    pub fn pipeline(&self) -> &C {
        &self.grid.groups[0]
    }

    /// The stage before this one, as a rank of [`pipeline`](Self::pipeline).
    pub fn previous_stage(&self) -> Option<usize> {
        self.pipeline().rank().checked_sub(1)
    }

    /// The stage after this one, as a rank of [`pipeline`](Self::pipeline).
    pub fn next_stage(&self) -> Option<usize> {
        Some(self.pipeline().rank() + 1).filter(|&next| next < self.pipeline().world_size())
    }
}
