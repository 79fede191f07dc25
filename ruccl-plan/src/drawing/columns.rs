//! What a picture shows: for each step, who sends to whom, and what each rank gets.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::limits::within;
use crate::trace::{self, Message};
use crate::{Area, Collective, Goal, Plan, PlanError};

/// The most arrows and labels in a picture.
const MAX_MARKS: usize = 100_000;
/// The most labels for one rank in one step. The rest are counted.
const MAX_TAGS: usize = 16;

/// How chunks are numbered and coloured.
#[derive(Clone, Copy)]
pub(super) struct Numbering {
    /// The chunks of each input, if each rank's are numbered apart because they are never summed.
    per_rank: Option<usize>,
    /// The consecutive numbers that share a colour.
    per_colour: usize,
}

impl Numbering {
    pub(super) fn of(plan: &Plan) -> Self {
        let (spec, inputs) = (plan.spec(), plan.layout().len(Area::Input));
        let per_share = plan.schedule().chunks_per_share;
        let adds = || plan.schedule().steps.iter().flatten().any(|it| it.sources.len() > 1);
        let is_per_rank = match spec.goal {
            Goal::Standard(Collective::Broadcast { .. } | Collective::Scatter { .. }) => false,
            Goal::Standard(collective) => !collective.reduces(),
            Goal::Custom(_) => !adds(),
        };
        let per_colour = match is_per_rank {
            true => inputs,
            false if inputs > per_share => per_share,
            false => per_share.div_ceil(spec.ranks),
        };
        Self { per_rank: is_per_rank.then_some(inputs), per_colour }
    }

    pub(super) fn legend(self) -> String {
        match self.per_rank {
            Some(1) => "Chunk n is the input of rank n.".to_owned(),
            Some(count) => format!("Chunk {count}r + i is chunk i of the input of rank r."),
            None => "Chunks are numbered as in the input.".to_owned(),
        }
    }

    fn colour(self, message: &Message) -> Option<usize> {
        message.label.map(|label| label / self.per_colour)
    }
}

/// One wave of one step.
pub(super) struct Column {
    pub(super) title: String,
    /// By sender and receiver.
    pub(super) arrows: BTreeMap<(usize, usize), Arrow>,
    /// By rank, the chunks that it gets or adds up.
    pub(super) tags: BTreeMap<usize, Vec<Tag>>,
}

pub(super) struct Arrow {
    pub(super) chunks: usize,
    /// None if its chunks have different colours.
    pub(super) colour: Option<usize>,
}

pub(super) struct Tag {
    pub(super) text: String,
    pub(super) colour: Option<usize>,
    pub(super) is_added: bool,
}

/// The waves in which anything crosses ranks or is added up.
pub(super) fn columns(plan: &Plan, numbering: Numbering) -> Result<Vec<Column>, PlanError> {
    let stride = numbering.per_rank.unwrap_or(0);
    let (mut columns, mut marks) = (Vec::new(), 0);
    for (step, waves) in trace::waves(plan, |at| Some(at.rank * stride + at.index))?.enumerate() {
        let suffixes = if waves[1].is_empty() { ["", ""] } else { ["a", "b"] };
        for (wave, suffix) in waves.iter().zip(suffixes).filter(|(wave, _)| !wave.is_empty()) {
            let column = Column::new(format!("step {step}{suffix}"), wave, numbering);
            marks += column.arrows.len() + column.tags.values().map(Vec::len).sum::<usize>();
            within("arrows and labels to draw", marks, MAX_MARKS)?;
            columns.push(column);
        }
    }
    Ok(columns)
}

impl Column {
    fn new(title: String, wave: &[Message], numbering: Numbering) -> Self {
        let (mut arrows, mut received) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for message in wave {
            received.entry(message.to).or_default().push(*message);
            if message.from != message.to {
                let colour = numbering.colour(message);
                let arrow = arrows.entry((message.from, message.to));
                let arrow = arrow.or_insert(Arrow { chunks: 0, colour });
                arrow.chunks += 1;
                arrow.colour = arrow.colour.filter(|&it| Some(it) == colour);
            }
        }
        let tags = received.into_iter().map(|(rank, all)| (rank, tags(&all, numbering))).collect();
        Self { title, arrows, tags }
    }
}

/// A tag for each run of consecutive chunks among one rank's sorted messages. A few keep their
/// colours apart; many are joined across colours.
fn tags(messages: &[Message], numbering: Numbering) -> Vec<Tag> {
    let continues = |a: &Message, b: &Message| {
        a.is_added == b.is_added && b.label <= a.label.map(|label| label + 1)
    };
    let matches = |a: &_, b: &_| continues(a, b) && numbering.colour(a) == numbering.colour(b);
    let tag = |run: &[Message]| {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let range = first.label.zip(last.label).map(|(first, last)| first..=last);
        let sign = if first.is_added { "+" } else { "" };
        Tag {
            text: format!("{sign}{}", range.map_or("mixed".to_owned(), name_range)),
            colour: numbering.colour(first).filter(|&it| Some(it) == numbering.colour(last)),
            is_added: first.is_added,
        }
    };
    let mut tags: Vec<Tag> = messages.chunk_by(matches).map(tag).collect();
    if tags.len() > MAX_TAGS / 2 {
        tags = messages.chunk_by(continues).map(tag).collect();
    }
    if tags.len() > MAX_TAGS {
        let text = format!("{} more", tags.drain(MAX_TAGS - 1..).len());
        tags.push(Tag { text, colour: None, is_added: false });
    }
    tags
}

fn name_range(range: RangeInclusive<usize>) -> String {
    match range.into_inner() {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}–{last}"),
    }
}
