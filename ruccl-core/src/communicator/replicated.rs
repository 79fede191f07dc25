//! Checking that every rank holds the same bits.
//!
//! Each rank receives one share of every rank's buffer, and compares those shares on the host. That
//! takes one buffer's worth of memory. If any differ, the rank with the first such share writes the
//! report.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::dispatch::Link;
use super::fresh::Fresh;
use super::phases::Phases;
use crate::allocation::zeroed_vec;
use crate::backend::{RankList, Summary, position, table};
use crate::{
    Buffer, Collective, Element, Error, ErrorKind, InProcessDevice, Loan, ReduceOp, Result,
};

/// A loan that was made early, to learn its length. Lending again could mean a second download.
struct EarlyLoan<'a, T>(Cell<Option<Loan<'a, T>>>);

impl<D: InProcessDevice, T: Element> Buffer<D> for EarlyLoan<'_, T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        Ok(self.0.take().expect("it goes into one call"))
    }
}

pub(super) fn check<D: InProcessDevice, T: Element>(
    phases: Phases<'_>,
    device: &D,
    loan: Result<Loan<'_, T>>,
) -> Result<()> {
    let loan = phases.all_or_none(loan)?;
    let (len, shape) = (loan.len(), loan.shape().to_vec());
    let size = if shape.is_empty() { len.to_string() } else { format!("{shape:?}") };
    let element = T::TYPE;
    let summary = Summary::default().with("element type", element).with("length", len);
    let summary = summary.with_any("shape", Some(&shape).filter(|shape| !shape.is_empty()));
    phases.agree(summary, &format!("{size} x {element}"))?;

    let (rank, ranks) = (phases.rank(), phases.ranks());
    let start = |rank: usize| len.min(rank * len.div_ceil(ranks));
    let send: Vec<usize> = (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect();
    let recv = vec![send[rank]; ranks];
    let (input, mut output) =
        (EarlyLoan(Cell::new(Some(loan))), Fresh(zeroed_vec(recv[0] * ranks)));
    let form = phases.form(Collective::AllToAll).pairwise(&send, &recv);
    Link { backend: phases.backend, device, context: &phases.context }.out_of_place(
        form,
        &input,
        &mut output,
    )?;

    let (values, len): (Vec<T>, _) = (output.0?, send[rank]);
    let share = |rank: usize| bytemuck::cast_slice(&values[rank * len..][..len]);
    Shares {
        bytes: (0..ranks).map(share).collect(),
        element_size: size_of::<T>(),
        value: &|rank, index| format!("{:?}", values[rank * len + index]),
        start: start(rank),
        shape: &shape,
    }
    .compare(phases)
}

/// One share of every rank's buffer, with the type of the elements erased.
struct Shares<'a> {
    bytes: Vec<&'a [u8]>,
    element_size: usize,
    /// Prints a rank's element at an index of the share.
    value: &'a dyn Fn(usize, usize) -> String,
    /// Where the share begins in the buffer.
    start: usize,
    shape: &'a [usize],
}

impl Shares<'_> {
    fn compare(&self, phases: Phases<'_>) -> Result<()> {
        let (rank, ranks, members) = (phases.rank(), phases.ranks(), phases.backend.members());
        let is_same = self.bytes.iter().all(|share| *share == self.bytes[0]);
        let mut first = [if is_same { ranks } else { rank } as u64];
        let form = phases.form(Collective::AllReduce).op(ReduceOp::Min);
        phases.on_host().in_place(form, &mut first)?;
        let root = first[0] as usize;
        if root == ranks {
            return Ok(());
        }

        let own: Vec<u32> = classes(self.bytes.iter()).into_iter().map(|it| it as u32).collect();
        let verdict = phases.judge_on(root, &own, |by_share| {
            let of_rank = |rank| by_share.iter().map(|it| it[rank]).collect::<Vec<_>>();
            Err(self.report(&classes((0..ranks).map(of_rank)), members))
        })?;
        // The back end puts the ranks that refuse in front of the report, with their label and line.
        let refusal = verdict.filter(|error| error.ranks().contains(&members[rank]));
        phases.all_or_none(refusal.map_or(Ok(()), Err))
    }

    /// Builds the mismatch error. Two ranks have equal entries in `classes` if their whole buffers
    /// are equal.
    fn report(&self, classes: &[usize], members: &[usize]) -> Error {
        let mut sets = vec![Vec::new(); classes.len()];
        classes.iter().zip(members).for_each(|(&class, &rank)| sets[class].push(rank));
        sets.iter_mut().for_each(|ranks| ranks.sort_unstable());
        sets.sort_by_key(|ranks| (Reverse(ranks.len()), ranks.first().copied()));

        let difference = |share: &&[u8]| share.iter().zip(self.bytes[0]).position(|(a, b)| a != b);
        let byte = self.bytes.iter().filter_map(difference).min().expect("this share differs");
        let index = byte / self.element_size;
        let report = format!(
            "the buffer differs from that of {}, first at element {}{}",
            RankList(&sets[0]),
            position(self.start + index, self.shape),
            table(members.iter().copied().zip(self.values_at(index))),
        );
        Error::new(ErrorKind::Mismatch, report).with_ranks(sets[1..].concat())
    }

    /// Formats every rank's element at `index`. Bits are added if different elements print alike,
    /// as NaNs do.
    fn values_at(&self, index: usize) -> Vec<String> {
        let size = self.element_size;
        let bits: Vec<&[u8]> = self.bytes.iter().map(|it| &it[index * size..][..size]).collect();
        let values: Vec<String> = (0..bits.len()).map(|rank| (self.value)(rank, index)).collect();
        if HashSet::<_>::from_iter(&values).len() == HashSet::<_>::from_iter(&bits).len() {
            return values;
        }
        values.iter().zip(bits).map(|(value, bits)| format!("{value}, bytes {bits:02x?}")).collect()
    }
}

/// For each item, the position of the first that equals it.
fn classes<T: Hash + Eq>(items: impl Iterator<Item = T>) -> Vec<usize> {
    let mut firsts = HashMap::new();
    items.enumerate().map(|(index, item)| *firsts.entry(item).or_insert(index)).collect()
}
