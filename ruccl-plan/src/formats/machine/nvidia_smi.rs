//! The table that `nvidia-smi topo -m` prints, as people paste it.
//!
//! It says how each GPU reaches every other GPU and each network card, and gives no speeds.

use std::collections::BTreeMap;

use super::{Card, Device, Gpu, MAX_GPUS, Machine, speeds, within};
use crate::formats::{FormatError, Result};

/// The most NVLinks that any GPU has. A row that adds up to more counts the same links for each peer.
const MAX_NVLINKS: u32 = 18;
/// The most GPUs and cards in a table.
const MAX_COLUMNS: usize = 4 * MAX_GPUS;
/// 16 lanes of PCI Express 4.0.
const PCI_SPEED: f64 = 24.0;

/// How two devices are connected. The PCI paths are in order of length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cell {
    /// `X`.
    Itself,
    /// `PIX`.
    OneSwitch,
    /// `PXB`.
    Switches,
    /// `PHB` and `NODE`.
    OneSocket,
    /// `SYS`, which older drivers call `SOC`.
    Sockets,
    /// `NV4` and so on. It hides the PCI path.
    NvLinks(u32),
}

impl Cell {
    fn parse(word: &str) -> Option<Self> {
        Some(match word.to_ascii_uppercase().as_str() {
            "X" => Self::Itself,
            "PIX" => Self::OneSwitch,
            "PXB" => Self::Switches,
            "PHB" | "NODE" => Self::OneSocket,
            "SYS" | "SOC" => Self::Sockets,
            word => Self::NvLinks(
                word.strip_prefix("NV")?.parse::<u8>().ok().filter(|&n| n > 0)?.into(),
            ),
        })
    }
}

/// A GPU's line.
struct Row {
    /// Where it starts in the text.
    offset: usize,
    label: String,
    cells: Vec<Cell>,
    /// The words after the cells, from the columns `CPU Affinity` and `NUMA Affinity`.
    rest: Vec<String>,
}

impl Row {
    /// What identifies the GPU's NUMA node: the first of its cores or else its number, if known.
    fn affinity(&self) -> Option<&String> {
        self.rest.iter().find(|word| word.starts_with(|c: char| c.is_ascii_digit()))
    }
}

/// The words of a line, without what terminals, Markdown and spreadsheets put around them.
fn words(line: &str) -> impl Iterator<Item = &str> {
    // A colour code is `ESC[`, numbers and `m`. Pasting often loses the `ESC`.
    let uncoloured = line.split('[').enumerate().map(|(index, piece)| {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        rest.strip_prefix('m').filter(|_| index > 0).unwrap_or(piece)
    });
    let is_gap = |c: char| !c.is_ascii_alphanumeric() && !"_-/".contains(c);
    let words = uncoloured.flat_map(move |piece| piece.split(is_gap));
    words.filter(|word| word.contains(|c: char| c.is_ascii_alphanumeric()))
}

fn is_gpu(word: &str) -> bool {
    let number = word.strip_prefix("GPU").or(word.strip_prefix("gpu"));
    number.is_some_and(|number| number.parse::<u16>().is_ok())
}

/// The words of each line from its first GPU on, which passes over a log's prefix, with its offset.
fn gpu_lines(text: &str) -> impl Iterator<Item = (usize, Vec<&str>)> {
    let lines = text.split_inclusive(['\n', '\r']).scan(0, |end, line| {
        let offset = std::mem::replace(end, *end + line.len());
        let words = words(line).skip_while(|word| !is_gpu(word)).take(2 * MAX_COLUMNS);
        Some((offset, Vec::from_iter(words)))
    });
    lines.filter(|(_, words)| !words.is_empty())
}

fn is_row(words: &[&str]) -> bool {
    words.get(1).is_some_and(|word| Cell::parse(word).is_some())
}

/// Whether some line is a row of such a table.
pub(in crate::formats) fn is_table(text: &str) -> bool {
    gpu_lines(text).any(|(_, words)| is_row(&words))
}

/// The offset of the first line that is the heading of such a table.
pub(in crate::formats) fn find_heading(text: &str) -> Option<usize> {
    let is_column = |word: &&str| is_gpu(word) || ["CPU", "NIC0", "mlx5_0"].contains(word);
    gpu_lines(text).find(|(_, words)| words.get(1).is_some_and(is_column)).map(|line| line.0)
}

