//! Random numbers for schedules and test values. A seed must mean the same on every platform, whatever a
//! dependency does.

/// SplitMix64's output for this seed and position.
pub(crate) fn hash(seed: u64, index: usize) -> u64 {
    let mut x =
        seed.wrapping_add((index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The outputs for one seed, in order.
#[derive(Default)]
pub(crate) struct SplitMix64 {
    seed: u64,
    drawn: usize,
}

impl SplitMix64 {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    /// One of `0..bound`, which must not be empty.
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.drawn += 1;
        (hash(self.seed, self.drawn - 1) % bound as u64) as usize
    }
}
