//! Collectives on tensors and modules, held against the same sums done by one rank with burn alone.

mod copies;
mod gradients;
#[cfg(feature = "train")]
mod learner;
mod modules;
mod nonblocking;
mod refusals;
mod sharing;
mod values;

use burn_core::tensor::{Device, Tensor, TensorData};
use ruccl_inprocess::{Comm, Error, ErrorKind, Result, World};

fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&Comm) -> Result<T> + Sync) -> Vec<T> {
    World::cpu(ranks).with_strict_checks().run(|comm| body(&comm)).unwrap()
}

/// Repeatable multiples of 1/8 between -1 and 1, which add up exactly in any order.
fn random<const D: usize>(shape: [usize; D], seed: usize) -> Tensor<D> {
    let value = |index: usize| {
        let mixed = (index as u64 + ((seed as u64 + 1) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 60) as f32 / 8.0 - 1.0
    };
    let values = Vec::from_iter((0..shape.iter().product()).map(value));
    Tensor::from_data(TensorData::new(values, shape), &Device::flex())
}

fn leaf<const D: usize>(shape: [usize; D], seed: usize) -> Tensor<D> {
    random(shape, seed).autodiff().require_grad()
}

fn sum<const D: usize>(tensors: impl IntoIterator<Item = Tensor<D>>) -> Tensor<D> {
    tensors.into_iter().reduce(|total, next| total + next).unwrap()
}

#[track_caller]
fn assert_same<const D: usize>(actual: &Tensor<D>, expected: &Tensor<D>) {
    assert_eq!((actual.dims(), actual.dtype()), (expected.dims(), expected.dtype()));
    let elements = |tensor: &Tensor<D>| Vec::from_iter(tensor.to_data().iter::<f64>());
    assert_eq!(elements(actual), elements(expected));
}

#[track_caller]
fn assert_reports(error: &Error, kind: ErrorKind, parts: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}
