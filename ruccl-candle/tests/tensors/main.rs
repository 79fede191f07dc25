//! Collectives on tensors, held against the same sums done by one rank with candle alone.

mod averaging;
mod backward_order;
mod checkpoints;
mod copies;
mod gradients;
#[path = "../../examples/gpt2/model.rs"]
mod model;
mod nonblocking;
mod parallel;
mod refusals;
mod trainer;
mod training;
mod values;
mod variables;

use candle_core::{DType, Device, Result, Shape, Tensor};
use ruccl_inprocess::{Comm, World};

fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&Comm) -> Result<T> + Sync) -> Vec<T> {
    World::cpu(ranks)
        .with_strict_checks()
        .run(|comm| body(&comm).map_err(ruccl_candle::to_ruccl_error))
        .unwrap()
}

/// Repeatable multiples of 1/64 between -1 and 1, which add up exactly in any order.
fn random(shape: impl Into<Shape>, seed: usize) -> Tensor {
    let shape = shape.into();
    let value = |index: usize| {
        let mixed = (index as u64 + ((seed as u64 + 1) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 57) as f32 / 64.0 - 1.0
    };
    Tensor::from_vec((0..shape.elem_count()).map(value).collect(), shape, &Device::Cpu).unwrap()
}

fn sum(tensors: impl IntoIterator<Item = Tensor>) -> Tensor {
    tensors.into_iter().reduce(|total, next| (total + next).unwrap()).unwrap()
}

fn elements(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor) {
    assert_eq!((actual.dims(), actual.dtype()), (expected.dims(), expected.dtype()));
    assert!(elements(actual) == elements(expected), "{actual} is not {expected}");
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.dims(), expected.dims());
    let close = |(a, b): (f32, f32)| (a - b).abs() <= 1e-4 * (1.0 + b.abs());
    assert!(
        elements(actual).into_iter().zip(elements(expected)).all(close),
        "{actual} is not {expected}"
    );
}
