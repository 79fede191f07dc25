//! A record and its traffic as text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::{Record, RecordedCall, Traffic};

/// A table of more ranks than this would not fit a screen, so runs of ranks share a row.
const MOST_ROWS: usize = 16;

/// The calls of one method at one site.
#[derive(Default)]
struct Row {
    /// For each rank, the number of its calls and their predicted time.
    ranks: BTreeMap<usize, (usize, Duration)>,
    algorithms: BTreeSet<String>,
    largest: usize,
    transferred: usize,
    inter_node: usize,
}

impl Row {
    fn add(&mut self, call: &RecordedCall) {
        let (count, time) = self.ranks.entry(call.rank).or_default();
        *count += 1;
        *time = time.saturating_add(call.predicted.unwrap_or_default());
        self.largest = self.largest.max(call.bytes);
        if let Some(stats) = call.counted_stats() {
            self.algorithms.insert(stats.algorithm.to_string());
            self.transferred = self.transferred.saturating_add(stats.transferred_bytes);
            self.inter_node = self.inter_node.saturating_add(stats.inter_node_bytes);
        }
    }

    fn cells(self) -> [String; 7] {
        let most_calls = self.ranks.values().map(|&(count, _)| count).max().unwrap_or(0);
        let longest = self.ranks.values().map(|&(_, time)| time).max().unwrap_or_default();
        [
            self.ranks.len().to_string(),
            most_calls.to_string(),
            size(self.largest),
            Vec::from_iter(self.algorithms).join(", "),
            size(self.transferred),
            size(self.inter_node),
            if longest.is_zero() { "-".to_owned() } else { format!("{longest:.1?}") },
        ]
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (calls, ranks) = (self.calls.len(), self.world_size());
        let (moved, far) = (size(self.transferred_bytes()), size(self.inter_node_bytes()));
        write!(f, "{calls} calls on {ranks} ranks moved {moved}, {far} between nodes")?;
        if let Some(time) = self.predicted_time() {
            write!(f, ", in a predicted {time:.1?}")?;
        }
        match self.calls.iter().filter(|call| call.error.is_some()).count() {
            0 => {}
            failed => write!(f, "; {failed} failed")?,
        }

        let mut lines: BTreeMap<_, Row> = BTreeMap::new();
        for call in &self.calls {
            lines.entry((call.site.file(), call.site.line(), call.method)).or_default().add(call);
        }
        let heads =
            ["call", "ranks", "times", "largest", "algorithm", "moved", "inter-node", "predicted"];
        let mut rows = vec![heads.map(String::from).to_vec()];
        rows.extend(lines.into_iter().map(|((file, line, method), calls)| {
            [format!("{method} at {file}:{line}")].into_iter().chain(calls.cells()).collect()
        }));
        let columns = heads.len() - usize::from(!self.has_topology);
        write!(f, "\n{}", align(&rows, columns))
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = Vec::from_iter(0..self.ranks);
        let width = if f.alternate() { 1 } else { self.ranks.div_ceil(MOST_ROWS) };
        let runs = || ranks.chunks(width);
        let name = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let between = |senders: &[usize], receivers: &[usize]| {
            let sent =
                |&from: &usize| self.rows[from].range(receivers[0]..receivers[0] + receivers.len());
            size(senders.iter().flat_map(sent).fold(0, |all, (_, &it)| it.saturating_add(all)))
        };
        let mut rows = vec![["from\\to".to_owned()].into_iter().chain(runs().map(name)).collect()];
        rows.extend(runs().map(|from| {
            [name(from)].into_iter().chain(runs().map(|to| between(from, to))).collect()
        }));
        f.write_str(&align(&rows, runs().len() + 1))
    }
}

/// Bytes in decimal units, as links are rated.
fn size(bytes: usize) -> String {
    let units = [(1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(unit, _)| bytes as f64 >= unit) {
        Some((unit, name)) => format!("{:.1} {name}", bytes as f64 / unit),
        None => format!("{bytes} B"),
    }
}

/// The first `columns` of each row, the first to the left and the others to the right.
fn align(rows: &[Vec<String>], columns: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..columns).filter_map(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:>width$}"));
        format!("{:1$}{2}", row[0], widths[0], cells.collect::<String>())
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
