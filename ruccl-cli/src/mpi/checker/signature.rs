//! Type matching. Two buffers match if they have the same sequence of basic types, whatever their
//! memory layout.

use std::fmt;
use std::sync::Arc;

use ruccl_core::backend::Conflict;
use ruccl_mpi_sys::wire::Signature;

/// A count and a datatype.
#[derive(Clone, Debug)]
pub(super) struct Items {
    pub(super) count: usize,
    pub(super) signature: Arc<Signature>,
}

impl Items {
    /// The bytes of one item.
    fn size(&self) -> usize {
        self.signature.runs.iter().map(|(_, bytes)| bytes).sum()
    }

    pub(super) fn bytes(&self) -> usize {
        self.count * self.size()
    }

    /// Checks that `sent` is these items or, if it `may_be_shorter`, their beginning.
    pub(super) fn accept(&self, sent: &Self, may_be_shorter: bool) -> Result<(), Conflict> {
        let aspect = if !self.begins_like(sent) {
            "datatype"
        } else if sent.bytes() > self.bytes() || sent.bytes() < self.bytes() && !may_be_shorter {
            "count"
        } else {
            return Ok(());
        };
        Err(Conflict { aspect, given: sent.to_string(), expected: self.to_string() })
    }

    /// Whether the two have the same basic types, as far as the shorter goes.
    fn begins_like(&self, other: &Self) -> bool {
        let [own, others] = [&self.signature, &other.signature];
        if own.runs == others.runs || own.is_packed || others.is_packed {
            return true;
        }
        // Two periodic sequences that agree for the sum of their periods agree for ever.
        let mut bytes =
            self.bytes().min(other.bytes()).min(self.size().saturating_add(other.size()));
        let mut sequences = [self, other].map(Self::endless_runs);
        let mut runs = [None, None];
        while bytes > 0 {
            let [ours, theirs] = [0, 1].map(|side| runs[side].or_else(|| sequences[side].next()));
            let Some((ours, theirs)) = ours.zip(theirs).filter(|(a, b)| a.0 == b.0) else {
                return false;
            };
            let step = ours.1.min(theirs.1).min(bytes);
            runs = [ours, theirs].map(|(basic, left)| (left > step).then(|| (basic, left - step)));
            bytes -= step;
        }
        true
    }

    /// Each run's basic type and size in bytes.
    fn endless_runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let runs = &self.signature.runs;
        runs.iter()
            .cycle()
            .map(|&(basic, bytes)| (basic, if runs.len() == 1 { usize::MAX } else { bytes }))
    }
}

impl fmt::Display for Items {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.count, self.signature.text)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Random items, and the basic type of each of their bytes.
    fn random(rng: &mut Rng) -> (Items, Vec<usize>) {
        let one = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.usize(..2)));
        let runs = one.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())).collect();
        let signature = Arc::new(Signature { text: String::new(), runs, is_packed: false });
        let count = rng.usize(..7);
        (Items { count, signature }, one.repeat(count))
    }

    #[test]
    fn items_match_exactly_when_their_basic_types_do() {
        let mut matches = 0;
        for seed in 0..5000 {
            let rng = &mut Rng::with_seed(seed);
            let [(sent, given), (room, expected)] = [(); 2].map(|()| random(rng));
            assert_eq!(room.accept(&sent, false).is_ok(), given == expected, "seed {seed}");
            assert_eq!(
                room.accept(&sent, true).is_ok(),
                expected.starts_with(&given),
                "seed {seed}"
            );
            matches += usize::from(given.len() > 2 && expected.starts_with(&given));
        }
        assert!(matches > 20, "only {matches} pairs matched");
    }
}
