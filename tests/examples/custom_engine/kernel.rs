//! The accelerator's own folds, which are few.

use ruccl_inprocess::{ElementType, ReduceOp};

/// Combines two elements of four bytes.
pub(crate) type Fold = fn([u8; 4], [u8; 4]) -> [u8; 4];

pub(crate) fn fold_for(element: ElementType, op: ReduceOp) -> Option<Fold> {
    match (element, op) {
        (ElementType::F32, ReduceOp::Sum) => {
            Some(|a, b| (f32::from_ne_bytes(a) + f32::from_ne_bytes(b)).to_ne_bytes())
        }
        (ElementType::I32, ReduceOp::Max) => {
            Some(|a, b| i32::from_ne_bytes(a).max(i32::from_ne_bytes(b)).to_ne_bytes())
        }
        _ => None,
    }
}

/// Folds `sources` in order. A single one is copied, and needs no `fold`.
pub(crate) fn run(fold: Option<Fold>, mut sources: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let mut totals = sources.next().unwrap_or_default();
    let Some(fold) = fold else { return totals };
    for source in sources {
        for (total, next) in totals.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
            *total = fold(*total, *next);
        }
    }
    totals
}
