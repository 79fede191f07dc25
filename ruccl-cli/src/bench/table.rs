//! Printing rows as they are measured, in the terms of nccl-tests.

use std::io::{self, Write};

use ruccl_inprocess::Collective;
use serde_json::json;

use super::measure::Measured;
use super::pattern::Work;
use crate::plan::shared::counted;

const COLUMNS: [&str; 2] = [
    "#       size        count         time     algbw     busbw  #wrong",
    "#        (B)   (elements)         (us)    (GB/s)    (GB/s)",
];
/// The time of a device copy of the same bytes, and the call's speed as a share of the copy's.
const COPY_COLUMNS: [&str; 2] = ["         copy  of-copy", "                 (us)      (%)"];

pub(super) struct Table<'a> {
    out: &'a mut dyn Write,
    json: bool,
    device: &'a str,
    mode: &'a str,
    has_heading: bool,
}

impl<'a> Table<'a> {
    pub(super) fn new(out: &'a mut dyn Write, json: bool, device: &'a str, mode: &'a str) -> Self {
        Self { out, json, device, mode, has_heading: false }
    }

    pub(super) fn row(
        &mut self,
        work: &Work,
        measured: &Measured,
        copy_seconds: Option<f64>,
    ) -> io::Result<()> {
        let (size, count, wrong) = (work.bytes(), work.len, measured.wrong);
        let time = measured.seconds * 1e6;
        let algbw = size as f64 / measured.seconds / 1e9;
        let busbw = algbw * bus_factor(work);
        let copy = copy_seconds.map(|seconds| (seconds * 1e6, 100.0 * seconds / measured.seconds));
        if self.json {
            let mut row = json!({
                "operation": work.collective.to_string(),
                "ranks": work.ranks,
                "root": work.collective.root(),
                "dtype": work.element.to_string(),
                "op": work.op.map(|op| op.to_string()),
                "in_place": work.in_place,
                "device": self.device,
                "mode": self.mode,
                "algorithm": measured.stats.algorithm.to_string(),
                "steps": measured.stats.steps,
                "transferred_bytes": measured.stats.transferred_bytes,
                "inter_node_bytes": measured.stats.inter_node_bytes,
                "size": size,
                "count": count,
                "time_us": time,
                "algbw_gb_s": algbw,
                "busbw_gb_s": busbw,
                "wrong": wrong,
            });
            if let Some((time, share)) = copy {
                (row["copy_time_us"], row["percent_of_copy"]) = (time.into(), share.into());
            }
            writeln!(self.out, "{row}")?;
        } else {
            // It waits for the first row, which says what really ran.
            if !std::mem::replace(&mut self.has_heading, true) {
                self.heading(work, measured, copy.is_some())?;
            }
            let copy =
                copy.map(|(time, share)| format!(" {time:12.2} {share:8.1}")).unwrap_or_default();
            writeln!(
                self.out,
                "{size:12} {count:12} {time:12.2} {algbw:9.2} {busbw:9.2} {wrong:7}{copy}"
            )?;
        }
        self.out.flush()
    }

    fn heading(&mut self, work: &Work, measured: &Measured, has_copy: bool) -> io::Result<()> {
        let mut facts = vec![format!("{} of {}", work.collective, work.element)];
        facts.extend(work.op.map(|op| op.to_string()));
        facts.extend(work.collective.root().map(|root| format!("root {root}")));
        facts.extend([
            if work.in_place { "in place" } else { "out of place" }.to_owned(),
            format!("{} on {}", counted(work.ranks, "rank"), self.device),
            format!("mode {}", self.mode),
            format!("algorithm {}", measured.stats.algorithm.to_string().escape_debug()),
        ]);
        writeln!(self.out, "# {}", facts.join(", "))?;
        let mut lines = COLUMNS.iter().zip(if has_copy { COPY_COLUMNS } else { [""; 2] });
        lines.try_for_each(|(usual, copy)| writeln!(self.out, "{usual}{copy}"))
    }
}

/// What turns algorithm bandwidth into a figure that does not depend on the number of ranks.
fn bus_factor(work: &Work) -> f64 {
    let remote = (work.ranks - 1) as f64 / work.ranks as f64;
    match work.collective {
        Collective::Broadcast { .. } | Collective::Reduce { .. } | Collective::Scan => 1.0,
        Collective::AllReduce => 2.0 * remote,
        _ => remote,
    }
}
