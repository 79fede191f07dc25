//! The measured cells, and the CSV file that keeps them.

use std::fmt;
use std::path::Path;

use crate::cell::{Cell, Work};
use crate::peers::Peer;
use crate::{Result, three_digits};

/// Median seconds for one call. The file has microseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) cell: Cell,
    pub(crate) world: f64,
    pub(crate) one_caller: Option<f64>,
    pub(crate) limit: Option<f64>,
    /// For each of [`Peer::ALL`], its best configuration.
    pub(crate) peers: [Option<f64>; 4],
}

impl Row {
    pub(crate) fn header() -> String {
        let peers = Peer::ALL.map(Peer::name).join(",");
        format!("work,ranks,bytes,world,one-caller,limit,{peers},speed-up")
    }

    pub(crate) fn best_peer(&self) -> Option<(Peer, f64)> {
        let times = Peer::ALL.into_iter().zip(self.peers);
        times.filter_map(|(peer, time)| Some((peer, time?))).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    pub(crate) fn speed_up(&self) -> Option<f64> {
        Some(self.best_peer()?.1 / self.world)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split(',');
        let cell = Cell {
            work: fields.next()?.parse().ok()?,
            ranks: fields.next()?.parse().ok()?,
            bytes: fields.next()?.parse().ok()?,
        };
        let mut time = || match fields.next()? {
            "" => Some(None),
            micros => Some(Some(micros.parse::<f64>().ok()? / 1e6)),
        };
        let (world, one_caller, limit) = (time()??, time()?, time()?);
        Some(Self { cell, world, one_caller, limit, peers: [time()?, time()?, time()?, time()?] })
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Cell { work, ranks, bytes } = self.cell;
        write!(f, "{work},{ranks},{bytes}")?;
        let times = [Some(self.world), self.one_caller, self.limit].into_iter().chain(self.peers);
        let mut figures = times.map(|time| Some(time? * 1e6)).chain([self.speed_up()]);
        figures.try_for_each(|it| write!(f, ",{}", it.map(three_digits).unwrap_or_default()))
    }
}

/// Puts `rows` in the file at `path`, in place of the same cells, and returns all that it now holds.
pub(crate) fn update(path: &Path, mut rows: Vec<Row>) -> Result<Vec<Row>> {
    let text = if path.exists() { std::fs::read_to_string(path)? } else { String::new() };
    for line in text.lines().filter(|&line| line != Row::header()) {
        let old = Row::parse(line).ok_or(format!("{}: {line:?} is no cell", path.display()))?;
        if rows.iter().all(|row| row.cell != old.cell) {
            rows.push(old);
        }
    }
    let place = |work| Work::all().iter().position(|&known| known == work);
    rows.sort_by_key(|&Row { cell, .. }| (place(cell.work), cell.ranks, cell.bytes));
    let lines = [Row::header()].into_iter().chain(rows.iter().map(Row::to_string));
    std::fs::write(path, String::from_iter(lines.map(|line| line + "\n")))?;
    Ok(rows)
}
