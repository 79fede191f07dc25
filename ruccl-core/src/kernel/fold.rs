//! The fold loop, and the table of its instances.

use std::ops::Range;

use super::block::Operator;
use super::formats::{Brain, Exact, Format, Half, Plain};
use super::mean::FiniteMean;
use super::operators::{And, Max, Mean, Min, Or, Product, Sum, Xor};
use super::store::{Cached, Store};
use super::{Fold, Fp8, Mode, Operands};
use crate::{ElementType, ReduceOp};

/// A set of processor features to compile the loop for.
pub(super) trait InstructionSet {
    type Half: Format<Wide = f32>;

    /// # Safety
    ///
    /// As for [`Kernel::run`](super::Kernel::run), on a processor with these features.
    unsafe fn fold<F: Format, O: Operator<F::Wide>, const N: usize>(
        operands: &Operands<'_>,
        mode: Mode<'_>,
    );
}

pub(super) struct Portable;

impl InstructionSet for Portable {
    type Half = Half;

    unsafe fn fold<F: Format, O: Operator<F::Wide>, const N: usize>(
        operands: &Operands<'_>,
        mode: Mode<'_>,
    ) {
        // SAFETY: the operands are valid as `Kernel::run` requires, and this needs no special instructions.
        unsafe { fold::<F, O, Cached, N>(operands, mode) }
    }
}

/// Chooses the instance. Each has 256 bytes of accumulators, which stay in registers across all
/// the sources.
#[inline]
pub(super) fn select<S: InstructionSet>(element: ElementType, op: ReduceOp) -> Fold {
    macro_rules! instance {
        ($format:ty, $operator:ident, $wide:ty) => {
            S::fold::<$format, $operator, { 256 / size_of::<$wide>() }>
        };
    }
    macro_rules! float {
        ($format:ty, $wide:ty) => {
            match op {
                ReduceOp::Product => instance!($format, Product, $wide),
                ReduceOp::Min => instance!($format, Min, $wide),
                ReduceOp::Max => instance!($format, Max, $wide),
                ReduceOp::Mean => instance!($format, FiniteMean, $wide),
                _ => instance!($format, Sum, $wide),
            }
        };
    }
    macro_rules! integer {
        ($type:ty, $unsigned:ty) => {
            match op {
                ReduceOp::Product => instance!(Plain<$unsigned>, Product, $type),
                ReduceOp::Min => instance!(Plain<$type>, Min, $type),
                ReduceOp::Max => instance!(Plain<$type>, Max, $type),
                // Division does not vectorise, so a wide block would only be more code.
                ReduceOp::Mean => S::fold::<Exact<$type>, Mean, 8>,
                _ => instance!(Plain<$unsigned>, Sum, $type),
            }
        };
    }
    match (element, op) {
        (_, ReduceOp::BitAnd) => instance!(Plain<u8>, And, u8),
        (_, ReduceOp::BitXor) => instance!(Plain<u8>, Xor, u8),
        (_, ReduceOp::BitOr) | (ElementType::Bool, _) => instance!(Plain<u8>, Or, u8),
        (ElementType::F32, _) => float!(Plain<f32>, f32),
        (ElementType::F64, _) => float!(Plain<f64>, f64),
        (ElementType::F16, _) => float!(S::Half, f32),
        (ElementType::Bf16, _) => float!(Brain, f32),
        (ElementType::I8, _) => integer!(i8, u8),
        (ElementType::I16, _) => integer!(i16, u16),
        (ElementType::I32, _) => integer!(i32, u32),
        (ElementType::I64, _) => integer!(i64, u64),
        (ElementType::U8, _) => integer!(u8, u8),
        (ElementType::U16, _) => integer!(u16, u16),
        (ElementType::U32, _) => integer!(u32, u32),
        (ElementType::U64, _) => integer!(u64, u64),
        _ => select_other(element, op),
    }
}

/// The instance for an 8-bit float or a complex product. Few programs have these, so they are compiled once,
/// here, and portably.
#[inline(never)]
fn select_other(element: ElementType, op: ReduceOp) -> Fold {
    fn fp8<F: Format<Wide = f32>>(op: ReduceOp) -> Fold {
        match op {
            ReduceOp::Product => Portable::fold::<F, Product, 64>,
            ReduceOp::Min => Portable::fold::<F, Min, 64>,
            ReduceOp::Max => Portable::fold::<F, Max, 64>,
            ReduceOp::Mean => Portable::fold::<F, FiniteMean, 64>,
            _ => Portable::fold::<F, Sum, 64>,
        }
    }
    match element {
        ElementType::F8E4M3 => fp8::<Fp8<3>>(op),
        ElementType::F8E5M2 => fp8::<Fp8<2>>(op),
        ElementType::Complex32 => Portable::fold::<Plain<[f32; 2]>, Product, 16>,
        _ => Portable::fold::<Plain<[f64; 2]>, Product, 8>,
    }
}

