//! Host copies of the buffers that only a device's engine can reach.

use super::entered::enter;
use super::{Call, Direction, Entered, Message, Operation, Region, catch_panic};
use crate::allocation::zeroed_vec;
use crate::buffer::{Lender, Loans};
use crate::engine::{Area, Job, Member, Place, Transfer};
use crate::{Buffer, Element, ElementType, Error, InProcessDevice, ReduceOp, Result};

/// Host copies of a call's device buffers, which let a back end that moves only host memory serve
/// any device.
///
/// Staging changes a call or a message so that all of its regions are on the host, and so that
/// dropping it runs no user's destructor. If staging fails, the call gets a refusal. A panic of the
/// device is caught. `docs/backends.md` has an example.
#[derive(Debug)]
pub struct Staging(Option<Box<Copies>>);

#[derive(Debug)]
struct Copies {
    element: ElementType,
    entered: Option<Entered>,
    /// The output region that was lent, and its host copy.
    output: [Region; 2],
    /// The host copies. `u64` aligns them for every element type.
    memory: Vec<Vec<u64>>,
}

impl Staging {
    /// Copies the call's input to the host, and allocates host memory for its output.
    ///
    /// # Safety
    ///
    /// The call is as [`Loans`](super::Loans) made it. Those loans outlive the staging, which
    /// outlives every use of the call's regions.
    #[inline]
    pub unsafe fn of_call(call: &mut Call<'_>) -> Self {
        // A plan that is called by name may leave parts of its output as they were.
        let keeps_output = matches!(call.form.operation, Operation::Custom(_));
        let regions = [&mut call.input, &mut call.output];
        Self::new(call.element, call.entered.take(), &mut call.refusal, regions, keeps_output)
    }

    /// Like [`of_call`](Self::of_call), for a send or a receive.
    ///
    /// # Safety
    ///
    /// As for [`of_call`](Self::of_call).
    #[inline]
    pub unsafe fn of_message(message: &mut Message) -> Self {
        let mut unused = Region::EMPTY;
        let regions = match message.direction {
            Direction::Send => [&mut message.region, &mut unused],
            Direction::Recv | Direction::Probe => [&mut unused, &mut message.region],
        };
        Self::new(message.element, message.entered.take(), &mut message.refusal, regions, false)
    }

    #[inline]
    fn new(
        element: ElementType,
        entered: Option<Entered>,
        refusal: &mut Option<Error>,
        regions: [&mut Region; 2],
        keeps_output: bool,
    ) -> Self {
        let mut copies = entered.map(|entered| {
            let (entered, output) = (Some(entered), [Region::EMPTY; 2]);
            Box::new(Copies { element, entered, output, memory: Vec::new() })
        });
        let failure = refusal.take().or_else(|| copies.as_mut()?.fill(regions, keeps_output).err());
        *refusal = failure.map(|error| error.without_source());
        Self(copies)
    }

    /// Copies the first `len` elements of the output back to the device, if the output was staged.
    ///
    /// Call this once the call has succeeded. Pass `usize::MAX` for the whole output.
    #[inline]
    pub fn finish(self, len: usize) -> Result<()> {
        let Some(copies) = self.0 else { return Ok(()) };
        let [lent, host] = copies.output.map(|it| it.slice(0..len, copies.element).unwrap_or(it));
        copies.copy(host, lent)
    }
}

/// Gives `read` the shape of `buffer`, and its bytes on the host.
pub(crate) fn download<D: InProcessDevice, B: Buffer<D> + ?Sized, T>(
    device: &D,
    buffer: &B,
    read: impl FnOnce(&[usize], &[u8]) -> T,
) -> Result<T> {
    let (mut loans, lender, element) = (Loans::default(), Lender::of(device), B::Element::TYPE);
    let (mut region, shape) = loans.read(buffer, lender)?;
    let (mut unused, mut refusal) = (Region::EMPTY, None);
    let _copy = Staging::new(
        element,
        enter(lender.engine)?,
        &mut refusal,
        [&mut region, &mut unused],
        false,
    );
    refusal.map_or(Ok(()), Err)?;
    let bytes = match region.len() * element.size() {
        0 => &[],
        // SAFETY: the region is on the host, where the loans or the copy keep it. Elements have no padding.
        len => unsafe { std::slice::from_raw_parts(region.address(), len) },
    };
    Ok(read(&shape, bytes))
}

impl Copies {
    fn fill(&mut self, [input, output]: [&mut Region; 2], keeps_output: bool) -> Result<()> {
        let (host_input, host_output) = (self.on_host(*input)?, self.on_host(*output)?);
        self.copy(*input, host_input)?;
        if keeps_output {
            self.copy(*output, host_output)?;
        }
        self.output = [*output, host_output];
        (*input, *output) = (host_input, host_output);
        Ok(())
    }

    /// Returns `region` if it is on the host, and otherwise allocates a host region of its length.
    fn on_host(&mut self, region: Region) -> Result<Region> {
        if !region.on_device() {
            return Ok(region);
        }
        let bytes = self.element.bytes(region.len())?;
        let mut words = zeroed_vec::<u64>(bytes.div_ceil(size_of::<u64>()))?;
        let copy = Region::host(words.as_mut_ptr().cast(), region.len());
        self.memory.push(words);
        Ok(copy)
    }

    /// Copies between a lent region and its host copy, unless they are the same.
    fn copy(&self, input: Region, output: Region) -> Result<()> {
        let is_staged = !input.is_empty() && (input.on_device() || output.on_device());
        let Some(Entered { engine, fence }) = self.entered.as_ref().filter(|_| is_staged) else {
            return Ok(());
        };
        // Every engine can copy the basic types.
        let element = self.element.basic();
        let [input, output] = [input, output].map(|it| it.cast(self.element, element));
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

impl Drop for Copies {
    fn drop(&mut self) {
        // The fence's destructor is the device's code. If it panics, the panic hook has printed the message.
        let _ = catch_panic(|| drop(self.entered.take()));
    }
}
