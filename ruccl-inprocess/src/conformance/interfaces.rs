//! Making a case's call through each interface. The rest of the suite sees only untyped bits.
//!
//! Most collectives are made from a [`Form`], which needs the element type only to lend the buffers. That
//! keeps the suite quick to compile. The others use the typed [methods](super::methods).

use ruccl_core::backend::{Call, Form, Loans, Operator, Participant, Shares, abort_on_unwind};
use ruccl_core::{
    Collective, CollectiveStats, Comm, Communicator, ElementType, InProcessDevice, Result, bf16,
    f16,
};

use super::buffer::{Bits, CaseBuffer, Struct};
use super::case::CaseOperation::{CopyRange, Even, Shift, Uneven};
use super::case::{CallStyle, Case};
use super::methods;
use super::reference::Contents;
use crate::InProcessCollective;

type Called<T> = Result<(T, CollectiveStats)>;

/// The instance of `function` for an element type.
macro_rules! typed {
    ($function:ident, $element:expr) => {
        match $element {
            ElementType::F32 => $function::<f32, _>,
            ElementType::F64 => $function::<f64, _>,
            ElementType::F16 => $function::<f16, _>,
            ElementType::Bf16 => $function::<bf16, _>,
            ElementType::I8 => $function::<i8, _>,
            ElementType::I16 => $function::<i16, _>,
            ElementType::I32 => $function::<i32, _>,
            ElementType::I64 => $function::<i64, _>,
            ElementType::U8 => $function::<u8, _>,
            ElementType::U16 => $function::<u16, _>,
            ElementType::U32 => $function::<u32, _>,
            ElementType::U64 => $function::<u64, _>,
            ElementType::Bool => $function::<bool, _>,
            ElementType::Isize => $function::<isize, _>,
            ElementType::Usize => $function::<usize, _>,
            ElementType::Plain(_) => $function::<Struct, _>,
            #[cfg(feature = "num-complex")]
            ElementType::Complex32 => $function::<num_complex::Complex32, _>,
            #[cfg(feature = "num-complex")]
            ElementType::Complex64 => $function::<num_complex::Complex64, _>,
            #[cfg(feature = "float8")]
            ElementType::F8E4M3 => $function::<float8::F8E4M3, _>,
            #[cfg(feature = "float8")]
            ElementType::F8E5M2 => $function::<float8::F8E5M2, _>,
            other => unreachable!("the suite lacks {other}"),
        }
    };
}

pub(super) fn call_as_one_caller<D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    before: &[Contents],
) -> Called<Vec<Contents>> {
    let devices = group.devices();
    match (case.operation, case.style) {
        (CopyRange, CallStyle::Into) => typed!(copy_range, case.element)(group, case, before),
        _ if case.has_own_operator() => {
            with_all_buffers(devices, case, before, |inputs, outputs| {
                methods::fold_on_group(group, case, inputs, outputs)
            })
        }
        _ if case.uses_methods() => with_all_buffers(devices, case, before, |inputs, outputs| {
            methods::call_group(group, case, inputs, outputs)
        }),
        _ => {
            let make =
                |rank| typed!(erased, case.element)(&devices[rank], case, (rank, &before[rank]));
            let mut all = (0..case.ranks).map(make).collect::<Result<Vec<_>>>()?;
            let mut each = all.iter_mut();
            let lend = as_lender(|loans, call, participant| {
                call.form = case.form(participant.rank);
                each.next().expect("there is one for each rank").lend(loans, call, participant);
            });
            let stats = match case.is_exclusive {
                true => group.fold(case.form(0), Operator::exclusive(), lend),
                false => group.run(&case.form(0), lend),
            }?;
            Ok((all.iter().map(|buffers| buffers.contents()).collect::<Result<_>>()?, stats))
        }
    }
}

/// Gives a closure the lifetimes that lending needs.
fn as_lender<'a, D: 'a, F: FnMut(&mut Loans<'a>, &mut Call<'_>, Participant<'a, D>)>(lend: F) -> F {
    lend
}

pub(super) fn call_as_rank<D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    before: &Contents,
) -> Called<Contents> {
    let (rank, device) = (comm.rank(), comm.device());
    if case.has_own_operator() {
        with_buffers(comm, case, before, methods::fold_on_rank)
    } else if case.operation == Shift || case.is_exclusive {
        typed!(shift_or_scan, case.element)(comm, case, before)
    } else if case.uses_methods() {
        with_buffers(comm, case, before, methods::call_rank)
    } else {
        let mut buffers = typed!(erased, case.element)(device, case, (rank, before))?;
        let (mut loans, mut call) = (Loans::default(), Call::new(case.form(rank)));
        buffers.lend(&mut loans, &mut call, Participant { rank, ranks: case.ranks, device });
        // SAFETY: the loans made the call for this rank and group, and are settled after it.
        let stats = abort_on_unwind(true, || unsafe { comm.backend().run(&call) })?;
        loans.settle()?;
        Ok((buffers.contents()?, stats))
    }
}

