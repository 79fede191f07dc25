//! The kernel for processors with AVX2 and F16C.

use std::arch::x86_64::{
    __m128i, __m256, __m256i, _MM_FROUND_TO_NEAREST_INT, _mm_sfence, _mm256_cvtph_ps,
    _mm256_cvtps_ph, _mm256_stream_si256,
};

use super::Operands;
use super::fold::{InstructionSet, fold};
use super::formats::Format;
use super::operators::Operator;

#[inline]
pub(super) fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

pub(super) struct Avx2;

impl InstructionSet for Avx2 {
    type Half = F16c;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn fold<F: Format, O: Operator<F::Wide>, const N: usize>(operands: &Operands<'_>) {
        // SAFETY: the caller's promise.
        unsafe { fold::<F, O, N>(operands) }
    }
}

/// `f16`, converted eight at a time. Only [`Avx2::fold`] uses it.
pub(super) struct F16c;

impl Format for F16c {
    type Stored = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(block: [u16; N]) -> [f32; N] {
        by_eights(block, |eight| {
            // SAFETY: `Avx2::fold` runs only where F16C is present.
            bytemuck::cast::<__m256, _>(unsafe { _mm256_cvtph_ps(bytemuck::cast(eight)) })
        })
    }

    #[inline(always)]
    fn narrow<const N: usize>(block: [f32; N]) -> [u16; N] {
        by_eights(block, |eight| {
            // SAFETY: as above.
            let stored =
                unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(eight)) };
            bytemuck::cast::<__m128i, _>(stored)
        })
    }
}

/// Converts a block in groups of eight, padding a shorter one.
#[inline(always)]
fn by_eights<A: Copy + Default, B: Copy + Default, const N: usize>(
    block: [A; N],
    convert: impl Fn([A; 8]) -> [B; 8],
) -> [B; N] {
    let width = N.min(8);
    let mut result = [B::default(); N];
    for group in 0..N / width {
        let mut eight = [A::default(); 8];
        eight[..width].copy_from_slice(&block[group * width..][..width]);
        result[group * width..][..width].copy_from_slice(&convert(eight)[..width]);
    }
    result
}

/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`], on a processor with AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn stream(source: *const u8, destination: *mut u8, bytes: usize) {
    // Only whole cache lines are streamed: a partial one would be read back from memory.
    const LINE: usize = 64;
    let head = destination.align_offset(LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // SAFETY: all three parts lie within both buffers, and the middle one is aligned. The fence
    // orders the streamed stores before whatever tells another thread of them.
    unsafe {
        destination.copy_from_nonoverlapping(source, head);
        for offset in (head..tail).step_by(LINE) {
            let [low, high] = source.add(offset).cast::<[__m256i; 2]>().read_unaligned();
            let line = destination.add(offset).cast::<__m256i>();
            _mm256_stream_si256(line, low);
            _mm256_stream_si256(line.add(1), high);
        }
        destination.add(tail).copy_from_nonoverlapping(source.add(tail), bytes - tail);
        _mm_sfence();
    }
}
