//! The speed-up over Open MPI as a picture: a panel for each operation, a line for each world size.

use std::fmt::{self, Write};

use crate::Options;
use crate::cell::size_name;
use crate::grid::Row;

const COLUMNS: usize = 3;
const PANEL: [f64; 2] = [320.0, 220.0];
/// The plotting area within a panel: left, top, width and height.
const AREA: [f64; 4] = [44.0, 30.0, 246.0, 156.0];
const LEGEND: f64 = 34.0;
/// The vertical axis, in powers of two.
const DOUBLINGS: std::ops::RangeInclusive<i32> = -5..=4;
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];

pub(crate) fn svg(rows: &[Row], options: &Options) -> Result<String, fmt::Error> {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.open_mpi.is_some()).collect();
    let mut names: Vec<String> = rows.iter().map(|row| row.cell.name()).collect();
    names.sort();
    names.dedup();
    let (width, height) =
        (PANEL[0] * COLUMNS as f64, LEGEND + PANEL[1] * names.len().div_ceil(COLUMNS) as f64);

    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">"#
    )?;
    writeln!(svg, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
    writeln!(
        svg,
        r#"<text x="12" y="22" font-size="14">Open MPI's time over ruccl's (above 1x, ruccl is faster)</text>"#
    )?;
    for (index, (ranks, colour)) in options.ranks.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let x = 640 + 90 * index;
        writeln!(
            svg,
            r#"<text x="{x}" y="22" font-size="14" fill="{colour}">&#9679; {ranks} ranks</text>"#
        )?;
    }
    for (index, name) in names.iter().enumerate() {
        let (x, y) =
            (PANEL[0] * (index % COLUMNS) as f64, LEGEND + PANEL[1] * (index / COLUMNS) as f64);
        writeln!(svg, r#"<g transform="translate({x} {y})">"#)?;
        let rows: Vec<&Row> = rows.iter().copied().filter(|row| row.cell.name() == *name).collect();
        panel(&mut svg, name, &rows, options)?;
        writeln!(svg, "</g>")?;
    }
    writeln!(svg, "</svg>")?;
    Ok(svg)
}

fn panel(svg: &mut String, name: &str, rows: &[&Row], options: &Options) -> fmt::Result {
    let [left, top, width, height] = AREA;
    let (low, high) = (f64::from(*DOUBLINGS.start()), f64::from(*DOUBLINGS.end()));
    let y_of = |ratio: f64| top + height * (high - ratio.log2().clamp(low, high)) / (high - low);
    let x_of = |bytes: usize| {
        let index = options.bytes.iter().position(|&size| size == bytes).unwrap_or(0);
        left + width * index as f64 / (options.bytes.len().max(2) - 1) as f64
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
    for &bytes in &options.bytes {
        let (x, y) = (x_of(bytes), top + height + 18.0);
        writeln!(
            svg,
            r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{}</text>"#,
            size_name(bytes)
        )?;
    }
    for (&ranks, colour) in options.ranks.iter().zip(COLOURS.iter().cycle()) {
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
