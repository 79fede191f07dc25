//! ruccl's own JSON, which holds any plan exactly.

use std::collections::BTreeMap;

use ruccl_core::Collective;
use serde::{Deserialize, Serialize};

use super::{FormatError, ReadOptions, Result, keys, purpose};
use crate::layout::Layout;
use crate::{Area, Chunk, CustomCollective, Goal, Plan, Schedule, Spec, Transfer};

/// Files of this version stay readable for ever. It rises only if an older reader would misread.
const VERSION: u64 = 1;

/// The keys of all objects.
#[rustfmt::skip]
const KEYS: &[&str] = &[
    "ruccl_plan", "name", "collective", "root", "custom", "ranks", "ranks_per_node", "in_place",
    "instances", "protocol", "min_bytes", "max_bytes", "tags", "chunks_per_share", "scratch_chunks",
    "input_shares", "output_shares", "results", "output", "inputs",
    "steps", "rank", "count", "from", "to", "channel",
];

#[derive(Deserialize)]
struct Versioned {
    ruccl_plan: u64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    ruccl_plan: u64,
    name: String,
    collective: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    root: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<Custom>,
    ranks: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks_per_node: Option<usize>,
    in_place: bool,
    instances: Option<usize>,
    protocol: Option<String>,
    #[serde(default)]
    min_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_bytes: Option<u64>,
    #[serde(default)]
    tags: BTreeMap<String, String>,
    chunks_per_share: usize,
    #[serde(default)]
    scratch_chunks: usize,
}

/// A rank, and a share of one of its buffers.
type Share = (usize, usize);

#[derive(Serialize, Deserialize)]
struct Custom {
    name: String,
    input_shares: usize,
    output_shares: usize,
    results: Vec<CustomResult>,
}

#[derive(Serialize, Deserialize)]
struct CustomResult {
    output: Share,
    inputs: Vec<Share>,
}

// Read apart from the header: `#[serde(flatten)]` would buffer the file and lose error positions.
#[derive(Deserialize)]
struct Body {
    steps: Vec<Vec<JsonTransfer>>,
}

