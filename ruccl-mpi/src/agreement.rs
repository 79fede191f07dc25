//! The exchange in which ranks compare their calls, and which carries the data of small ones.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use ruccl_core::Result;
use ruccl_core::backend::{Call, Encode, Key, Shares, Summary, different_lines, judge, table};

use crate::context::Context;
use crate::gather::Gathered;
use crate::packet::Signature;
use crate::span::Span;
use crate::threads::ThreadName;

/// A hash that is the same in every process, and never zero.
#[inline]
pub(crate) fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value).max(1)
}

/// What is the same on every rank that makes this call. A rank may leave out its shape and the
/// group's name.
#[inline]
pub(crate) fn signature(call: &Call<'_>) -> Signature {
    Signature(hash(Key { group_name: None, shape: &[], ..call.key() }))
}

/// A hash that is equal on all ranks only if their calls agree. It leaves out pairwise counts.
#[inline]
fn fingerprint(call: &Call<'_>) -> u64 {
    if call.refusal.is_some() { REFUSED } else { hash(call.key()) }
}

/// A hash of the source line, which the rank's peers must also call from.
#[inline]
fn line(context: &Context<'_>, call: &Call<'_>) -> u64 {
    let is_checked = call.form.carries_data() && !context.group.process.is_relaxed;
    let site = call.form.shared_line(context.group.rank).filter(|_| is_checked);
    site.map_or(ANY_LINE, |site| hash((site.file(), site.line())))
}

const ANY_LINE: u64 = 0;
const REFUSED: u64 = 0;
const IN_PLACE: u8 = 1;
const HAS_INPUT: u8 = 2;
/// A rank's block starts with its fingerprint, the name of its thread, its line, and those flags.
/// Pairwise counts and its input follow.
const PREFIX: usize = 3 * size_of::<u64>() + 1;

/// What the ranks of a call tell each other.
pub(crate) struct Comparison {
    blocks: Gathered,
    /// Where a block's input starts.
    input_from: usize,
    /// In an uneven all-to-all, what each rank sends to each.
    pub(crate) sent: Vec<Vec<usize>>,
}

impl Comparison {
    /// Every rank will get this one's `input`, if it gives one.
    #[inline]
    pub(crate) fn new(context: &Context<'_>, call: &Call<'_>, input: Option<Span>) -> Self {
        let mut input_from = PREFIX;
        let blocks = Gathered::new(context.group.rank, |block| {
            let words = [fingerprint(call), context.turn.thread.0, line(context, call)];
            block.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
            block.push(IN_PLACE * u8::from(call.in_place) + HAS_INPUT * u8::from(input.is_some()));
            if let Shares::Pairwise { send, recv } = &call.form.shares {
                let start = block.len();
                (send.to_vec(), recv.to_vec()).encode(block);
                input_from += block.len() - start;
            }
            input.inspect(|input| input.append_to(block));
        });
        Self { blocks, input_from, sent: Vec::new() }
    }

    /// Waits for every rank, and fails on all of them unless their calls agree.
    #[inline]
    pub(crate) async fn run(&mut self, context: &Context<'_>, call: &Call<'_>) -> Result<()> {
        context.gather(&mut self.blocks).await?;
        let is_pairwise = matches!(call.form.shares, Shares::Pairwise { .. });
        if !self.are_alike() || is_pairwise && !self.read_counts()? {
            // Calls can differ and still agree, as when only some ranks name the group.
            Box::pin(judge_calls(context, call)).await?;
            if is_pairwise {
                self.read_counts()?;
            }
        }
        let mut lines = self.lines().map(|(_, line)| line);
        if lines.next().is_some_and(|first| lines.any(|line| line != first)) {
            return Box::pin(self.report_lines(context, call)).await;
        }
        self.check_threads(context, call)
    }

    /// The members that must share a line, each with its own.
    #[inline]
    fn lines(&self) -> impl Iterator<Item = (usize, u64)> {
        let lines = (0..self.blocks.ranks()).filter_map(|rank| Some((rank, self.word(rank, 2)?)));
        lines.filter(|&(_, line)| line != ANY_LINE)
    }

    async fn report_lines(&self, context: &Context<'_>, call: &Call<'_>) -> Result<()> {
        let (members, texts) = (&context.group.members, context.gather_values(call.to_string()));
        let calls = table(members.iter().copied().zip(texts.await?));
        let lines = Vec::from_iter(self.lines().map(|(member, line)| (members[member], line)));
        let occasion = format!("call {}{calls}", context.turn.call);
        Err(different_lines(&lines, &occasion, &call.form.names))
    }

    /// Fails if this rank's threads and the next rank's use the group in different orders.
    #[inline]
    fn check_threads(&self, context: &Context<'_>, call: &Call<'_>) -> Result<()> {
        let (group, own) = (context.group, context.turn.thread);
        let next = if group.rank + 1 == group.size() { 0 } else { group.rank + 1 };
        let theirs = ThreadName(self.word(next, 1).unwrap_or_default());
        // A label says that the calls are meant to meet.
        if own == theirs
            || group.process.is_relaxed
            || call.form.names.label().is_some()
            || !group.order.have_crossed(own, theirs)
        {
            return Ok(());
        }
        let problem = format!(
            "its threads and those of rank {} take turns on this group in different orders",
            group.members[next]
        );
        Err(group.shared_by_threads(call, &problem))
    }

    #[inline]
    fn word(&self, rank: usize, index: usize) -> Option<u64> {
        self.blocks.of(rank).as_chunks().0.get(index).copied().map(u64::from_le_bytes)
    }

    #[inline]
    fn are_alike(&self) -> bool {
        let fingerprint = |rank| self.word(rank, 0).unwrap_or(REFUSED);
        let first = fingerprint(0);
        first != REFUSED && (1..self.blocks.ranks()).all(|rank| fingerprint(rank) == first)
    }

    #[inline]
    fn has_flag(&self, rank: usize, flag: u8) -> bool {
        self.blocks.of(rank).get(PREFIX - 1).is_some_and(|flags| flags & flag != 0)
    }

    pub(crate) fn is_in_place(&self, rank: usize) -> bool {
        self.has_flag(rank, IN_PLACE)
    }

    #[inline]
    pub(crate) fn has_every_input(&self) -> bool {
        (0..self.blocks.ranks()).all(|rank| self.has_flag(rank, HAS_INPUT))
    }

    #[inline]
    pub(crate) fn input(&self, rank: usize) -> &[u8] {
        self.blocks.of(rank).get(self.input_from..).unwrap_or_default()
    }

    /// Reads the counts of an uneven all-to-all, and returns whether each rank expects what it is sent.
    fn read_counts(&mut self) -> Result<bool> {
        let ranks = 0..self.blocks.ranks();
        let counts = |rank| {
            let mut rest = self.blocks.of(rank).get(PREFIX..).unwrap_or_default();
            <(Vec<usize>, Vec<usize>)>::decode(&mut rest)
        };
        let sent = ranks.clone().map(|rank| Ok(counts(rank)?.0)).collect::<Result<Vec<_>>>()?;
        let mut agree = true;
        for to in ranks {
            let expected = counts(to)?.1;
            agree &= sent.iter().map(|row| row.get(to)).eq(expected.iter().map(Some));
        }
        self.sent = sent;
        Ok(agree)
    }
}

async fn judge_calls(context: &Context<'_>, call: &Call<'_>) -> Result<()> {
    let summaries = context.gather_values(Summary::from(call)).await?;
    judge(&summaries, &context.group.members, &format_args!("call {}", context.turn.call))
}