/// Folds in blocks of `N` elements, and the rest in shorter ones.
///
/// # Safety
///
/// As for [`Kernel::run`](super::Kernel::run).
#[inline(always)]
pub(super) unsafe fn fold<F: Format, O: Operator<F::Wide>, S: Store, const N: usize>(
    operands: &Operands<'_>,
    Mode { streams, scans, weights }: Mode<'_>,
) {
    // Large heap buffers share one misalignment, with which every other vector would straddle two
    // cache lines. So the wide blocks start on a line of the first destination.
    let to_line = operands.destinations.first().map_or(0, |first| first.align_offset(64));
    let is_worthwhile = operands.bytes >= 2048 && to_line.is_multiple_of(size_of::<F::Stored>());
    let head = if is_worthwhile { to_line } else { 0 };
    // SAFETY: the operands are valid, and the ranges are whole elements within their length.
    unsafe {
        if scans {
            let done = scan_blocks::<F, O, S, N>(operands, head..operands.bytes, streams);
            for rest in [0..head, done..operands.bytes] {
                scan_blocks::<F, O, Cached, 1>(operands, rest, false);
            }
        } else {
            fold_short::<F, O>(operands, weights, 0..head);
            // Work that stays in the caches is fast enough to notice a test for each store.
            let rest = head..operands.bytes;
            let done = match streams && S::CAN_STREAM {
                true => fold_blocks::<F, O, S, N>(operands, weights, rest, true),
                false => fold_blocks::<F, O, Cached, N>(operands, weights, rest, false),
            };
            fold_short::<F, O>(operands, weights, done..operands.bytes);
        }
    }
}

/// Folds a range in blocks of about one small vector, and then singly.
///
/// # Safety
///
/// As for [`fold_blocks`].
#[inline(always)]
unsafe fn fold_short<F: Format, O: Operator<F::Wide>>(
    operands: &Operands<'_>,
    weights: &[usize],
    range: Range<usize>,
) {
    // SAFETY: the operands are valid, and each call gets a part of `range`, which is within them.
    unsafe {
        let done = match size_of::<F::Stored>() {
            1 => fold_blocks::<F, O, Cached, 16>(operands, weights, range.clone(), false),
            2 => fold_blocks::<F, O, Cached, 8>(operands, weights, range.clone(), false),
            _ => fold_blocks::<F, O, Cached, 4>(operands, weights, range.clone(), false),
        };
        fold_blocks::<F, O, Cached, 1>(operands, weights, done..range.end, false);
    }
}

/// Folds as many whole blocks as there are in a range of bytes, and returns where they end.
///
/// # Safety
///
/// As for [`Kernel::run`](super::Kernel::run), with the range within the length.
#[inline(always)]
unsafe fn fold_blocks<F: Format, O: Operator<F::Wide>, S: Store, const N: usize>(
    &operands: &Operands<'_>,
    weights: &[usize],
    Range { start: mut offset, end }: Range<usize>,
    streams: bool,
) -> usize {
    if operands.sources.is_empty() {
        return end;
    }
    while end - offset >= size_of::<[F::Stored; N]>() {
        // SAFETY: the block lies within every operand, as the loop's condition shows.
        unsafe { O::fold_block::<F, S, N>(operands, weights, offset, streams) };
        offset += size_of::<[F::Stored; N]>();
    }
    offset
}

/// Like [`fold_blocks`], for a scan.
///
/// # Safety
///
/// As for [`Kernel::scan`](super::Kernel::scan), with the range within the length.
#[inline(always)]
unsafe fn scan_blocks<F: Format, O: Operator<F::Wide>, S: Store, const N: usize>(
    &operands: &Operands<'_>,
    Range { start: mut offset, end }: Range<usize>,
    streams: bool,
) -> usize {
    while end - offset >= size_of::<[F::Stored; N]>() {
        // SAFETY: the block lies within every operand, as the loop's condition shows.
        unsafe { O::scan_block::<F, S, N>(operands, offset, streams) };
        offset += size_of::<[F::Stored; N]>();
    }
    offset
}
