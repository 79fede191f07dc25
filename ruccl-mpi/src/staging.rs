//! Host copies of the buffers that only a device's engine can reach.

use ruccl_core::backend::{Call, Entered, Region};
use ruccl_core::engine::{Area, Job, Member, Place, Transfer};
use ruccl_core::{ElementType, Error, ErrorKind, ReduceOp, Result};

use crate::span::{Scratch, Span};

/// A call's input and output in host memory.
pub(crate) struct Staging {
    pub(crate) spans: [Span; 2],
    element: ElementType,
    entered: Option<Entered>,
    /// Where the result belongs, if that is on the device.
    home: Option<Region>,
    _copies: Vec<Scratch>,
}

impl Staging {
    /// No buffers, for a call that has been refused or that has none.
    pub(crate) fn empty() -> Self {
        // SAFETY: there are no bytes.
        let spans = [unsafe { Span::new(Region::EMPTY.address(), 0) }; 2];
        Self { spans, element: ElementType::U8, entered: None, home: None, _copies: Vec::new() }
    }

    /// Brings the input to the host, and finds room there for the output.
    ///
    /// # Safety
    ///
    /// The call is as `Loans` made it, with no refusal. Those loans, and the staging, outlive every
    /// use of the spans, of which only the second is written.
    pub(crate) unsafe fn new(call: &Call<'_>) -> Result<Self> {
        let mut copies = Vec::new();
        let mut on_host = |region: Region| {
            let bytes = call.element.bytes(region.len())?;
            if bytes == 0 {
                return Ok(Self::empty().spans[0]);
            } else if !region.on_device() {
                // SAFETY: the caller's promise.
                return Ok(unsafe { Span::new(region.address(), bytes) });
            }
            let mut copy = Scratch::try_new(bytes).ok_or_else(|| no_room(bytes))?;
            // SAFETY: the staging keeps the copy.
            let span = unsafe { copy.span() };
            copies.push(copy);
            Ok::<_, Error>(span)
        };
        let spans = [on_host(call.input)?, on_host(call.output)?];
        let home = Some(call.output).filter(|output| output.on_device());
        let (element, entered) = (call.element, call.entered.clone());
        let staging = Self { spans, element, entered, home, _copies: copies };
        if call.input.on_device() {
            staging.copy(call.input, Region::host(spans[0].address(), call.input.len()))?;
        }
        Ok(staging)
    }

    /// Takes the output to the device, if that is where it belongs.
    pub(crate) fn finish(&self) -> Result<()> {
        let staged = |home: Region| Region::host(self.spans[1].address(), home.len());
        self.home.map_or(Ok(()), |home| self.copy(staged(home), home))
    }

    fn copy(&self, input: Region, output: Region) -> Result<()> {
        let Some(Entered { engine, fence }) = self.entered.as_ref().filter(|_| !input.is_empty())
        else {
            return Ok(());
        };
        let start = |area| vec![Place { member: 0, area, offset: 0 }];
        let (sources, destinations) = (start(Area::Input), start(Area::Output));
        let mut job = Job::new(self.element, ReduceOp::Sum, false);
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
        engine.exit(&unsafe { engine.launch(&job) }?)
    }
}

fn no_room(bytes: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes to stage a buffer"))
}
