//! Pictures of plans and topologies, as SVG.

mod columns;
mod topology;

use std::fmt::{self, Display, Formatter};

use columns::{Column, Numbering, Tag};

use crate::limits::within;
use crate::{Plan, PlanError};

const MAX_RANKS: usize = 256;

// Lengths, in pixels.
const MARGIN: usize = 16;
const HEADING: usize = 86;
const RANK_LABELS: usize = 64;
const STEP_LABELS: usize = 24;
const ROW: usize = 34;
const NODE_GAP: usize = 24;
const TAG_HEIGHT: usize = 15;
const CHARACTER: usize = 7;
/// Steps that would pass this width go into another band, lower down.
const PAGE_WIDTH: usize = 1400;
const LEGEND_WIDTH: usize = 640;

/// Dark enough to carry white text.
const COLOURS: [&str; 16] = [
    "#1f66b5", "#c8500a", "#1e8449", "#b0237a", "#6c47b8", "#0b7f8c", "#8f6c00", "#c0282d",
    "#30427f", "#8a4b2a", "#5b7a12", "#d1456c", "#8e2fb0", "#0f5c4d", "#4d7c9e", "#7a1f3d",
];
const GREY: &str = "#59616b";

impl Plan {
    /// Draws the plan as SVG, with a row per rank and a column per step.
    ///
    /// Each arrow is a message, and is dashed if it goes between nodes. The labels at its head are
    /// the chunks received: outlined with a `+` if the rank adds them, and filled if it stores
    /// them. Each colour follows one part of the data, and grey means several parts. Local copies
    /// are not drawn.
    ///
    /// Fails if the plan has more than 256 ranks, or needs more than 100,000 arrows and labels.
    ///
    /// ```
    /// use ruccl_plan::{Collective, algorithms};
    ///
    /// let picture = algorithms::hierarchical(Collective::AllReduce, 2, 4)?.to_svg()?;
    /// assert!(picture.starts_with("<svg") && picture.contains("node 1"));
    /// # Ok::<(), ruccl_plan::PlanError>(())
    /// ```
    pub fn to_svg(&self) -> Result<String, PlanError> {
        let ranks = within("ranks to draw", self.spec().ranks, MAX_RANKS)?;
        let numbering = Numbering::of(self);
        let mut bands: Vec<Vec<Column>> = vec![Vec::new()];
        for column in columns::columns(self, numbering)? {
            match bands.last_mut() {
                Some(band)
                    if band.is_empty() || band_width(band) + column.width() <= PAGE_WIDTH =>
                {
                    band.push(column);
                }
                _ => bands.push(vec![column]),
            }
        }
        let node_size = self.spec().ranks_per_node.unwrap_or(ranks);
        Ok(Picture { plan: self, numbering, bands, ranks, node_size }.to_string())
    }
}

impl Column {
    /// Steep arrows get more room, so that they can be told apart.
    fn arrows_width(&self) -> usize {
        let climb: usize = self.arrows.keys().map(|&(from, to)| from.abs_diff(to)).sum();
        if climb == 0 { 8 } else { (44 + climb / 2).min(480) }
    }

    fn tag_width(&self) -> usize {
        let longest = self.tags.values().flatten().map(|tag| tag.text.chars().count()).max();
        CHARACTER * longest.unwrap_or(0) + 8
    }

    /// Tags are stacked in twos.
    fn width(&self) -> usize {
        let stacks = self.tags.values().map(|tags| tags.len().div_ceil(2)).max().unwrap_or(0);
        (self.arrows_width() + stacks * self.tag_width() + 6).max(CHARACTER * self.title.len() + 8)
    }
}

fn band_width(band: &[Column]) -> usize {
    RANK_LABELS + band.iter().map(Column::width).sum::<usize>()
}

struct Picture<'a> {
    plan: &'a Plan,
    numbering: Numbering,
    bands: Vec<Vec<Column>>,
    ranks: usize,
    node_size: usize,
}

