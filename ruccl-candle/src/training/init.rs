//! First values that are the same in every layout.
//!
//! Each element is a hash of the seed, the parameter's name and the element's index in the whole tensor. So a
//! rank makes only its own piece.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use ruccl_tensor::training::Piece;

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
