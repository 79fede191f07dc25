//! Making a [`Call`] from buffers, with every check that one rank can make alone.

use std::ops::Range;
use std::sync::Arc;

use super::entered::enter;
use super::{Call, Loans, RankList, Region, Shares};
use crate::buffer::{Lender, Shape};
use crate::engine::Engine;
use crate::{Buffer, BufferMut, Collective, Element, Error, ErrorKind, InProcessDevice, Result};

/// A rank's number, the size of its group, and its device.
#[derive(Debug)]
pub struct Participant<'a, D> {
    /// The rank's number in the group.
    pub rank: usize,
    /// The size of the group.
    pub ranks: usize,
    /// The rank's device.
    pub device: &'a D,
}

// These methods fill in a call in place, and are always inlined. For host slices and a known
// collective, the compiler then removes nearly all of their work.
impl<'a> Loans<'a> {
    /// Lends one buffer to a new `call` as both input and output. If the collective's input and
    /// output differ in length, the shorter is this rank's share of the buffer.
    #[inline(always)]
    pub fn in_place<D: InProcessDevice, B: BufferMut<D> + ?Sized>(
        &mut self,
        call: &mut Call<'_>,
        participant: Participant<'a, D>,
        buffer: &'a mut B,
    ) {
        (call.element, call.in_place) = (B::Element::TYPE, true);
        let lender = Lender::of(participant.device);
        let fitted = match self.write(buffer, lender) {
            Ok((whole, shape)) => {
                call.set_shape(shape);
                match call.check_op::<B::Element>() {
                    Ok(()) => call.fit_in_place(whole, participant.rank, participant.ranks),
                    refused => refused,
                }
            }
            Err(error) => Err(error),
        };
        call.conclude(fitted, lender.engine);
    }

    /// Lends an input and an output to a new `call`. A buffer that the collective does not use on
    /// this rank is ignored, whatever its length.
    #[inline(always)]
    pub fn out_of_place<D, I, O>(
        &mut self,
        call: &mut Call<'_>,
        participant: Participant<'a, D>,
        input: &'a I,
        output: &'a mut O,
    ) where
        D: InProcessDevice,
        I: Buffer<D> + ?Sized,
        O: BufferMut<D, Element = I::Element> + ?Sized,
    {
        call.element = I::Element::TYPE;
        let lender = Lender::of(participant.device);
        let fitted = self.lend_both(call, &participant, lender, input, output);
        call.conclude(fitted, lender.engine);
    }

    #[inline(always)]
    fn lend_both<D: InProcessDevice, T: Element>(
        &mut self,
        call: &mut Call<'_>,
        participant: &Participant<'a, D>,
        lender: Lender<'a, D>,
        input: &'a (impl Buffer<D, Element = T> + ?Sized),
        output: &'a mut (impl BufferMut<D> + ?Sized),
    ) -> Result<()> {
        let (input, input_shape) = self.read(input, lender)?;
        let (output, output_shape) = self.write(output, lender)?;
        call.check_op::<T>()?;
        call.fit(input, output, participant.rank, participant.ranks)?;
        if !(input_shape.is_empty() && output_shape.is_empty()) {
            call.check_axis(&input_shape, &output_shape, participant.ranks)?;
            call.check_rows(&input_shape, participant.ranks)?;
            call.shape = call.common_shape(input_shape, output_shape)?;
        }
        Ok(())
    }
}

