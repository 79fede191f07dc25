//! The parts of GPT-2, with the attention heads, hidden units and vocabulary divided among the ranks.

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use ruccl_candle::{ColumnParallelLinear, ParallelEmbedding, RowParallelLinear, TensorParallel};
use ruccl_inprocess::Communicator;

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) words: usize,
    pub(crate) positions: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    #[cfg_attr(test, allow(dead_code, reason = "the tests use one block"))]
    pub(crate) layers: usize,
    pub(crate) epsilon: f32,
}

/// `candle_nn::LayerNorm` uses a fused kernel that has no gradient.
struct Norm {
    scale: Tensor,
    shift: Tensor,
    epsilon: f32,
}

impl Norm {
    fn new(config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let scale = vb.get_with_hints(config.width, "weight", Init::Const(1.0))?;
        Ok(Self { scale, shift: vb.get(config.width, "bias")?, epsilon: config.epsilon })
    }
}

impl Module for Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        candle_nn::ops::layer_norm_slow(x, &self.scale, &self.shift, self.epsilon)
    }
}

/// From tokens of shape `[sequences, length]` to a vector for each.
pub(crate) struct Embeddings {
    words: ParallelEmbedding,
    positions: Tensor,
}

impl Embeddings {
    pub(crate) fn new(split: &TensorParallel, config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let Config { words, positions, width, .. } = config;
        let positions = candle_nn::embedding(positions, width, vb.pp("wpe"))?.embeddings().clone();
        Ok(Self { words: split.embedding(words, width, vb.pp("wte"))?, positions })
    }
}

impl Module for Embeddings {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.words.forward(tokens)?.broadcast_add(&self.positions.narrow(0, 0, tokens.dim(1)?)?)
    }
}

pub(crate) struct Block {
    norms: [Norm; 2],
    query_key_value: [ColumnParallelLinear; 3],
    mix: RowParallelLinear,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
    head_size: usize,
}

impl Block {
    pub(crate) fn new(split: &TensorParallel, config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let (Config { width, heads, .. }, ranks) = (config, split.group().world_size());
        if heads == 0 || !heads.is_multiple_of(ranks) {
            bail!("{heads} attention heads do not divide among {ranks} ranks");
        }
        let projection = |name| split.column_linear(width, width, vb.pp("attn").pp(name));
        Ok(Self {
            norms: [Norm::new(config, vb.pp("ln_1"))?, Norm::new(config, vb.pp("ln_2"))?],
            query_key_value: [projection("query")?, projection("key")?, projection("value")?],
            mix: split.row_linear(width, width, vb.pp("attn.c_proj"))?,
            up: split.column_linear(width, 4 * width, vb.pp("mlp.c_fc"))?,
            down: split.row_linear(4 * width, width, vb.pp("mlp.c_proj"))?,
            head_size: width / heads,
        })
    }

    fn attend(&self, x: &Tensor) -> Result<Tensor> {
        let (sequences, length, _) = x.dims3()?;
        let [query, key, value] = self.query_key_value.each_ref().map(|layer| {
            x.apply(layer)?
                .reshape((sequences, length, (), self.head_size))?
                .transpose(1, 2)?
                .contiguous()
        });
        let scores = (query?.matmul(&key?.t()?)? / (self.head_size as f64).sqrt())?;
        let is_later = |index: usize| index % length > index / length;
        let mask =
            (0..length * length).map(|index| if is_later(index) { f32::NEG_INFINITY } else { 0.0 });
        let mask = Tensor::from_iter(mask, x.device())?.reshape((length, length))?;
        let weights = candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?;
        weights.matmul(&value?)?.transpose(1, 2)?.reshape((sequences, length, ()))?.apply(&self.mix)
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attend(&x.apply(&self.norms[0])?)?)?;
        &x + x.apply(&self.norms[1])?.apply(&self.up)?.gelu()?.apply(&self.down)?
    }
}

/// From each position's vector to a score for each word. Its weights are those of the word embedding.
pub(crate) struct Head {
    norm: Norm,
    words: ParallelEmbedding,
}

impl Head {
    pub(crate) fn new(split: &TensorParallel, config: Config, vb: VarBuilder<'_>) -> Result<Self> {
        let words = split.embedding(config.words, config.width, vb.pp("wte"))?;
        Ok(Self { norm: Norm::new(config, vb.pp("ln_f"))?, words })
    }
}

impl Module for Head {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.words.logits(&x.apply(&self.norm)?)
    }
}
