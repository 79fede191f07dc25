//! Writing sets of ranks briefly.

use std::fmt;

const RUNS_SHOWN: usize = 16;

/// Prints a sorted list of ranks, with consecutive ranks as ranges. After 16 ranges, it only counts
/// the rest.
///
/// ```
/// use ruccl_core::backend::RankList;
///
/// assert_eq!(RankList(&[0, 1, 2, 5]).to_string(), "ranks 0-2, 5");
/// assert_eq!(RankList(&[7]).to_string(), "rank 7");
///
/// let even: Vec<usize> = (0..100).step_by(2).collect();
/// assert!(RankList(&even).to_string().ends_with("28, 30 and 34 more"));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut runs = self.0.chunk_by(|a, b| a + 1 == *b);
        let shown = runs.by_ref().take(RUNS_SHOWN).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let noun = if self.0.len() == 1 { "rank" } else { "ranks" };
        let shown = format!("{noun} {}", shown.collect::<Vec<_>>().join(", "));
        match runs.flatten().count() {
            0 => f.pad(&shown),
            rest => f.pad(&format!("{shown} and {rest} more")),
        }
    }
}
