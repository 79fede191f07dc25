//! Random numbers for schedules.

/// A seed must mean the same schedule on every platform, whatever a dependency does.
#[derive(Default)]
pub(crate) struct SplitMix64(pub(crate) u64);

impl SplitMix64 {
    /// One of `0..bound`, which must not be empty.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |bits: u64, shift: u32, by: u64| (bits ^ (bits >> shift)).wrapping_mul(by);
        let bits = mix(mix(self.0, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
        (mix(bits, 31, 1) % bound as u64) as usize
    }
}
