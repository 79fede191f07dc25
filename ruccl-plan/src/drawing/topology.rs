//! A topology as a circle of ranks, with a line for each link.

use std::collections::BTreeSet;
use std::f64::consts::TAU;
use std::fmt::{self, Display, Formatter};

use super::{CHARACTER, MARGIN, colour, escape};
use crate::limits::within;
use crate::topology::name_speed;
use crate::{Link, PlanError, Topology};

const MAX_RANKS: usize = 128;
/// The most bandwidths that get a colour. Lower ones are grey.
const MAX_COLOURS: usize = 8;

// Lengths, in pixels.
const RANK_RADIUS: f64 = 14.0;
const HEADING: f64 = 84.0;
const LEAST_WIDTH: f64 = 640.0;

impl Topology {
    /// Draws the topology as SVG. The ranks lie on a circle, grouped by node. Each link is a line,
    /// coloured by its bandwidth. Switches are not drawn.
    ///
    /// Fails if the topology has more than 128 ranks.
    ///
    /// ```
    /// let picture = "dgx1".parse::<ruccl_plan::Topology>()?.to_svg()?;
    /// assert!(picture.starts_with("<svg") && picture.contains("50 GB/s"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to_svg(&self) -> Result<String, PlanError> {
        let ranks = within("ranks to draw", self.ranks(), MAX_RANKS)?;
        let bandwidths: BTreeSet<u32> = self.links().map(|link| link.bandwidth).collect();
        let node_size = self.ranks_per_node().unwrap_or(ranks);
        // An empty place separates the nodes.
        let places = if node_size < ranks { ranks + ranks / node_size } else { ranks };
        let radius = (places as f64 * 3.0 * RANK_RADIUS / TAU).max(160.0);
        let coloured = bandwidths.into_iter().rev().take(MAX_COLOURS).collect();
        Ok(Circle { topology: self, coloured, node_size, places, radius }.to_string())
    }
}

struct Circle<'a> {
    topology: &'a Topology,
    /// The highest bandwidths, from the top.
    coloured: Vec<u32>,
    node_size: usize,
    places: usize,
    radius: f64,
}

impl Circle<'_> {
    fn extent(&self) -> f64 {
        2.0 * (self.radius + RANK_RADIUS + MARGIN as f64)
    }

    fn width(&self) -> f64 {
        self.extent().max(LEAST_WIDTH)
    }

    fn centre(&self, rank: usize) -> (f64, f64) {
        let place = rank + rank / self.node_size;
        let (sin, cos) = (TAU * place as f64 / self.places as f64).sin_cos();
        (self.width() / 2.0 + self.radius * sin, HEADING + self.extent() / 2.0 - self.radius * cos)
    }

    fn heading(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = self.topology.name();
        writeln!(f, "<title>{}</title>", escape(name, usize::MAX))?;
        let bold = r#"font-size="16" font-weight="bold""#;
        writeln!(f, r#"<text x="{MARGIN}" y="26" {bold}>{}</text>"#, escape(name, 60))?;
        let key = "A line without a head is a link each way. Dashed lines cross nodes.";
        writeln!(f, r#"<text x="{MARGIN}" y="46">{key}</text>"#)?;
        let mut left = MARGIN;
        for (index, &bandwidth) in self.coloured.iter().enumerate() {
            let (speed, colour) = (name_speed(self.topology, bandwidth), colour(Some(index)));
            writeln!(
                f,
                r#"<text x="{left}" y="66" font-weight="bold" fill="{colour}">{speed}</text>"#
            )?;
            left += CHARACTER * speed.len() + MARGIN;
        }
        Ok(())
    }

    fn link(&self, f: &mut Formatter<'_>, link: Link) -> fmt::Result {
        let Link { from, to, bandwidth, .. } = link;
        let is_two_way = self.topology.link(to, from).is_some_and(|it| it.bandwidth == bandwidth);
        if is_two_way && from > to {
            return Ok(());
        }
        let order = self.coloured.iter().position(|&it| it == bandwidth);
        let (colour, speed) = (colour(order), name_speed(self.topology, bandwidth));
        let thickness = if order == Some(0) { 2.0 } else { 1.0 };
        let is_far = from / self.node_size != to / self.node_size;
        let dashes = if is_far { r#" stroke-dasharray="5 3" stroke-opacity="0.6""# } else { "" };
        // Drawn along the x axis from the sender, and then turned towards the receiver.
        let ((x, y), (end_x, end_y)) = (self.centre(from), self.centre(to));
        let (tip, angle) =
            ((end_x - x).hypot(end_y - y) - RANK_RADIUS, (end_y - y).atan2(end_x - x));
        let (aside, head) = match is_two_way {
            true => (0, String::new()),
            false => (3, format!(r#"<path d="M{tip:.1} 3l-9 -4v8z" fill="{colour}"/>"#)),
        };
        writeln!(
            f,
            r#"<g class="link" transform="translate({x:.1} {y:.1}) rotate({:.2})"><title>rank {from} to rank {to}: {speed}</title><path d="M0 {aside}H{tip:.1}" stroke="{colour}" stroke-width="{thickness}"{dashes}/>{head}</g>"#,
            angle.to_degrees()
        )
    }
}

impl Display for Circle<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        super::open_svg(
            f,
            self.width().ceil() as usize,
            (HEADING + self.extent()).ceil() as usize,
        )?;
        self.heading(f)?;
        // The fastest last, so that they lie on top.
        let mut links: Vec<Link> = self.topology.links().collect();
        links.sort_by_key(|link| link.bandwidth);
        links.into_iter().try_for_each(|link| self.link(f, link))?;
        for rank in 0..self.topology.ranks() {
            let (x, y) = self.centre(rank);
            writeln!(
                f,
                r##"<circle cx="{x:.1}" cy="{y:.1}" r="{RANK_RADIUS}" fill="#f3f5f8" stroke="#59616b"/><text x="{x:.1}" y="{:.1}" text-anchor="middle">{rank}</text>"##,
                y + 4.0
            )?;
        }
        writeln!(f, "</svg>")
    }
}