impl Case {
    /// Whether its collective is made with a typed method, and not from its form.
    fn uses_methods(&self) -> bool {
        self.element == ElementType::F32 && !self.is_exclusive
    }

    /// The form of its collective on `rank`.
    fn form(&self, rank: usize) -> Form<'static> {
        let (Even(collective) | Uneven(collective)) = self.operation else {
            unreachable!("{self} is not a collective")
        };
        let mut form = Form::new("collective", collective.with_root(self.root()));
        form.op = self.op;
        form.shares = match self.operation {
            Uneven(Collective::AllToAll) => {
                let [send, recv] = self.pairwise_counts(rank).map(Into::into);
                Shares::Pairwise { send, recv }
            }
            Uneven(_) => Shares::Counts(self.counts(|rank| (rank, rank)).into()),
            _ => Shares::Even,
        };
        form
    }
}

/// One rank's input and output.
struct Buffers<T, D: InProcessDevice> {
    input: CaseBuffer<T, D>,
    output: CaseBuffer<T, D>,
    is_in_place: bool,
}

/// [`Buffers`] of any element type.
trait AnyBuffers<D> {
    fn lend<'a>(&'a mut self, loans: &mut Loans<'a>, call: &mut Call<'_>, by: Participant<'a, D>);
    fn contents(&self) -> Result<Contents>;
}

impl<T: Bits, D: InProcessDevice> Buffers<T, D> {
    fn new(device: &D, case: &Case, (rank, contents): (usize, &Contents)) -> Result<Self> {
        let [input, output] = case.resident(rank);
        Ok(Self {
            input: CaseBuffer::new(device, &contents.input, input)?,
            output: CaseBuffer::new(device, &contents.output, output)?,
            is_in_place: case.style == CallStyle::InPlace,
        })
    }
}

impl<T: Bits, D: InProcessDevice> AnyBuffers<D> for Buffers<T, D> {
    fn lend<'a>(&'a mut self, loans: &mut Loans<'a>, call: &mut Call<'_>, by: Participant<'a, D>) {
        match self.is_in_place {
            true => loans.in_place(call, by, &mut self.output),
            false => loans.out_of_place(call, by, &self.input, &mut self.output),
        }
    }

    fn contents(&self) -> Result<Contents> {
        Ok(Contents { input: self.input.bits()?, output: self.output.bits()? })
    }
}

fn erased<T: Bits, D: InProcessDevice>(
    device: &D,
    case: &Case,
    before: (usize, &Contents),
) -> Result<Box<dyn AnyBuffers<D>>> {
    Ok(Box::new(Buffers::<T, D>::new(device, case, before)?))
}

type RankCall<T, D> =
    fn(&Comm<D>, &Case, &CaseBuffer<T, D>, &mut CaseBuffer<T, D>) -> Result<CollectiveStats>;

/// Makes `call` on this rank's buffers, and returns what they then hold.
fn with_buffers<T: Bits, D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    before: &Contents,
    call: RankCall<T, D>,
) -> Called<Contents> {
    let mut buffers = Buffers::new(comm.device(), case, (comm.rank(), before))?;
    let stats = call(comm, case, &buffers.input, &mut buffers.output)?;
    Ok((buffers.contents()?, stats))
}

/// Makes `call` on every rank's inputs and outputs, and returns what they then hold.
fn with_all_buffers<T: Bits, D: InProcessDevice>(
    devices: &[D],
    case: &Case,
    before: &[Contents],
    call: impl FnOnce(&[CaseBuffer<T, D>], &mut Vec<CaseBuffer<T, D>>) -> Result<CollectiveStats>,
) -> Called<Vec<Contents>> {
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for rank in 0..case.ranks {
        let buffers = Buffers::new(&devices[rank], case, (rank, &before[rank]))?;
        inputs.push(buffers.input);
        outputs.push(buffers.output);
    }
    let (stats, mut after) = (call(&inputs, &mut outputs)?, Vec::new());
    for rank in 0..case.ranks {
        after.push(Contents { input: inputs[rank].bits()?, output: outputs[rank].bits()? });
    }
    Ok((after, stats))
}

fn copy_range<T: Bits, D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    before: &[Contents],
) -> Called<Vec<Contents>> {
    with_all_buffers::<T, D>(group.devices(), case, before, |inputs, outputs| {
        group.send_recv(inputs, outputs, &case.transfer())
    })
}

fn shift_or_scan<T: Bits, D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    before: &Contents,
) -> Called<Contents> {
    with_buffers::<T, D>(comm, case, before, |comm, case, input, output| {
        let (rank, ranks) = (comm.rank(), case.ranks);
        match case.op {
            Some(op) => comm.exclusive_scan(output, op),
            None => {
                comm.send_recv(input, output, (rank + 1) % ranks, (rank + ranks - 1) % ranks, 0)
            }
        }
    })
}
