//! The groups of ranks that train a model.

use ruccl_core::backend::Backend;
use ruccl_core::observation::Layout;
use ruccl_core::{Comm, Communicator, Error, ErrorKind, Grid, InProcessDevice, Placement, Result};

/// The names that a grid's axes may have.
const AXES: [&str; 4] = ["data", "shard", "tensor", "pipeline"];

/// A rank's group on each axis. On an axis that the grid lacks, the rank is alone.
///
/// They are new groups, so the calls of training never meet the program's own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Groups<D> {
    /// Every rank of the grid.
    pub all: Comm<D>,
    /// Ranks with different batches and the same pieces of the parameters.
    pub data: Comm<D>,
    /// Ranks with different batches, which divide each parameter among them.
    pub shard: Comm<D>,
    /// Ranks with the same batch, which divide the work of each layer.
    pub tensor: Comm<D>,
    /// The stages, in order.
    pub pipeline: Comm<D>,
    /// Every rank of this stage, ordered by `data`, then `tensor`, then `shard`.
    pub(super) stage: Comm<D>,
}

impl<D: InProcessDevice> Groups<D> {
    /// Makes the groups of a grid whose axes are some of `data`, `shard`, `tensor` and `pipeline`, in any order.
    #[track_caller]
    pub fn new(grid: &Grid<impl Communicator<Device = D>>) -> Result<Self> {
        if let Some(other) = grid.axis_names().find(|name| !AXES.contains(name)) {
            let problem = format!("training knows the axes {AXES:?}, and not {other:?}");
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
        let comm = grid
            .communicator()
            .as_comm()
            .in_method("Parameters::new", std::panic::Location::caller());
        let place = |name| grid.axis(name).map_or((0, 1), |axis| (axis.rank(), axis.world_size()));
        // Ranks that differ only on the axes `names` get one color, and are ordered by those axes.
        let split = |names: &[&'static str]| {
            let index = |names: &mut dyn Iterator<Item = &&'static str>| {
                names.map(|name| place(name)).fold(0, |index, (at, size)| index * size + at)
            };
            let color = index(&mut AXES.iter().filter(|name| !names.contains(name)));
            comm.split(color, index(&mut names.iter()))
        };
        let [data, shard, tensor, pipeline] = AXES;
        let along = |name| split(&[name]).map(|group| group.with_name(name));
        Ok(Self {
            all: comm.split(0, comm.rank())?.with_name("grid"),
            data: along(data)?,
            shard: along(shard)?,
            tensor: along(tensor)?,
            pipeline: along(pipeline)?,
            stage: split(&[data, tensor, shard])?.with_name("stage"),
        })
    }

    /// Whether this rank is in the last stage, which computes the loss.
    pub fn is_last_stage(&self) -> bool {
        self.pipeline.rank() + 1 == self.pipeline.world_size()
    }
}

/// How a parameter lies on the `tensor` and `shard` axes of its stage.
pub(super) struct OnStage(pub(super) [Placement; 2]);

impl<D: InProcessDevice> Layout<Groups<D>> for OnStage {
    fn backend(groups: &Groups<D>) -> &dyn Backend {
        &**groups.stage.backend()
    }

    fn axes(&self, groups: &Groups<D>) -> Result<Vec<(Placement, usize)>> {
        let placements = [Placement::Replicated, self.0[0], self.0[1]];
        let sizes = [&groups.data, &groups.tensor, &groups.shard].map(Comm::world_size);
        Ok(placements.into_iter().zip(sizes).collect())
    }

    fn known_ranks(groups: &Groups<D>) -> usize {
        groups.all.world_size()
    }
}
