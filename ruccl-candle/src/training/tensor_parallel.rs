//! Linear and embedding layers that the ranks of a group divide.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{D::Minus1, DType, Module, Result, Tensor, bail};
use candle_nn::init::DEFAULT_KAIMING_NORMAL;
use candle_nn::{Embedding, Init, Linear, VarBuilder};
use ruccl_core::{Comm, Communicator, CpuDevice, InProcessDevice, ReduceOp};
use ruccl_tensor::Loss;
use ruccl_tensor::training::share;

use crate::{all_gather_v, all_reduce, fan_out};

/// The dimension that the `tensor` axis cuts, for each variable that is being asked for. A `VarBuilder` has no
/// way to pass that on.
#[derive(Clone, Debug, Default)]
pub(super) struct Cuts(Arc<Mutex<HashMap<String, usize>>>);

impl Cuts {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn of(&self, name: &str) -> Option<usize> {
        self.lock().get(name).copied()
    }
}

/// Makes layers whose weights the ranks of a group divide, unevenly where they must.
///
/// A column-parallel layer gives each rank some of its outputs, and a row-parallel one takes just those as its
/// inputs. The pair needs one all-reduce going forward, and one going back. Variables have the names, shapes
/// and first values that `candle_nn::linear` and `candle_nn::embedding` ask for.
///
/// ```
/// use candle_core::{Module, Result, Tensor};
/// use ruccl_candle::Parameters;
///
/// fn mlp(parameters: &Parameters, x: &Tensor) -> Result<Tensor> {
///     let split = parameters.tensor_parallel();
///     let layer = parameters.layer("mlp", move |vb| {
///         Ok((split.column_linear(64, 256, vb.pp("up"))?, split.row_linear(256, 64, vb.pp("down"))?))
///     })?;
///     layer.run(x, |(up, down), x| down.forward(&up.forward(x)?.gelu()?))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct TensorParallel<D = CpuDevice> {
    comm: Comm<D>,
    /// Those of the parameters that it belongs to, which then store only a share of each weight.
    cuts: Option<Cuts>,
}

impl<D: InProcessDevice> TensorParallel<D> {
    /// For inference, with any `VarBuilder`: each layer reads a whole weight and keeps its share. To train, use
    /// [`Parameters::tensor_parallel`](crate::Parameters::tensor_parallel).
    pub fn new(comm: &impl Communicator<Device = D>) -> Self {
        Self { comm: comm.to_comm(), cuts: None }
    }

    pub(super) fn with_cuts(comm: Comm<D>, cuts: Cuts) -> Self {
        Self { comm, cuts: Some(cuts) }
    }

    /// The ranks that divide the layers.
    pub fn group(&self) -> &Comm<D> {
        &self.comm
    }

    /// This rank's share, along `dim`, of the variable `name`, whose whole has the shape `dims`. Build other
    /// layers from this, [`fan_out`] and [`all_reduce`].
    pub fn weight(
        &self,
        vb: &VarBuilder<'_>,
        name: &str,
        dims: &[usize],
        dim: usize,
        init: Init,
    ) -> Result<Tensor> {
        let (path, ranks) = (vb.pp(name).prefix(), self.comm.world_size());
        if dims.get(dim).is_none_or(|&len| len < ranks) {
            bail!(
                "{ranks} ranks cannot divide dimension {dim} of {path:?}, whose shape is {dims:?}"
            );
        }
        self.cuts.as_ref().map(|cuts| cuts.lock().insert(path.clone(), dim));
        let tensor = vb.get_with_hints(dims, name, init);
        self.cuts.as_ref().map(|cuts| cuts.lock().remove(&path));
        let (tensor, own) = (tensor?, share(dims[dim], self.comm.rank(), ranks));
        match tensor.dim(dim)? == own.len() {
            true => Ok(tensor),
            false if tensor.track_op() => {
                bail!(
                    "{path:?} is a whole variable; to train it, make it with `Parameters::tensor_parallel`"
                )
            }
            false => tensor.narrow(dim, own.start, own.len())?.force_contiguous(),
        }
    }

    /// A linear layer with a bias, of whose outputs each rank computes a share.
    pub fn column_linear(
        &self,
        inputs: usize,
        outputs: usize,
        vb: VarBuilder<'_>,
    ) -> Result<ColumnParallelLinear<D>> {
        let weight = self.weight(&vb, "weight", &[outputs, inputs], 0, DEFAULT_KAIMING_NORMAL)?;
        let bias = self.weight(&vb, "bias", &[outputs], 0, bias_init(inputs))?;
        Ok(ColumnParallelLinear::new(&self.labelled(&vb), Linear::new(weight, Some(bias))))
    }

    /// A linear layer with a bias, of whose inputs each rank has a share.
    pub fn row_linear(
        &self,
        inputs: usize,
        outputs: usize,
        vb: VarBuilder<'_>,
    ) -> Result<RowParallelLinear<D>> {
        let weight = self.weight(&vb, "weight", &[outputs, inputs], 1, DEFAULT_KAIMING_NORMAL)?;
        let bias = vb.get_with_hints(outputs, "bias", bias_init(inputs))?;
        Ok(RowParallelLinear::new(&self.labelled(&vb), Linear::new(weight, Some(bias))))
    }

