//! The kernel for processors with AVX2 and F16C.

use std::arch::x86_64::{
    __cpuid, __m128i, __m256, __m256i, _MM_FROUND_TO_NEAREST_INT, _mm_sfence, _mm256_cvtph_ps,
    _mm256_cvtps_ph, _mm256_stream_si256,
};
use std::sync::LazyLock;

use super::block::Operator;
use super::fold::{InstructionSet, fold};
use super::formats::Format;
use super::store::Store;
use super::{Mode, Operands};

#[inline]
pub(super) fn is_supported() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Whether this is AMD's Zen 3 or 4, where `rep movsb` is ten times slower if its buffers have nearly the
/// same offset within their pages, as those on a heap often do.
#[inline]
pub(super) fn stalls_on_strings() -> bool {
    static STALLS: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe)]
        // SAFETY: every x86-64 processor has these two leaves.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
        vendor.to_le_bytes() == *b"Auth" && family == 0x19
    });
    *STALLS
}

pub(super) struct Avx2;

impl InstructionSet for Avx2 {
    type Half = F16c;

    #[target_feature(enable = "avx2,f16c")]
    unsafe fn fold<F: Format, O: Operator<F::Wide>, const N: usize>(
        operands: &Operands<'_>,
        mode: Mode<'_>,
    ) {
        // SAFETY: the operands are valid as `Kernel::run` requires, and the processor has AVX2.
        unsafe {
            fold::<F, O, Streamed, N>(operands, mode);
            if mode.streams {
                // Orders the streamed stores before whatever tells another thread of them.
                _mm_sfence();
            }
        }
    }
}

/// Writes whole cache lines past the caches, if asked to. Only [`Avx2::fold`] uses it.
struct Streamed;

impl Store for Streamed {
    const CAN_STREAM: bool = true;

    #[inline(always)]
    unsafe fn store<T: Copy>(to: *mut T, block: T, streams: bool) {
        // Part of a line would have to be merged with the rest in memory, which is far slower.
        let is_whole_lines = (to.addr() | size_of::<T>()).is_multiple_of(64);
        let (from, vectors) = ((&raw const block).cast::<__m256i>(), to.cast::<__m256i>());
        // SAFETY: `to` is valid for a `T`. Whole lines are whole, aligned vectors, blocks are arrays of
        // numbers with no padding, and `Avx2::fold` runs only where AVX2 is present.
        unsafe {
            if !(streams && is_whole_lines) {
                return to.write_unaligned(block);
            }
            for index in 0..size_of::<T>() / size_of::<__m256i>() {
                _mm256_stream_si256(vectors.add(index), from.add(index).read_unaligned());
            }
        }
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
            // SAFETY: `Avx2::fold` runs only where F16C is present.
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
