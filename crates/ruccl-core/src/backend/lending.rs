//! Making a [`Call`] from buffers, with every check that one rank can make alone.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Call, Form, Loans, Region, Shares};
use crate::buffer::Shape;
use crate::engine::{Engine, Fence};
use crate::{Buffer, BufferMut, Collective, Element, Error, ErrorKind, InProcessDevice, Result};

/// A rank's place in its group.
#[derive(Debug)]
pub struct Seat<'a, D> {
    /// Its number.
    pub rank: usize,
    /// The size of the group.
    pub ranks: usize,
    /// Its device.
    pub device: &'a D,
}

/// A device's engine, which a call has entered. Whoever launches a job for it must `exit` too.
#[derive(Clone)]
pub struct Entered {
    /// The engine, which alone can reach the call's regions that are on the device.
    pub engine: Arc<dyn Engine>,
    /// What its `enter` returned.
    pub fence: Fence,
}

impl fmt::Debug for Entered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entered").finish_non_exhaustive()
    }
}

/// Enters the device's engine, if it has one. The buffers must have been lent already.
#[inline]
pub(super) fn enter(device: &impl InProcessDevice) -> Result<Option<Entered>> {
    let enter = |engine: &Arc<dyn Engine>| {
        Ok(Entered { fence: engine.enter()?, engine: Arc::clone(engine) })
    };
    device.access().engine().map(enter).transpose()
}

impl<'a> Loans<'a> {
    /// Borrows one buffer as both input and output. Where the two differ in length, the smaller is
    /// this rank's own share of it.
    #[inline]
    pub fn in_place<'f, D: InProcessDevice, B: BufferMut<D> + ?Sized>(
        &mut self,
        form: Form<'f>,
        seat: Seat<'a, D>,
        buffer: &'a mut B,
    ) -> Call<'f> {
        let mut call = Call { element: B::Element::TYPE, in_place: true, ..Call::new(form) };
        let lent = self.write(buffer, seat.device);
        let fitted = lent.and_then(|lent| call.fit_in_place(lent, seat.rank, seat.ranks));
        call.conclude(fitted, seat.device);
        call
    }

    /// Borrows an input and an output. Whichever the collective does not use on this rank is
    /// ignored, whatever its length.
    #[inline]
    pub fn out_of_place<'f, D, I, O>(
        &mut self,
        form: Form<'f>,
        seat: Seat<'a, D>,
        input: &'a I,
        output: &'a mut O,
    ) -> Call<'f>
    where
        D: InProcessDevice,
        I: Buffer<D> + ?Sized,
        O: BufferMut<D, Element = I::Element> + ?Sized,
    {
        let mut call = Call { element: I::Element::TYPE, ..Call::new(form) };
        let fitted = self.read(input, seat.device).and_then(|input| {
            call.fit(input, self.write(output, seat.device)?, seat.rank, seat.ranks)
        });
        call.conclude(fitted, seat.device);
        call
    }
}

impl Call<'_> {
    #[inline]
    fn conclude(&mut self, fitted: Result<()>, device: &impl InProcessDevice) {
        match fitted.and_then(|()| enter(device)) {
            Ok(entered) => self.entered = entered,
            Err(error) => self.refusal = Some(error),
        }
    }

    #[inline]
    fn fit_in_place(
        &mut self,
        (whole, shape): (Region, Shape),
        rank: usize,
        ranks: usize,
    ) -> Result<()> {
        let (mut input, mut output) = (whole, whole);
        let part = match self.form.collective() {
            Some(Collective::AllGather) => Some(&mut input),
            Some(Collective::ReduceScatter) => Some(&mut output),
            Some(Collective::AllToAll | Collective::Gather { .. } | Collective::Scatter { .. })
            | None => return Err(invalid_length("this operation cannot run in place".into())),
            Some(_) => None,
        };
        if let Some(part) = part {
            let len = self.share_of("buffer", whole.len(), ranks)?;
            let own: Range<usize> = rank * len..(rank + 1) * len;
            *part = whole.slice(own, self.element).ok_or_else(|| outside("rank", rank, ranks))?;
        }
        self.fit((input, Shape::new()), (output, Shape::new()), rank, ranks)?;
        self.shape = shape;
        Ok(())
    }

    #[inline]
    fn fit(
        &mut self,
        (input, input_shape): (Region, Shape),
        (output, output_shape): (Region, Shape),
        rank: usize,
        ranks: usize,
    ) -> Result<()> {
        if let Some(op) = self.form.op {
            op.check(self.element)?;
        }
        let Some(collective) = self.form.collective() else {
            (self.len, self.input, self.output) = (input.len(), input, output);
            self.shape = input_shape;
            return Ok(());
        };
        if let Some(root) = collective.root().filter(|&root| root >= ranks) {
            return Err(outside("root", root, ranks));
        }
        let inputs = collective.input_shares(rank, ranks);
        let outputs = collective.output_shares(rank, ranks);
        self.input = if inputs == 0 { Region::EMPTY } else { input };
        self.output = if outputs == 0 { Region::EMPTY } else { output };
        if self.form.shares != Shares::Even {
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
        if !(input_shape.is_empty() && output_shape.is_empty()) {
            self.shape = common_shape(collective, input_shape, output_shape, outputs)?;
        }
        Ok(())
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

/// The shape that must be the same on every rank.
fn common_shape(
    collective: Collective,
    input: Shape,
    output: Shape,
    outputs: usize,
) -> Result<Shape> {
    let element_wise = collective.reduces() && collective != Collective::ReduceScatter;
    if element_wise && outputs > 0 && !input.is_empty() && !output.is_empty() && input != output {
        return Err(invalid_length(format!(
            "the input has shape {input:?}, but the output has shape {output:?}"
        )));
    }
    // Only the root of these has an input.
    let one_input = matches!(collective, Collective::Scatter { .. } | Collective::Broadcast { .. });
    Ok(if one_input { output } else { input })
}

#[cold]
fn invalid_length(message: String) -> Error {
    Error::new(ErrorKind::InvalidLength, message)
}

#[cold]
pub(super) fn outside(role: &str, rank: usize, ranks: usize) -> Error {
    Error::new(ErrorKind::OutOfBounds, format!("{role} {rank} is not one of the {ranks} ranks"))
}