    /// An embedding, of whose `words` each rank has a share.
    pub fn embedding(
        &self,
        words: usize,
        width: usize,
        vb: VarBuilder<'_>,
    ) -> Result<ParallelEmbedding<D>> {
        let table =
            self.weight(&vb, "weight", &[words, width], 0, Init::Randn { mean: 0.0, stdev: 1.0 })?;
        Ok(ParallelEmbedding { comm: self.labelled(&vb), own: Embedding::new(table, width), words })
    }

    /// Reports name a layer's calls by this label, since they all come from this file.
    fn labelled(&self, vb: &VarBuilder<'_>) -> Comm<D> {
        self.comm.with_label(vb.prefix())
    }
}

fn bias_init(inputs: usize) -> Init {
    let bound = (inputs as f64).powf(-0.5);
    Init::Uniform { lo: -bound, up: bound }
}

/// Hands the same `input` to work that differs from rank to rank.
fn enter(comm: &impl Communicator, input: &Tensor) -> Result<Tensor> {
    if comm.world_size() == 1 { Ok(input.clone()) } else { fan_out(comm, input) }
}

/// Adds up the ranks' `partial` results.
fn leave(comm: &impl Communicator, partial: Tensor) -> Result<Tensor> {
    if comm.world_size() == 1 {
        Ok(partial)
    } else {
        all_reduce(comm, &partial, ReduceOp::Sum, Loss::Replicated)
    }
}

/// A linear layer whose input is the same on every rank. Each rank gets a share of the output.
#[derive(Clone, Debug)]
pub struct ColumnParallelLinear<D = CpuDevice> {
    comm: Comm<D>,
    own: Linear,
}

impl<D: InProcessDevice> ColumnParallelLinear<D> {
    /// `own` has this rank's share of the outputs, in its weight and in any bias.
    pub fn new(comm: &impl Communicator<Device = D>, own: Linear) -> Self {
        Self { comm: comm.to_comm(), own }
    }
}

impl<D: InProcessDevice> Module for ColumnParallelLinear<D> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.own.forward(&enter(&self.comm, input)?)
    }
}

/// A linear layer of whose input each rank has a share. Every rank gets the whole output.
#[derive(Clone, Debug)]
pub struct RowParallelLinear<D = CpuDevice> {
    comm: Comm<D>,
    own: Linear,
    bias: Option<Tensor>,
}

impl<D: InProcessDevice> RowParallelLinear<D> {
    /// `own` has this rank's share of the inputs in its weight. Any bias is whole, and is added once.
    pub fn new(comm: &impl Communicator<Device = D>, own: Linear) -> Self {
        Self {
            comm: comm.to_comm(),
            bias: own.bias().cloned(),
            own: Linear::new(own.weight().clone(), None),
        }
    }
}

impl<D: InProcessDevice> Module for RowParallelLinear<D> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let sum = leave(&self.comm, self.own.forward(input)?)?;
        self.bias.as_ref().map_or(Ok(sum.clone()), |bias| sum.broadcast_add(bias))
    }
}

/// An embedding of whose words each rank has a share. Its input and output are the same on every rank.
#[derive(Clone, Debug)]
pub struct ParallelEmbedding<D = CpuDevice> {
    comm: Comm<D>,
    own: Embedding,
    words: usize,
}

impl<D: InProcessDevice> ParallelEmbedding<D> {
    /// A score for every word, from its product with `input`: the output layer of a model with tied weights.
    pub fn logits(&self, input: &Tensor) -> Result<Tensor> {
        let own =
            Linear::new(self.own.embeddings().clone(), None).forward(&enter(&self.comm, input)?)?;
        let ranks = self.comm.world_size();
        let counts = Vec::from_iter((0..ranks).map(|rank| share(self.words, rank, ranks).len()));
        if ranks == 1 {
            Ok(own)
        } else {
            all_gather_v(&self.comm, &own, Minus1, &counts, Loss::Replicated)
        }
    }
}

impl<D: InProcessDevice> Module for ParallelEmbedding<D> {
    fn forward(&self, words: &Tensor) -> Result<Tensor> {
        let own = share(self.words, self.comm.rank(), self.comm.world_size());
        let (mut rows, mut is_own) = (Vec::new(), Vec::new());
        for word in words.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()? {
            let Some(word) = usize::try_from(word).ok().filter(|&word| word < self.words) else {
                bail!("the word {word} is not in an embedding of {}", self.words)
            };
            rows.push(if own.contains(&word) { (word - own.start) as i64 } else { 0 });
            is_own.push(u8::from(own.contains(&word)));
        }
        let found = self.own.forward(&Tensor::from_vec(rows, words.shape(), words.device())?)?;
        let is_own = Tensor::from_vec(is_own, words.shape(), words.device())?.unsqueeze(Minus1)?;
        leave(&self.comm, found.broadcast_mul(&is_own.to_dtype(found.dtype())?)?)
    }
}