pub(in crate::formats) fn read(text: &str) -> Result<(Machine, Vec<String>)> {
    let (mut lines, mut heading) = (gpu_lines(text).peekable(), Vec::new());
    while let Some((_, words)) = lines.next_if(|(_, words)| !is_row(words)) {
        // The columns of devices end at `CPU Affinity`, `NUMA Affinity` or `GPU NUMA ID`.
        let is_device =
            |word: &&str| !["CPU", "NUMA", "GPU"].iter().any(|it| it.eq_ignore_ascii_case(word));
        heading = words.into_iter().take_while(is_device).collect();
    }
    let gpus = heading.iter().take_while(|word| is_gpu(word)).count();
    within("GPUs in one machine", gpus, MAX_GPUS)?;
    within("columns of devices", heading.len(), MAX_COLUMNS)?;
    let mut all_rows = lines.filter(|(_, words)| is_row(words)).map(|(offset, words)| {
        let cells: Vec<_> = words[1..].iter().map_while(|word| Cell::parse(word)).collect();
        let rest = words[1 + cells.len()..].iter().take(2).map(|&word| word.to_owned()).collect();
        Row { offset, label: words[0].to_owned(), cells, rest }
    });
    // One at least, so that an error about the heading has a place.
    let rows: Vec<Row> = all_rows.by_ref().take(gpus.max(1)).collect();
    check(&heading, gpus, &rows).map_err(|(row, problem)| {
        FormatError::malformed(problem).at(text, rows.get(row).map_or(0, |row| row.offset))
    })?;
    let mut warnings = vec![
        "the table gives no speeds, so all are guesses; `ruccl plan topology` lists them"
            .to_owned(),
    ];
    // Reports often go on with the table of `topo -p2p`, whose rows have only the X in common.
    if all_rows.any(|row| row.cells.len() > 1) {
        warnings
            .push(format!("only the first table, of {gpus} GPUs, is read; more rows follow it"));
    }
    Ok((machine(&heading, &rows)?, warnings))
}

/// Checks that the table is whole. An error has the index of the row at fault.
fn check(heading: &[&str], gpus: usize, rows: &[Row]) -> Result<(), (usize, String)> {
    if gpus == 0 {
        let problem = "the table lacks its heading, the line that starts with GPU0";
        return Err((0, problem.to_owned()));
    }
    for (index, Row { label, cells, rest, .. }) in rows.iter().enumerate() {
        let problem = if !label.eq_ignore_ascii_case(heading[index]) {
            format!("the row of {} should be here, not that of {label}", heading[index])
        } else if cells.len() != heading.len() {
            let next = rest.first().map(|word| format!(" before {word:?}")).unwrap_or_default();
            format!(
                "the row of {label} has {} connections{next}, but the heading has {} devices; \
                 this must be the output of `nvidia-smi topo -m`, with no line wrapped",
                cells.len(),
                heading.len()
            )
        } else if cells
            .iter()
            .enumerate()
            .any(|(at, &cell)| (cell == Cell::Itself) != (at == index))
        {
            format!("the row of {label} must have an X in its own column, and only there")
        } else if let Some(other) = (0..index).find(|&at| cells[at] != rows[at].cells[index]) {
            format!("the rows of {} and {label} disagree about their connection", heading[other])
        } else {
            continue;
        };
        return Err((index, problem));
    }
    match heading[..gpus].get(rows.len()) {
        Some(missing) => Err((
            rows.len().saturating_sub(1),
            format!("the table ends before the row of {missing}"),
        )),
        None => Ok(()),
    }
}