#[derive(Serialize, Deserialize)]
struct JsonTransfer {
    rank: usize,
    count: usize,
    from: Vec<JsonChunk>,
    to: Vec<JsonChunk>,
    #[serde(skip_serializing_if = "Option::is_none")]
    channel: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct JsonChunk(usize, #[serde(with = "AreaName")] Area, usize);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Area", rename_all = "lowercase")]
enum AreaName {
    Input,
    Output,
    Scratch,
}

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<(Plan, Vec<String>)> {
    let Versioned { ruccl_plan: version } = serde_json::from_str(text)?;
    if version != VERSION {
        return Err(FormatError::unsupported(format!(
            "this is version {version} of ruccl's format, and this ruccl reads version {VERSION}"
        )));
    }
    let mut warnings = Vec::new();
    let mut schedule = keys::parse::<Header>(text, KEYS, &mut warnings)?.into_schedule()?;
    let layout = Layout::of(&schedule)?;
    if options.collective.is_some() {
        let chunks = [Area::Input, Area::Output].map(|area| layout.len(area));
        let frame = purpose::frame("", options.collective, layout.ranks, chunks)?;
        (schedule.spec.goal, schedule.chunks_per_share) = (frame.spec.goal, frame.chunks_per_share);
    }
    let Body { steps } = keys::parse(text, KEYS, &mut warnings)?;
    schedule.steps =
        steps.into_iter().map(|step| step.into_iter().map(Transfer::from).collect()).collect();
    // Both passes see the keys at the top.
    warnings.sort_unstable();
    warnings.dedup();
    Ok((schedule.verify()?, warnings))
}

/// One transfer a line, which keeps files short and their differences readable.
pub(super) fn write(plan: &Plan) -> Result<String> {
    let header = serde_json::to_string_pretty(&Header::of(plan.schedule()))?;
    let mut text = format!("{},\n  \"steps\": [", header.trim_end_matches(['}', '\n']));
    for (number, step) in plan.schedule().steps.iter().enumerate() {
        text.push_str(if number == 0 { "\n    [" } else { ",\n    [" });
        for (index, transfer) in step.iter().enumerate() {
            text.push_str(if index == 0 { "\n      " } else { ",\n      " });
            text.push_str(&serde_json::to_string(&JsonTransfer::from(transfer))?);
        }
        text.push_str("\n    ]");
    }
    Ok(text + "\n  ]\n}\n")
}

impl Header {
    fn of(schedule: &Schedule) -> Self {
        let spec = &schedule.spec;
        let (collective, root, custom) = match &spec.goal {
            Goal::Standard(collective) => (collective.to_string(), collective.root(), None),
            Goal::Custom(custom) => ("custom".to_owned(), None, Some(Custom::of(custom))),
        };
        Self {
            ruccl_plan: VERSION,
            name: spec.name.clone(),
            collective,
            root,
            custom,
            ranks: spec.ranks,
            ranks_per_node: spec.ranks_per_node,
            in_place: spec.in_place,
            instances: Some(spec.instances),
            protocol: Some(spec.protocol.to_string()),
            min_bytes: *spec.bytes.start(),
            max_bytes: Some(*spec.bytes.end()).filter(|&most| most != u64::MAX),
            tags: spec.tags.clone(),
            chunks_per_share: schedule.chunks_per_share,
            scratch_chunks: schedule.scratch_chunks,
        }
    }

    fn into_schedule(self) -> Result<Schedule> {
        let goal = match self.custom {
            Some(custom) if self.collective == "custom" => custom.into_goal()?,
            _ => standard(&self.collective, self.root)?.into(),
        };
        let mut spec = Spec::new(self.name, goal, self.ranks);
        spec.ranks_per_node = self.ranks_per_node;
        spec.in_place = self.in_place;
        spec.instances = self.instances.unwrap_or(1);
        spec.protocol = self.protocol.map(|name| name.parse()).transpose()?.unwrap_or_default();
        spec.bytes = self.min_bytes..=self.max_bytes.unwrap_or(u64::MAX);
        spec.tags = self.tags;
        let mut schedule = Schedule::new(spec, self.chunks_per_share);
        schedule.scratch_chunks = self.scratch_chunks;
        Ok(schedule)
    }
}

fn standard(name: &str, root: Option<usize>) -> Result<Collective> {
    let collective: Collective = name.parse().map_err(|error| {
        FormatError::malformed(format!("{error}, or custom together with the key custom"))
    })?;
    match (collective.root(), root) {
        (Some(_), None) => Err(FormatError::malformed(format!("{collective} needs the key root"))),
        _ => Ok(collective.with_root(root.unwrap_or(0))),
    }
}

impl Custom {
    fn of(custom: &CustomCollective) -> Self {
        let results = custom.results.iter();
        Self {
            name: custom.name.clone(),
            input_shares: custom.input_shares,
            output_shares: custom.output_shares,
            results: results
                .map(|(&output, inputs)| CustomResult { output, inputs: inputs.clone() })
                .collect(),
        }
    }

    fn into_goal(self) -> Result<Goal> {
        let mut custom = CustomCollective::new(self.name, self.input_shares, self.output_shares);
        for CustomResult { output: (rank, share), inputs } in self.results {
            if custom.results.insert((rank, share), inputs).is_some() {
                let problem = format!("output share {share} of rank {rank} is given two results");
                return Err(FormatError::invalid(problem));
            }
        }
        Ok(custom.into())
    }
}

impl From<&Transfer> for JsonTransfer {
    fn from(transfer: &Transfer) -> Self {
        let places = |chunks: &[Chunk]| {
            chunks.iter().map(|it| JsonChunk(it.rank, it.area, it.index)).collect()
        };
        let &Transfer { rank, count, channel, .. } = transfer;
        Self {
            rank,
            count,
            from: places(&transfer.sources),
            to: places(&transfer.destinations),
            channel,
        }
    }
}

impl From<JsonTransfer> for Transfer {
    fn from(entry: JsonTransfer) -> Self {
        let chunks = |places: Vec<JsonChunk>| {
            places.into_iter().map(|it| Chunk::new(it.0, it.1, it.2)).collect()
        };
        let transfer = Self::new(entry.rank, entry.count, chunks(entry.from), chunks(entry.to));
        Self { channel: entry.channel, ..transfer }
    }
}
