//! The speed-up over the best peer as a picture: a panel for each kind of work, a line for each world size.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use crate::cell::{Work, size_name};
use crate::data::Row;

const COLUMNS: usize = 4;
const PANEL: [f64; 2] = [320.0, 220.0];
/// The plotting area within a panel: left, top, width and height.
const AREA: [f64; 4] = [44.0, 30.0, 246.0, 156.0];
const LEGEND: f64 = 34.0;
/// The vertical axis, in powers of two.
const DOUBLINGS: std::ops::RangeInclusive<i32> = -5..=4;
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];

/// The world sizes and the sizes of buffers that were measured.
struct Axes {
    ranks: Vec<usize>,
    bytes: Vec<usize>,
}

pub(crate) fn svg(rows: &[Row]) -> Result<String, fmt::Error> {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.speed_up().is_some()).collect();
    let values = |of: fn(&&Row) -> usize| Vec::from_iter(BTreeSet::from_iter(rows.iter().map(of)));
    let axes = Axes { ranks: values(|row| row.cell.ranks), bytes: values(|row| row.cell.bytes) };
    let mut works = Work::all();
    works.retain(|&work| rows.iter().any(|row| row.cell.work == work));
    let (width, height) =
        (PANEL[0] * COLUMNS as f64, LEGEND + PANEL[1] * works.len().div_ceil(COLUMNS) as f64);

    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">"#
    )?;
    writeln!(svg, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="12" y="22" font-size="14">The best MPI's time over ruccl's (above 1x, ruccl is faster)</text>"#
    )?;
    for (index, (ranks, colour)) in axes.ranks.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let x = 640 + 90 * index;
        writeln!(
            svg,
            r#"<text x="{x}" y="22" font-size="14" fill="{colour}">&#9679; {ranks} ranks</text>"#
        )?;
    }
    for (index, &work) in works.iter().enumerate() {
        let (x, y) =
            (PANEL[0] * (index % COLUMNS) as f64, LEGEND + PANEL[1] * (index / COLUMNS) as f64);
        writeln!(svg, r#"<g transform="translate({x} {y})">"#)?;
        let rows: Vec<&Row> = rows.iter().copied().filter(|row| row.cell.work == work).collect();
        panel(&mut svg, &work.to_string(), &rows, &axes)?;
        writeln!(svg, "</g>")?;
    }
    writeln!(svg, "</svg>")?;
    Ok(svg)
}

fn panel(svg: &mut String, name: &str, rows: &[&Row], axes: &Axes) -> fmt::Result {
    let [left, top, width, height] = AREA;
    let (low, high) = (f64::from(*DOUBLINGS.start()), f64::from(*DOUBLINGS.end()));
    let y_of = |ratio: f64| top + height * (high - ratio.log2().clamp(low, high)) / (high - low);
    let x_of = |bytes: usize| {
        let index = axes.bytes.iter().position(|&size| size == bytes).unwrap_or(0);
        left + width * index as f64 / (axes.bytes.len().max(2) - 1) as f64
    };
    writeln!(svg, r#"<text x="{left}" y="20" font-size="13" font-weight="bold">{name}</text>"#)?;
    for doublings in DOUBLINGS {
        let ratio = 2f64.powi(doublings);
        let label =
            if doublings < 0 { format!("1/{}", 1 << -doublings) } else { format!("{ratio}x") };
        let (y, stroke) = (y_of(ratio), if ratio == 1.0 { "#333" } else { "#ddd" });
        writeln!(svg, r#"<path d="M{left} {y}h{width}" stroke="{stroke}"/>"#)?;
        writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#,
            left - 6.0,
            y + 4.0
        )?;
    }
    for &bytes in &axes.bytes {
        let (x, y) = (x_of(bytes), top + height + 18.0);
        writeln!(
            svg,
            r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{}</text>"#,
            size_name(bytes)
        )?;
    }
    for (&ranks, colour) in axes.ranks.iter().zip(COLOURS.iter().cycle()) {
        let mut points = String::new();
        for row in rows.iter().filter(|row| row.cell.ranks == ranks) {
            let (x, y) = (x_of(row.cell.bytes), y_of(row.speed_up().unwrap_or(1.0)));
            write!(points, "{x:.1},{y:.1} ")?;
            writeln!(svg, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)?;
        }
        writeln!(
            svg,
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>"#
        )?;
    }
    Ok(())
}
