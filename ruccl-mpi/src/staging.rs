//! Host copies of the buffers that only a device's engine can reach.

use ruccl_core::backend::{Call, Entered, Region, catch_panic};
use ruccl_core::engine::{Area, Job, Member, Place, Transfer};
use ruccl_core::{ElementType, Error, ErrorKind, ReduceOp, Result};

use crate::span::{Scratch, Span};

/// A call's input and output in host memory.
///
/// It holds all that is the device's, and no panic of the device unwinds out of it.
pub(crate) struct Staging {
    pub(crate) spans: [Span; 2],
    element: ElementType,
    entered: Option<Entered>,
    output: Region,
    copies: Vec<Scratch>,
}

impl Staging {
    /// Brings the input to the host, and finds room there for the output. If that fails, the call
    /// gets a refusal. The call is left with no value whose destructor is a user's.
    ///
    /// # Safety
    ///
    /// The call is as `Loans` made it. Those loans, and the staging, outlive every use of the
    /// spans, of which only the second is written.
    pub(crate) unsafe fn new(call: &mut Call<'_>) -> Self {
        let mut staging = Self {
            spans: [Span::EMPTY; 2],
            element: call.element,
            entered: call.entered.take(),
            output: call.output,
            copies: Vec::new(),
        };
        // SAFETY: the regions of a call without a refusal are lent for as long as the spans are used.
        let refusal = call.refusal.take().or_else(|| unsafe { staging.fill(call.input) }.err());
        call.refusal = refusal.map(|error| error.without_source());
        staging
    }

    /// # Safety
    ///
    /// `input` and the output stay lent for as long as the spans are used.
    unsafe fn fill(&mut self, input: Region) -> Result<()> {
        for (span, region) in self.spans.iter_mut().zip([input, self.output]) {
            let bytes = self.element.bytes(region.len())?;
            if bytes > 0 && region.on_device() {
                let mut copy = Scratch::try_new(bytes).ok_or_else(|| no_room(bytes))?;
                // SAFETY: the staging keeps the copy, and outlives every use of its spans.
                *span = unsafe { copy.span() };
                self.copies.push(copy);
            } else if bytes > 0 {
                // SAFETY: the region is host memory of this length, and stays lent.
                *span = unsafe { Span::new(region.address(), bytes) };
            }
        }
        self.copy(input, Region::host(self.spans[0].address(), input.len()))
    }

    /// Leaves the output's elements from `len` on as they are on the device.
    pub(crate) fn truncate_output(&mut self, len: usize) {
        self.output = self.output.slice(0..len, self.element).unwrap_or(self.output);
    }

    /// Takes the output to the device, if that is where it belongs.
    pub(crate) fn finish(&self) -> Result<()> {
        self.copy(Region::host(self.spans[1].address(), self.output.len()), self.output)
    }

    /// Copies between a region of the call and its host copy, if it has one.
    fn copy(&self, input: Region, output: Region) -> Result<()> {
        let is_staged = !input.is_empty() && (input.on_device() || output.on_device());
        let Some(Entered { engine, fence }) = self.entered.as_ref().filter(|_| is_staged) else {
            return Ok(());
        };
        // Every engine can copy bytes.
        let (element, [input, output]) = match self.element.is_basic() {
            true => (self.element, [input, output]),
            false => (ElementType::U8, [input, output].map(|it| it.as_bytes(self.element))),
        };
        let start = |area| vec![Place { member: 0, area, offset: 0 }];
        let (sources, destinations) = (start(Area::Input), start(Area::Output));
        let mut job = Job::new(element, ReduceOp::Sum, false);
        job.members.push(Member { entered: fence.clone(), input, output, scratch_len: 0 });
        job.steps.push(vec![Transfer {
            member: 0,
            len: input.len(),
            divisor: 1,
            sources,
            destinations,
        }]);
        // SAFETY: one region was lent for this engine and still is, and the other is a host copy of
        // the same length.
        catch_panic(|| engine.exit(&unsafe { engine.launch(&job) }?))
            .unwrap_or_else(|panic| Err(Error::device(format!("its engine panicked: {panic}"))))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The fence is the device's own value. The panic hook has shown any panic of its destructor.
        let _ = catch_panic(|| drop(self.entered.take()));
    }
}

fn no_room(bytes: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes to stage a buffer"))
}
