//! Random numbers that follow from the seed: first values, and the masks of dropout.
//!
//! candle's own generator cannot be seeded on the CPU. Here each element is a hash of a key and its index, so a
//! rank can make any piece, and make it again.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use ruccl_core::InProcessDevice;
use ruccl_tensor::training::Piece;

use super::parameters::{Parameters, State};

/// SplitMix64's output for the state `word`.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// A `piece` of the parameter `name`, whose whole has this `shape`.
pub(super) fn first_values(
    (seed, name): (u64, &str),
    (init, shape): (Init, &Shape),
    piece: &Piece,
    (dtype, device): (DType, &Device),
) -> Result<Tensor> {
    let (distribution, offset, scale) = match init {
        Init::Const(value) => return Tensor::ones(piece.dims(), dtype, device)? * value,
        Init::Randn { mean, stdev } => (NormalOrUniform::Normal, mean, stdev),
        Init::Uniform { lo, up } => {
            (NormalOrUniform::Uniform, (lo + up) / 2.0, (up - lo) / 12f64.sqrt())
        }
        Init::Kaiming { dist, fan, non_linearity } => {
            (dist, 0.0, non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt())
        }
    };
    let key = name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte)));
    let value = |index: usize| {
        let word = mix(key ^ mix(index as u64));
        let [a, b] =
            [word as u32, (word >> 32) as u32].map(|half| (f64::from(half) + 0.5) / 2f64.powi(32));
        // Both have the mean 0 and the variance 1.
        let standard = match distribution {
            NormalOrUniform::Normal => (-2.0 * a.ln()).sqrt() * (TAU * b).cos(),
            NormalOrUniform::Uniform => (a - 0.5) * 12f64.sqrt(),
        };
        (offset + scale * standard) as f32
    };
    let mut values = Vec::with_capacity(piece.dims().iter().product());
    values.extend(piece.runs().flatten().map(value));
    Tensor::from_vec(values, piece.dims(), device)?.to_dtype(dtype)
}

impl<D: InProcessDevice> Parameters<D> {
    /// Zeroes each element of `input` with this `probability`, and scales the others up to keep the mean.
    ///
    /// Use it in place of candle's dropout on a `tensor` or `shard` axis. The ranks of the `tensor` axis get the
    /// same mask, and a sharded layer gets it again when it is repeated. Masks follow from the seed and the step,
    /// and differ between layouts.
    pub fn dropout(&self, input: &Tensor, probability: f64) -> Result<Tensor> {
        if !(0.0..1.0).contains(&probability) {
            bail!(
                "the probability of dropout is {probability}, and must be at least 0 and below 1"
            );
        }
        let key = {
            let State { seed, steps, draws, .. } = &mut *self.state();
            *draws += 1;
            let parts = [*steps, self.batch_rank().0, self.stage().0].map(|part| part as u64);
            parts.into_iter().chain([*draws]).fold(mix(!*seed), |key, part| mix(key ^ part))
        };
        let is_kept = |index| mix(key ^ mix(index)) as f64 >= probability * 2f64.powi(64);
        let mask = (0..input.elem_count() as u64).map(|index| u8::from(is_kept(index)));
        let mask = Tensor::from_iter(mask, input.device())?
            .reshape(input.shape())?
            .to_dtype(input.dtype())?;
        input * (mask / (1.0 - probability))?
    }
}