impl Display for Picture<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let widest = self.bands.iter().map(|band| band_width(band)).fold(LEGEND_WIDTH, usize::max);
        let (width, height) =
            (widest + 2 * MARGIN, HEADING + self.bands.len() * self.band_height());
        open_svg(f, width, height)?;
        self.heading(f, widest)?;
        for (index, band) in self.bands.iter().enumerate() {
            let top = HEADING + index * self.band_height();
            writeln!(f, r#"<g transform="translate({MARGIN} {top})">"#)?;
            self.rows(f, band_width(band))?;
            let mut left = RANK_LABELS;
            for column in band {
                self.column(f, column, left)?;
                left += column.width();
            }
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}

impl Picture<'_> {
    fn has_nodes(&self) -> bool {
        self.node_size < self.ranks
    }

    /// The height of the middle of a rank's row, within its band.
    fn middle(&self, rank: usize) -> usize {
        let gaps = if self.has_nodes() { rank / self.node_size + 1 } else { 0 };
        STEP_LABELS + gaps * NODE_GAP + rank * ROW + ROW / 2
    }

    fn band_height(&self) -> usize {
        self.middle(self.ranks - 1) + ROW / 2 + MARGIN
    }

    fn heading(&self, f: &mut Formatter<'_>, width: usize) -> fmt::Result {
        let spec = self.plan.spec();
        let shape = format!("{}, {} ranks. {}", spec.goal, self.ranks, self.numbering.legend());
        let mut key = "Each rank stores the chunks beside it, and adds those with a +.".to_owned();
        if self.has_nodes() {
            key += " Dashed arrows cross nodes.";
        }
        writeln!(f, "<title>{}</title>", escape(&spec.name, usize::MAX))?;
        let bold = r#"font-size="16" font-weight="bold""#;
        writeln!(
            f,
            r#"<text x="{MARGIN}" y="26" {bold}>{}</text>"#,
            escape(&spec.name, width / 10)
        )?;
        writeln!(f, r#"<text x="{MARGIN}" y="46">{}</text>"#, escape(&shape, width / 6))?;
        writeln!(f, r#"<text x="{MARGIN}" y="64">{key}</text>"#)
    }

    fn rows(&self, f: &mut Formatter<'_>, width: usize) -> fmt::Result {
        for (node, first) in (0..self.ranks).step_by(self.node_size).enumerate() {
            let (top, height) = (self.middle(first) - ROW / 2, self.node_size * ROW);
            writeln!(
                f,
                r##"<rect y="{top}" width="{width}" height="{height}" rx="6" fill="#f3f5f8"/>"##
            )?;
            if self.has_nodes() {
                writeln!(
                    f,
                    r#"<text x="6" y="{}" font-weight="bold">node {node}</text>"#,
                    top - 5
                )?;
            }
        }
        for (rank, y) in (0..self.ranks).map(|rank| (rank, self.middle(rank))) {
            writeln!(f, r#"<text x="6" y="{}">rank {rank}</text>"#, y + 4)?;
            writeln!(f, r##"<path d="M{RANK_LABELS} {y}H{width}" stroke="#d5dae1"/>"##)?;
        }
        Ok(())
    }

    fn column(&self, f: &mut Formatter<'_>, column: &Column, left: usize) -> fmt::Result {
        let (right, centre) = (left + column.arrows_width(), left + column.width() / 2);
        let bottom = self.band_height() - MARGIN;
        writeln!(f, r##"<path d="M{left} 0V{bottom}" stroke="#d5dae1"/>"##)?;
        writeln!(f, r#"<text x="{centre}" y="14" text-anchor="middle">{}</text>"#, column.title)?;
        let is_crowded = column.arrows.len() > 4 * self.ranks;
        for (&(from, to), arrow) in &column.arrows {
            let (colour, chunks) = (colour(arrow.colour), arrow.chunks);
            let thickness =
                if is_crowded { 0.7 } else { 1.25 + 0.5 * f64::from(chunks.ilog2().min(4)) };
            let is_far = from / self.node_size != to / self.node_size;
            let dashes = if is_far { r#" stroke-dasharray="5 3""# } else { "" };
            let (start, end, tip) = (self.middle(from), self.middle(to), right - 6);
            let bend = (tip - left) / 4;
            writeln!(
                f,
                r#"<g class="message" fill="{colour}"><title>rank {from} to rank {to}, chunks: {chunks}</title><path d="M{left} {start}C{} {start} {} {end} {tip} {end}" fill="none" stroke="{colour}" stroke-width="{thickness}"{dashes}/><path d="M{right} {end}l-7 -3.5v7z"/></g>"#,
                left + bend,
                tip - bend,
            )?;
        }
        let width = column.tag_width();
        for (&rank, tags) in &column.tags {
            let top = self.middle(rank) - TAG_HEIGHT * tags.len().min(2) / 2;
            for (place, tag) in tags.iter().enumerate() {
                tag.draw(
                    f,
                    right + 1 + place / 2 * width,
                    top + place % 2 * TAG_HEIGHT,
                    width - 2,
                )?;
            }
        }
        Ok(())
    }
}

impl Tag {
    /// A sum in the making is outlined, and a stored chunk is filled.
    fn draw(&self, f: &mut Formatter<'_>, x: usize, y: usize, width: usize) -> fmt::Result {
        let colour = colour(self.colour);
        let (paper, ink) = if self.is_added { ("#fff", colour) } else { (colour, "#fff") };
        writeln!(
            f,
            r#"<rect x="{x}" y="{y}" width="{width}" height="{}" rx="3" fill="{paper}" stroke="{colour}"/><text x="{}" y="{}" font-size="11" text-anchor="middle" fill="{ink}">{}</text>"#,
            TAG_HEIGHT - 2,
            x + width / 2,
            y + TAG_HEIGHT - 4,
            self.text,
        )
    }
}

/// The root element's start tag, and a white background.
fn open_svg(f: &mut Formatter<'_>, width: usize, height: usize) -> fmt::Result {
    writeln!(
        f,
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="{width}" height="{height}" fill="#fff"/>"##
    )
}

fn colour(index: Option<usize>) -> &'static str {
    index.map_or(GREY, |index| COLOURS[index % COLOURS.len()])
}

/// The first `limit` characters of `text`, as XML text.
fn escape(text: &str, limit: usize) -> String {
    let mut escaped = String::new();
    for character in text.chars().take(limit) {
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            // XML has no way at all to write most of these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(character),
        }
    }
    escaped + text.chars().nth(limit).map_or("", |_| "…")
}
