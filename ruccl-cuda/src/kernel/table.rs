//! The list of transfers that a launch reads. Its layout must match `Transfer` in
//! `kernels/fold.cu`.

use cudarc::driver::LaunchConfig;
use ruccl_core::{Error, ErrorKind, Result};

/// The bytes of the kernel's widest access, which must be aligned to its size.
pub(crate) const PACK: u64 = 16;

const WORDS_PER_HEADER: usize = 4;
const THREADS_PER_BLOCK: u64 = 256;
/// CUDA's limit on a grid's second dimension.
const MAX_ROWS: u64 = 65_535;
/// Beyond about this many blocks, threads loop instead; but a row may always fill a large GPU.
const MAX_BLOCKS: u64 = 1 << 16;
const BLOCKS_TO_FILL_A_GPU: u64 = 1 << 10;

/// Transfers between device addresses.
pub(crate) struct TransferTable {
    element_size: u64,
    headers: Vec<Header>,
    /// For each transfer, the addresses of its operands and then any weights.
    operands: Vec<u64>,
}

#[derive(Debug, PartialEq)]
struct Header {
    packs: u64,
    singles: u64,
    divisor: usize,
    sources: usize,
    destinations: usize,
    weights: usize,
}

impl TransferTable {
    pub(crate) fn new(element_size: usize) -> Self {
        Self { element_size: element_size as u64, headers: Vec::new(), operands: Vec::new() }
    }

    /// Adds a transfer of `bytes` bytes, unless it has nothing to read or nowhere to write. A mean of
    /// floats needs a weight for each source.
    pub(crate) fn push(
        &mut self,
        bytes: u64,
        divisor: usize,
        weights: &[usize],
        from: &[u64],
        to: &[u64],
    ) {
        let (Some(first), Some(_)) = (from.first(), to.first()) else { return };
        let operands = || from.iter().chain(to);
        let aligned_alike = operands().all(|address| address % PACK == first % PACK);
        let head = first.wrapping_neg() % PACK;
        let packs = if aligned_alike { bytes.saturating_sub(head) / PACK } else { 0 };
        self.headers.push(Header {
            packs,
            singles: (bytes - packs * PACK) / self.element_size,
            divisor,
            sources: from.len(),
            destinations: to.len(),
            weights: weights.len(),
        });
        self.operands.extend(operands());
        self.operands.extend(weights.iter().map(|&weight| weight as u64));
    }

    /// A row of blocks for each transfer, wide enough for the longest; `None` if there is no work.
    pub(super) fn launch_shape(&self) -> Option<LaunchConfig> {
        let threads = self.headers.iter().map(|header| header.packs.max(header.singles));
        let threads = threads.max().filter(|&threads| threads > 0)?;
        let rows = MAX_ROWS.min(self.headers.len() as u64);
        let widest = BLOCKS_TO_FILL_A_GPU.max(MAX_BLOCKS / rows);
        Some(LaunchConfig {
            grid_dim: (threads.div_ceil(THREADS_PER_BLOCK).min(widest) as u32, rows as u32, 1),
            block_dim: (threads.min(THREADS_PER_BLOCK) as u32, 1, 1),
            shared_mem_bytes: 0,
        })
    }

    /// The table's words, and the number of transfers.
    pub(super) fn encode(&self) -> Result<(Vec<u64>, u32)> {
        let mut operands = WORDS_PER_HEADER * self.headers.len();
        let mut words = Vec::with_capacity(operands + self.operands.len());
        for header in &self.headers {
            let counts = pair(header.sources, header.destinations)?;
            words.extend([header.packs, header.singles, pair(operands, header.divisor)?, counts]);
            operands += header.sources + header.destinations + header.weights;
        }
        words.extend(&self.operands);
        Ok((words, narrow(self.headers.len())?))
    }
}

fn pair(low: usize, high: usize) -> Result<u64> {
    Ok(u64::from(narrow(low)?) | u64::from(narrow(high)?) << 32)
}

fn narrow(count: usize) -> Result<u32> {
    u32::try_from(count).map_err(|_| {
        Error::new(ErrorKind::TooLarge, format!("{count} operands are too many for one launch"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packs_and_singles(bytes: u64, from: u64, to: u64) -> (u64, u64) {
        let mut table = TransferTable::new(4);
        table.push(bytes, 1, &[], &[from], &[to]);
        (table.headers[0].packs, table.headers[0].singles)
    }

    #[test]
    fn uses_wide_accesses_wherever_the_operands_are_aligned_alike() {
        assert_eq!(packs_and_singles(64, 256, 512), (4, 0));
        assert_eq!(packs_and_singles(64, 260, 516), (3, 4));
        assert_eq!(packs_and_singles(8, 260, 516), (0, 2));
        assert_eq!(packs_and_singles(64, 256, 516), (0, 16));
    }

    #[test]
    fn keeps_the_grid_within_cudas_limits() {
        let mut table = TransferTable::new(1);
        (0..70_000).for_each(|_| table.push(1 << 40, 1, &[], &[0], &[1]));
        let shape = table.launch_shape().unwrap();
        assert_eq!((shape.grid_dim, shape.block_dim), ((1024, 65_535, 1), (256, 1, 1)));
    }
}