fn machine(heading: &[&str], rows: &[Row]) -> Result<Machine> {
    let mut machine = Machine::new();
    let parents = add_pci_tree(&mut machine, heading.len(), rows)?;
    let link_speed = speeds::nvlink(80);
    for (row, &parent) in rows.iter().zip(&parents) {
        let (name, parent) = (row.label.clone(), Some(parent));
        let device = machine.add_device(Device { name, parent, speed: PCI_SPEED, host: 0 })?;
        let counts =
            row.cells[..rows.len()].iter().enumerate().filter_map(|(peer, cell)| match cell {
                Cell::NvLinks(count) => Some((peer, *count)),
                _ => None,
            });
        let speed = |count: u32| f64::from(count) * link_speed;
        let mut gpu = Gpu { device, ..Gpu::default() };
        if counts.clone().next().is_some() {
            machine.assume(format!(
                "An NVLink carries {link_speed} GB/s, as NCCL reckons for an A100. An H100's has {}, and a B200's {}.",
                speeds::nvlink(90),
                speeds::nvlink(100)
            ));
        }
        if is_switched(rows, row) {
            machine.assume(format!(
                "The NVLinks lead to a switch, since a GPU's add up to more than {MAX_NVLINKS}."
            ));
            gpu.switch_speed = counts.map(|(_, count)| count).max().map(speed);
        } else {
            gpu.peers = counts.map(|(peer, count)| (peer, speed(count))).collect();
        }
        machine.gpus.push(gpu);
    }
    for (&name, &parent) in heading.iter().zip(&parents).skip(rows.len()) {
        machine.assume("A network card is as fast as its PCI link: a guess.".to_owned());
        machine.cards.push(Card { name: name.to_owned(), parent, speed: PCI_SPEED });
    }
    Ok(machine)
}

/// Whether a GPU has the same NVLinks to all others, and more in all than it can have.
fn is_switched(rows: &[Row], row: &Row) -> bool {
    let mut peers = row.cells[..rows.len()].iter().filter(|&&cell| cell != Cell::Itself);
    let Some(first @ &Cell::NvLinks(count)) = peers.next() else { return false };
    peers.all(|cell| cell == first) && count * (rows.len() as u32 - 1) > MAX_NVLINKS
}

/// Adds the sockets and two levels of switches that explain the table, and returns the switch that
/// each column's device is plugged into.
fn add_pci_tree(machine: &mut Machine, columns: usize, rows: &[Row]) -> Result<Vec<usize>> {
    let socket_speed = speeds::UNKNOWN_SOCKETS;
    machine.assume(format!(
        "A PCI link carries {PCI_SPEED} GB/s, as 16 lanes at 16 GT/s do: a guess."
    ));
    machine.assume(format!(
        "Each NUMA node is a socket, and each pair exchanges {socket_speed} GB/s: a guess."
    ));
    let mut parents = vec![None; columns];
    let mut switches = 0;
    for level in [Cell::OneSocket, Cell::Switches, Cell::OneSwitch] {
        let mut devices = BTreeMap::new();
        for (parent, group) in parents.iter_mut().zip(groups(columns, rows, level)) {
            if !devices.contains_key(&group) {
                let (name, speed) = match parent {
                    None => (format!("socket {}", devices.len()), socket_speed),
                    Some(_) => (format!("PCI switch {switches}"), PCI_SPEED),
                };
                switches += usize::from(parent.is_some());
                devices.insert(
                    group,
                    machine.add_device(Device { name, parent: *parent, speed, host: 0 })?,
                );
            }
            *parent = Some(devices[&group]);
        }
    }
    Ok(parents.into_iter().flatten().collect())
}

/// For each column, a number that it shares with all devices that paths of at most `level` join.
fn groups(columns: usize, rows: &[Row], level: Cell) -> Vec<usize> {
    let mut groups: Vec<usize> = (0..columns).collect();
    for (gpu, row) in rows.iter().enumerate() {
        for (column, &cell) in row.cells.iter().enumerate() {
            let is_near = rows.get(column).is_some_and(|peer| peer.affinity() == row.affinity());
            let path = match cell {
                Cell::NvLinks(_) if is_near => Cell::OneSocket,
                // Some drivers print `SYS` for any two host bridges, even those of one NUMA node.
                Cell::Sockets if is_near && row.affinity().is_some() => Cell::OneSocket,
                _ => cell,
            };
            let (kept, merged) = (groups[gpu], groups[column]);
            if path <= level && kept != merged {
                groups.iter_mut().filter(|group| **group == merged).for_each(|group| *group = kept);
            }
        }
    }
    if level == Cell::OneSocket {
        // Nothing shows where the cards that are near no GPU are. They get one socket, not one each.
        let (of_gpus, of_cards) = groups.split_at_mut(rows.len());
        of_cards.iter_mut().filter(|it| !of_gpus.contains(it)).for_each(|it| *it = columns);
    }
    groups
}
