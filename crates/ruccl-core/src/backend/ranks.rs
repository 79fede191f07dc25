//! Writing sets of ranks briefly.

use std::fmt;

/// Prints ascending ranks with their runs joined.
///
/// ```
/// use ruccl_core::backend::RankList;
///
/// assert_eq!(RankList(&[0, 1, 2, 5]).to_string(), "ranks 0-2, 5");
/// assert_eq!(RankList(&[7]).to_string(), "rank 7");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        f.pad(&format!("{noun} {}", runs.collect::<Vec<_>>().join(", ")))
    }
}
