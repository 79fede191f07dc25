//! Comparing what a call left with what it should have.

use std::hash::{DefaultHasher, Hash, Hasher};

use ruccl_core::{CollectiveAlgorithm, CollectiveStats, Error, ErrorKind, ReduceOp, Result};

use super::arithmetic::{is_finite_float, is_nan, show};
use super::case::Case;
use super::reference::Contents;

/// A hash of one rank's buffers after a case, by which the two interfaces are compared.
#[derive(Debug)]
pub(super) struct ResultDigest {
    hash: u64,
    stats: CollectiveStats,
}

impl Case {
    pub(super) fn check_result(
        &self,
        rank: usize,
        before: &Contents,
        after: &Contents,
        stats: CollectiveStats,
    ) -> Result<ResultDigest> {
        let on_rank = |problem| failure(format!("on rank {rank}, {problem}")).with_ranks([rank]);
        self.compare("input", &after.input, &before.input, false).map_err(on_rank)?;
        if !self.is_order_sensitive || stats.algorithm == CollectiveAlgorithm::Direct {
            let expected = self.expected(rank, &before.output);
            self.compare("output", &after.output, &expected, self.op.is_some()).map_err(on_rank)?;
        } else if self.op == Some(ReduceOp::Mean) {
            self.check_finite(&after.output, &self.expected(rank, &before.output))
                .map_err(on_rank)?;
        }
        let mut hasher = DefaultHasher::new();
        after.hash(&mut hasher);
        Ok(ResultDigest { hash: hasher.finish(), stats })
    }

    /// Checks that a mean is finite where the reference's is, which holds in any order of the fold.
    fn check_finite(&self, found: &[u64], expected: &[u64]) -> Result<(), String> {
        let is_finite = |bits| is_finite_float(self.element, bits);
        let overflowed = |(&found, &expected)| is_finite(expected) && !is_finite(found);
        let Some(index) = found.iter().zip(expected).position(overflowed) else { return Ok(()) };
        Err(format!(
            "element {index} of the output is {}, but the mean of finite inputs is finite: about {}",
            show(self.element, found[index]),
            show(self.element, expected[index]),
        ))
    }

    fn compare(
        &self,
        buffer: &str,
        found: &[u64],
        expected: &[u64],
        any_nan: bool,
    ) -> Result<(), String> {
        let (element, len) = (self.element, found.len());
        if len != expected.len() {
            return Err(format!("the {buffer} has {len} elements, not {}", expected.len()));
        }
        let differ = |a, b| a != b && !(any_nan && is_nan(element, a) && is_nan(element, b));
        let mut wrong = (0..len).filter(|&index| differ(found[index], expected[index]));
        let Some(first) = wrong.next() else { return Ok(()) };
        Err(format!(
            "element {first} of the {buffer} is {}, not {}; {} of {len} are wrong",
            show(element, found[first]),
            show(element, expected[first]),
            1 + wrong.count(),
        ))
    }
}

pub(super) fn compare_interfaces(
    one_caller: &[ResultDigest],
    threads: &[ResultDigest],
) -> Result<()> {
    for (rank, (one, other)) in one_caller.iter().zip(threads).enumerate() {
        let problem = if one.hash != other.hash {
            "different bits".to_owned()
        } else if one.stats != other.stats {
            format!("{:?} and {:?}", one.stats, other.stats)
        } else {
            continue;
        };
        let problem = format!("on rank {rank}, InProcessCollective and World give {problem}");
        return Err(failure(problem).with_ranks([rank]));
    }
    Ok(())
}

pub(super) fn failure(message: String) -> Error {
    Error::new(ErrorKind::Other, message)
}
