//! Saving and loading the parameters, with an optimiser's state.

use std::path::Path;

use candle_core::{Device, Result, Var};
use ruccl_core::{Communicator, InProcessDevice};
use ruccl_tensor::training::Piece;
use ruccl_tensor::training::checkpoint::{self, Contents, Stored};
use ruccl_tensor::{Framework, TensorType};

use super::optimizer::OptimizerState;
use super::parameters::{Parameters, State};
use crate::framework::Candle;
use crate::to_candle_error;

/// Variables, each with its place in a file.
type Listing = (Vec<Var>, Vec<Stored<candle_core::Tensor>>);

impl<D: InProcessDevice> Parameters<D> {
    /// Saves the weights, the state of `optimizer` and the count of [`steps`](Self::steps). Every rank must call it.
    ///
    /// The checkpoint is one safetensors file of whole tensors, so any layout can [`load`](Self::load) it, and
    /// so can a `VarMap`. With `&()` for the optimiser it has only the weights and the count.
    ///
    /// The first rank writes it, one piece at a time. After any failure, `path` holds the old checkpoint or the
    /// new one, whole. A file that is no checkpoint is never replaced.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>, optimizer: &impl OptimizerState) -> Result<()> {
        let call = self.call("save");
        let state = self.sealed(&call)?;
        let (_, pieces) = self.list(&state, Some(optimizer))?;
        checkpoint::save((&self.0.groups, &call), path.as_ref(), &pieces).map_err(to_candle_error)
    }

    /// Loads what [`save`](Self::save) wrote for this model and this kind of optimiser, in any layout.
    ///
    /// Every rank must call it, and reads only its own pieces. If the file is missing, cut short or another
    /// model's, every rank gets the error and nothing changes. Otherwise any accumulated gradients are dropped.
    #[track_caller]
    pub fn load(&self, path: impl AsRef<Path>, optimizer: &mut impl OptimizerState) -> Result<()> {
        self.read(path.as_ref(), Some(optimizer))
    }

    /// Loads the weights alone, from any safetensors file that has them. Floats are converted, and other tensors
    /// are ignored. It fails as [`load`](Self::load) does.
    #[track_caller]
    pub fn load_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.read(path.as_ref(), None)
    }

    #[track_caller]
    fn read(&self, path: &Path, optimizer: Option<&dyn OptimizerState>) -> Result<()> {
        let (method, contents) = match optimizer {
            Some(_) => ("load", Contents::Checkpoint),
            None => ("load_weights", Contents::Weights),
        };
        let call = self.call(method);
        let mut state = self.sealed(&call)?;
        let (vars, pieces) = self.list(&state, optimizer)?;
        let values = checkpoint::load((&self.0.groups, &call), (path, contents), &pieces);
        for (var, values) in vars.iter().zip(values.map_err(to_candle_error)?) {
            var.set(&values.to_dtype(var.dtype())?.reshape(var.shape())?)?;
        }
        if let Some(steps) = vars.last().filter(|_| optimizer.is_some()) {
            state.steps = steps.to_scalar::<i64>()?.try_into()?;
        }
        state.restart();
        Ok(())
    }

    /// The weights. With an optimiser, also its state, and lastly the count of steps.
    fn list(
        &self,
        State { model, vars, steps, .. }: &State<D>,
        optimizer: Option<&dyn OptimizerState>,
    ) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut add = |name: String, var: Var, (dims, piece): (&[usize], Piece), is_saved: bool| {
            let tensor = TensorType { dims: dims.to_vec(), ..Candle::tensor_type(&var) };
            listing.extend([(
                var.clone(),
                Stored { name, tensor, piece, values: var.detach(), is_saved },
            )]);
        };
        for (entry, var) in model.entries().iter().zip(vars) {
            let (name, dims) = (&entry.declaration.name, &entry.declaration.tensor.dims);
            let state = optimizer.into_iter().flat_map(|optimizer| optimizer.state_of(var));
            let state = state.map(|(part, var)| (format!("optimizer.{part}.{name}"), var));
            for (name, var) in [(name.clone(), var.clone())].into_iter().chain(state) {
                add(name, var, (dims, entry.piece.clone()), model.is_first_holder(entry));
            }
        }
        if let Some(optimizer) = optimizer {
            let common = optimizer
                .common_state()
                .into_iter()
                .map(|(part, var)| (format!("optimizer.{part}"), var));
            for (name, var) in
                common.chain([("ruccl.steps".to_owned(), Var::new(*steps as i64, &Device::Cpu)?)])
            {
                let dims = var.dims().to_vec();
                add(name, var, (&dims, Piece::whole(&dims)), self.0.groups.all.rank() == 0);
            }
        }
        Ok(listing)
    }
}