impl Call<'_> {
    /// If the root is outside the group, adds the group's `members` to the refusal.
    #[inline(always)]
    pub(crate) fn explain_root(&mut self, members: &[usize]) {
        let root = self.form.collective().and_then(Collective::root);
        if let Some(root) = root.filter(|&root| root >= members.len()) {
            self.refusal = Some(outside_group("root", root, members));
        }
    }

    #[inline(always)]
    fn conclude(&mut self, fitted: Result<()>, engine: Option<&Arc<dyn Engine>>) {
        match fitted.and_then(|()| enter(engine)) {
            Ok(None) => {}
            Ok(entered) => self.entered = entered,
            Err(error) => self.refusal = Some(error),
        }
    }

    #[inline(always)]
    fn check_op<T: Element>(&self) -> Result<()> {
        self.form.op.map_or(Ok(()), |op| op.check(T::TYPE))
    }

    #[inline(always)]
    fn set_shape(&mut self, shape: Shape) {
        if !shape.is_empty() {
            self.shape = shape;
        }
    }

    #[inline(always)]
    fn fit_in_place(&mut self, whole: Region, rank: usize, ranks: usize) -> Result<()> {
        let own_share = || {
            let len = self.share_of("buffer", whole.len(), ranks)?;
            let own: Range<usize> = rank * len..(rank + 1) * len;
            whole.slice(own, self.element).ok_or_else(|| outside("rank", rank, ranks))
        };
        let (input, output) = match self.form.collective() {
            Some(Collective::AllGather) => (own_share()?, whole),
            Some(Collective::ReduceScatter) => (whole, own_share()?),
            Some(Collective::AllToAll | Collective::Gather { .. } | Collective::Scatter { .. })
            | None => return Err(invalid_length("this operation cannot run in place".into())),
            Some(_) => (whole, whole),
        };
        self.fit(input, output, rank, ranks)?;
        if self.shape.is_empty() { Ok(()) } else { self.check_rows(&self.shape, ranks) }
    }

    #[inline(always)]
    fn fit(&mut self, input: Region, output: Region, rank: usize, ranks: usize) -> Result<()> {
        let Some(collective) = self.form.collective() else {
            (self.len, self.input, self.output) = (input.len(), input, output);
            return Ok(());
        };
        if let Some(root) = collective.root().filter(|&root| root >= ranks) {
            return Err(outside("root", root, ranks));
        }
        let inputs = collective.input_shares(rank, ranks);
        let outputs = collective.output_shares(rank, ranks);
        self.input = if inputs == 0 { Region::EMPTY } else { input };
        self.output = if outputs == 0 { Region::EMPTY } else { output };
        if !matches!(self.form.shares, Shares::Even) {
            return self.check_counts([inputs, outputs], rank, ranks);
        }

        self.len = match inputs {
            0 => output.len(),
            1 => input.len(),
            _ => self.share_of("input", input.len(), ranks)?,
        };
        if self.len.checked_mul(outputs) != Some(self.output.len()) {
            return Err(self.wrong_output(outputs, ranks));
        }
        Ok(())
    }

    /// Of the shapes of a call's input and output, the one that must be the same on every rank.
    fn common_shape(&self, input: Shape, output: Shape) -> Result<Shape> {
        let is_element_wise = match self.form.collective() {
            _ if self.form.shares != Shares::Even => return Ok(Shape::new()),
            // In these collectives only the root has an input.
            Some(Collective::Scatter { .. } | Collective::Broadcast { .. }) => return Ok(output),
            Some(Collective::Reduce { .. } | Collective::AllReduce | Collective::Scan) => {
                !self.output.is_empty()
            }
            _ => false,
        };
        if is_element_wise && !input.is_empty() && !output.is_empty() && input != output {
            return Err(invalid_length(format!(
                "the input has shape {input:?}, but the output has shape {output:?}"
            )));
        }
        Ok(input)
    }

    /// The length of each of the equal shares of a buffer of `len`.
    #[inline]
    fn share_of(&self, buffer: &str, len: usize, ranks: usize) -> Result<usize> {
        if len.is_multiple_of(ranks) {
            Ok(len / ranks)
        } else {
            Err(self.indivisible(buffer, len, ranks))
        }
    }

    #[cold]
    fn indivisible(&self, buffer: &str, len: usize, ranks: usize) -> Error {
        let name = self.form.collective().map(|c| c.to_string().replace('-', "_"));
        invalid_length(format!(
            "the {len} elements of the {buffer} do not divide among {ranks} ranks; \
             {}_v takes uneven shares",
            name.unwrap_or_default()
        ))
    }

    #[cold]
    fn wrong_output(&self, shares: usize, ranks: usize) -> Error {
        invalid_length(format!(
            "the output has {} elements, but an input of {} on {ranks} ranks needs {}",
            self.output.len(),
            self.input.len(),
            self.len as u128 * shares as u128,
        ))
    }

    fn check_counts(&self, shares: [usize; 2], rank: usize, ranks: usize) -> Result<()> {
        let lists = match &self.form.shares {
            Shares::Even => return Ok(()),
            Shares::Counts(counts) => [counts; 2],
            Shares::Pairwise { send, recv } => [send, recv],
        };
        let buffers = [("input", self.input), ("output", self.output)];
        for (((name, region), counts), shares) in buffers.into_iter().zip(lists).zip(shares) {
            if counts.len() != ranks {
                return Err(invalid_length(format!(
                    "there are {} counts for {ranks} ranks",
                    counts.len()
                )));
            }
            let needed: u128 = match shares {
                0 => 0,
                1 => counts[rank] as u128,
                _ => counts.iter().map(|&count| count as u128).sum(),
            };
            if needed != region.len() as u128 {
                return Err(invalid_length(format!(
                    "the {name} has {} elements, but the counts {counts:?} need {needed}",
                    region.len()
                )));
            }
        }
        Ok(())
    }
}

#[cold]
fn invalid_length(message: String) -> Error {
    Error::new(ErrorKind::InvalidLength, message)
}

#[cold]
pub(super) fn outside(role: &str, rank: usize, ranks: usize) -> Error {
    Error::new(ErrorKind::OutOfBounds, format!("{role} {rank} is not one of the {ranks} ranks"))
}

/// Like [`outside`], for a group with these `members`. A common cause is that `rank` is a rank of the world.
#[cold]
pub(crate) fn outside_group(role: &str, rank: usize, members: &[usize]) -> Error {
    let error = outside(role, rank, members.len());
    if members.iter().copied().eq(0..members.len()) {
        return error;
    }
    let mut sorted = members.to_vec();
    sorted.sort_unstable();
    let position = members.iter().position(|&member| member == rank);
    let hint =
        position.map(|own| format!("; rank {rank} of the world is rank {own} of this group"));
    let problem =
        format!("{error} in the group of {}{}", RankList(&sorted), hint.unwrap_or_default());
    Error::new(error.kind(), problem)
}
