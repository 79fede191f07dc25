//! Formatting for reports: tables of ranks, and positions of elements.

use std::collections::HashMap;
use std::fmt::Write;

use super::RankList;

/// Reports list this many lines, and count the rest.
const LINES_SHOWN: usize = 16;

pub(super) fn sorted(ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut ranks: Vec<usize> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks
}

/// The ranks that have each text, ordered by their lowest rank.
pub(super) fn group<T: AsRef<str>>(
    texts: impl IntoIterator<Item = (usize, T)>,
) -> Vec<(String, Vec<usize>)> {
    let mut groups: HashMap<String, Vec<usize>> = HashMap::new();
    for (rank, text) in texts {
        groups.entry(text.as_ref().to_owned()).or_default().push(rank);
    }
    let mut groups: Vec<_> =
        groups.into_iter().map(|(text, ranks)| (text, sorted(ranks))).collect();
    groups.sort_unstable_by(|a, b| (a.1[0], &a.0).cmp(&(b.1[0], &b.0)));
    groups
}

/// Formats indented lines for a report. Ranks that have the same text share a line.
#[doc(hidden)]
pub fn table<T: AsRef<str>>(texts: impl IntoIterator<Item = (usize, T)>) -> String {
    let lines =
        group(texts).into_iter().map(|(text, ranks)| format!("{}: {text}", RankList(&ranks)));
    indent(lines.collect())
}

pub(super) fn indent(lines: Vec<String>) -> String {
    let mut text = String::new();
    for line in lines.iter().take(LINES_SHOWN) {
        let _ = write!(text, "\n  {line}");
    }
    if lines.len() > LINES_SHOWN {
        let _ = write!(text, "\n  and {} more lines", lines.len() - LINES_SHOWN);
    }
    text
}

/// Formats a flat `index` as a position in a buffer of this `shape`.
#[doc(hidden)]
pub fn position(mut index: usize, shape: &[usize]) -> String {
    if shape.is_empty() {
        return index.to_string();
    }
    let mut position = shape.to_vec();
    for coordinate in position.iter_mut().rev() {
        // A buffer may state a shape that does not fit its length.
        let len = (*coordinate).max(1);
        (index, *coordinate) = (index / len, index % len);
    }
    format!("{position:?}")
}
