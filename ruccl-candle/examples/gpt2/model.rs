//! GPT-2, with its attention heads, hidden units and vocabulary divided among the ranks.

use std::collections::HashMap;

use candle_core::{Context, D, DType, Device, Result, Tensor, bail};
use ruccl_candle::{Loss, all_gather_v};
use ruccl_inprocess::{Comm, Communicator};

use crate::layers::{Linear, Split};

/// A checkpoint. The other sizes follow from the tensors' shapes.
pub(crate) struct Weights {
    pub(crate) tensors: HashMap<String, Tensor>,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) epsilon: f64,
}

impl Weights {
    fn get(&self, name: &str) -> Result<Tensor> {
        let found =
            self.tensors.get(name).or_else(|| self.tensors.get(&format!("transformer.{name}")));
        found.with_context(|| format!("the checkpoint has no {name}"))?.to_dtype(DType::F32)
    }

    fn pair(&self, name: &str) -> Result<(Tensor, Tensor)> {
        Ok((self.get(&format!("{name}.weight"))?, self.get(&format!("{name}.bias"))?))
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        self.pair(name).map(|(scale, shift)| Norm { scale, shift, epsilon: self.epsilon })
    }

    fn linear(&self, comm: Option<&Comm>, split: Split, name: &str) -> Result<Linear> {
        let (weight, bias) = self.pair(name)?;
        Linear::new(comm, split, weight, bias)
    }
}

struct Norm {
    scale: Tensor,
    shift: Tensor,
    epsilon: f64,
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let centred = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        let spread = (centred.sqr()?.mean_keepdim(D::Minus1)? + self.epsilon)?.sqrt()?;
        centred.broadcast_div(&spread)?.broadcast_mul(&self.scale)?.broadcast_add(&self.shift)
    }
}

struct Attention {
    query_key_value: [Linear; 3],
    output: Linear,
    head_size: usize,
    /// The keys and values of the tokens so far, for this rank's heads.
    cache: Option<(Tensor, Tensor)>,
}

impl Attention {
    fn new(comm: Option<&Comm>, weights: &Weights, name: &str) -> Result<Self> {
        let (weight, bias) = weights.pair(&format!("{name}.c_attn"))?;
        let width = weight.dim(0)?;
        let third = |index| {
            let (weight, bias) =
                (weight.narrow(1, index * width, width)?, bias.narrow(0, index * width, width)?);
            Linear::new(comm, Split::Columns, weight, bias)
        };
        Ok(Self {
            query_key_value: [third(0)?, third(1)?, third(2)?],
            output: weights.linear(comm, Split::Rows, &format!("{name}.c_proj"))?,
            head_size: width / weights.heads,
            cache: None,
        })
    }

    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let new = x.dim(0)?;
        let [query, key, value] = self.query_key_value.each_ref().map(|layer| {
            layer.forward(x)?.reshape((new, (), self.head_size))?.transpose(0, 1)?.contiguous()
        });
        let (key, value) = match self.cache.take() {
            Some((keys, values)) => {
                (Tensor::cat(&[keys, key?], 1)?, Tensor::cat(&[values, value?], 1)?)
            }
            None => (key?, value?),
        };
        let scores = (query?.matmul(&key.t()?)? / (self.head_size as f64).sqrt())?;
        let scores = scores.broadcast_add(&causal_mask(new, key.dim(1)?, x.device())?)?;
        let mixed = softmax(&scores)?.matmul(&value)?.transpose(0, 1)?.reshape((new, ()))?;
        self.cache = Some((key, value));
        self.output.forward(&mixed)
    }
}

/// Hides later tokens from each of the last `new` of `all`.
fn causal_mask(new: usize, all: usize, device: &Device) -> Result<Tensor> {
    let row = |own| (0..all).map(move |other| if other > own { f32::NEG_INFINITY } else { 0.0 });
    Tensor::from_iter((all - new..all).flat_map(row), device)?.reshape((new, all))
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)
}

struct Block {
    norms: [Norm; 2],
    attention: Attention,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(comm: Option<&Comm>, weights: &Weights, layer: usize) -> Result<Self> {
        let name = |part| format!("h.{layer}.{part}");
        Ok(Self {
            norms: [weights.norm(&name("ln_1"))?, weights.norm(&name("ln_2"))?],
            attention: Attention::new(comm, weights, &name("attn"))?,
            up: weights.linear(comm, Split::Columns, &name("mlp.c_fc"))?,
            down: weights.linear(comm, Split::Rows, &name("mlp.c_proj"))?,
        })
    }

    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let x = (x + self.attention.forward(&self.norms[0].forward(x)?)?)?;
        &x + self.down.forward(&self.up.forward(&self.norms[1].forward(&x)?)?.gelu()?)?
    }
}

pub(crate) struct Gpt2 {
    comm: Option<Comm>,
    words: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Norm,
    seen: usize,
}

impl Gpt2 {
    /// This rank's part of the model. With no communicator it is whole, and makes no call on ruccl.
    pub(crate) fn new(comm: Option<&Comm>, weights: &Weights) -> Result<Self> {
        let (heads, ranks) = (weights.heads, comm.map_or(1, Comm::world_size));
        if heads == 0 || !heads.is_multiple_of(ranks) {
            bail!("{heads} attention heads do not divide among {ranks} ranks");
        }
        Ok(Self {
            comm: comm.cloned(),
            words: weights.get("wte.weight")?,
            positions: weights.get("wpe.weight")?,
            blocks: (0..weights.layers)
                .map(|layer| Block::new(comm, weights, layer))
                .collect::<Result<_>>()?,
            norm: weights.norm("ln_f")?,
            seen: 0,
        })
    }

    /// Reads more tokens, and scores each word of the vocabulary as the next.
    pub(crate) fn logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let words = self.words.index_select(&Tensor::new(tokens, self.words.device())?, 0)?;
        let mut x = (words + self.positions.narrow(0, self.seen, tokens.len())?)?;
        self.seen += tokens.len();
        for block in &mut self.blocks {
            x = block.forward(&x)?;
        }
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?.t()?;
        let Some(comm) = &self.comm else { return self.words.matmul(&last)?.flatten_all() };

        // Few numbers divide GPT-2's 50,257 words, so the shares are uneven.
        let (size, rank, ranks) = (self.words.dim(0)?, comm.rank(), comm.world_size());
        let start = |rank| rank * size / ranks;
        let counts: Vec<usize> = (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect();
        let own = self.words.narrow(0, start(rank), counts[rank])?.matmul(&last)?;
        all_gather_v(comm, &own.flatten_all()?, 0, &counts, Loss::Replicated)
    }

    /// The `count` tokens that follow `prompt`, each the likeliest.
    pub(crate) fn generate(mut self, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
        let (len, room) = (prompt.len(), self.positions.dim(0)?);
        if len == 0 || len.saturating_add(count) > room {
            bail!("the model needs a prompt, and holds {room} tokens, not {len} and {count} more");
        }
        let (mut unread, mut generated) = (prompt.to_vec(), Vec::new());
        for _ in 0..count {
            unread = vec![self.logits(&unread)?.argmax(0)?.to_scalar()?];
            generated.extend(&unread);
        }
        Ok(generated)
    }
}
