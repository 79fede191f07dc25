//! Making a case's call through each interface. The rest of the suite sees only untyped bits.

use ruccl_core::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scan, Scatter,
};
use ruccl_core::{
    CollectiveStats, Comm, Communicator, DeviceBuffer, ElementType, InProcessDevice, ReduceOp,
    Result, bf16, f16,
};

use super::arithmetic::{identity, own_operator};
use super::buffer::{Bits, CaseBuffer, Struct};
use super::case::CallStyle::{Allocating, InPlace, Into};
use super::case::Case;
use super::case::CaseOperation::{CopyRange, Even, Shift, Uneven};
use super::reference::{Contents, RANGE_FROM, RANGE_TO};
use crate::{DistributedBuffer, InProcessCollective, PointToPointTransfer, RootedBuffer};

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
            ElementType::Plain => $function::<Struct, _>,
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
) -> Result<(Vec<Contents>, CollectiveStats)> {
    typed!(typed_one_caller, case.element)(group, case, before)
}

pub(super) fn call_as_rank<D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    before: &Contents,
) -> Result<(Contents, CollectiveStats)> {
    typed!(typed_rank, case.element)(comm, case, before)
}

fn typed_one_caller<T: Bits, D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    before: &[Contents],
) -> Result<(Vec<Contents>, CollectiveStats)> {
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for (rank, before) in before.iter().enumerate() {
        let (input, output) =
            make_buffers::<T, D>(&group.devices()[rank], before, case.resident(rank))?;
        inputs.push(input);
        outputs.push(output);
    }
    let stats = match case.style {
        Allocating if T::IS_BASIC => call_allocating(group, case, &inputs, &mut outputs),
        _ => call_group(group, case, &inputs, &mut outputs),
    }?;
    let mut after = Vec::new();
    for (input, output) in inputs.iter().zip(&outputs) {
        after.push(Contents { input: input.bits()?, output: output.bits()? });
    }
    Ok((after, stats))
}

fn typed_rank<T: Bits, D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    before: &Contents,
) -> Result<(Contents, CollectiveStats)> {
    let (input, mut output) =
        make_buffers::<T, D>(comm.device(), before, case.resident(comm.rank()))?;
    let stats = call_rank(comm, case, &input, &mut output)?;
    Ok((Contents { input: input.bits()?, output: output.bits()? }, stats))
}

fn make_buffers<T: Bits, D: InProcessDevice>(
    device: &D,
    contents: &Contents,
    [input, output]: [bool; 2],
) -> Result<(CaseBuffer<T, D>, CaseBuffer<T, D>)> {
    Ok((
        CaseBuffer::new(device, &contents.input, input)?,
        CaseBuffer::new(device, &contents.output, output)?,
    ))
}

/// The operator, the root and the counts, for whichever calls take them.
fn arguments(case: &Case) -> (ReduceOp, usize, Vec<usize>) {
    (case.op.unwrap_or(ReduceOp::Sum), case.root(), case.counts(|rank| (rank, rank)))
}

fn matrix(case: &Case) -> Vec<Vec<usize>> {
    (0..case.ranks).map(|from| case.counts(|to| (from, to))).collect()
}

/// The suite's own operator, and what it gives rank 0 of an exclusive scan.
fn own<T: Bits>() -> (impl Fn(T, T) -> T, T) {
    let bits = |value| T::encode(&[value])[0];
    (
        move |a, b| T::decode(&[own_operator(bits(a), bits(b))])[0],
        T::decode(&[identity(T::TYPE, None)])[0],
    )
}

// In these functions, a constant condition spares compiling the forms that a type is not given.

fn call_group<T: Bits, D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    inputs: &[CaseBuffer<T, D>],
    outputs: &mut [CaseBuffer<T, D>],
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    let range = RANGE_FROM..RANGE_FROM + case.len;
    let transfer = PointToPointTransfer::new(root, range, case.peer(), RANGE_TO);
    let input = RootedBuffer::new(&inputs[root], root);
    let mut output = RootedBuffer::new(&mut outputs[root], root);
    let (own, identity) = own::<T>();
    match (case.operation, case.style) {
        (Even(Scan), _) if T::IS_STRUCT && case.is_exclusive => {
            group.exclusive_scan_with(outputs, identity, own)
        }
        (Even(Scan), _) if T::IS_STRUCT => group.scan_with(outputs, own),
        (Even(AllReduce), _) if T::IS_STRUCT => group.all_reduce_with(outputs, own),
        (Even(Reduce { .. }), _) if T::IS_STRUCT => group.reduce_with(inputs, &mut output, own),
        (Even(ReduceScatter), _) if T::IS_STRUCT => group.reduce_scatter_with(inputs, outputs, own),
        _ if case.is_exclusive => group.exclusive_scan(outputs, op),
        (Even(AllReduce), InPlace) => group.all_reduce(outputs, op),
        (Even(Scan), InPlace) => group.scan(outputs, op),
        (Even(AllGather), InPlace) => group.all_gather_in_place(outputs),
        (Even(Reduce { .. }), Into) => group.reduce_into(inputs, &mut output, op),
        (Uneven(ReduceScatter), Into) => group.reduce_scatter_v_into(inputs, outputs, &counts, op),
        (Uneven(AllToAll), Into) => group.all_to_all_v_into(inputs, outputs, &matrix(case)),
        (CopyRange, Into) => group.send_recv(inputs, outputs, &transfer),
        form if T::IS_BASIC => match form {
            (Even(Broadcast { .. }), _) => group.broadcast(outputs, root),
            (Even(Reduce { .. }), InPlace) => group.reduce_in_place(outputs, op, root),
            (Even(ReduceScatter), InPlace) => group.reduce_scatter_in_place(outputs, op),
            (CopyRange, InPlace) => group.send_recv_within(outputs, &transfer),
            (Even(AllReduce), _) => group.all_reduce_into(inputs, outputs, op),
            (Even(Scan), _) => group.scan_into(inputs, outputs, op),
            (Even(Gather { .. }), _) => group.gather_into(inputs, &mut output),
            (Even(Scatter { .. }), _) => group.scatter_into(&input, outputs),
            (Even(AllGather), _) => group.all_gather_into(inputs, outputs),
            (Even(ReduceScatter), _) => group.reduce_scatter_into(inputs, outputs, op),
            (Even(AllToAll), _) => group.all_to_all_into(inputs, outputs),
            (Uneven(Gather { .. }), _) => group.gather_v_into(inputs, &mut output, &counts),
            (Uneven(Scatter { .. }), _) => group.scatter_v_into(&input, outputs, &counts),
            (Uneven(AllGather), _) => group.all_gather_v_into(inputs, outputs, &counts),
            _ => unreachable!("one caller has no {case}"),
        },
        _ => unreachable!("the grid has no {case}"),
    }
}

/// Puts the buffers that the call returns into `outputs`.
fn call_allocating<T: Bits, D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    inputs: &[CaseBuffer<T, D>],
    outputs: &mut Vec<CaseBuffer<T, D>>,
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    let input = RootedBuffer::new(&inputs[root], root);
    let mut on_root = |(output, stats): (RootedBuffer<DeviceBuffer<T, D>>, _)| {
        let root = output.root();
        outputs[root] = CaseBuffer::Resident(output.into_inner());
        stats
    };
    let (on_all, stats): (DistributedBuffer<T, D>, _) = match case.operation {
        Even(Reduce { .. }) => return group.reduce(inputs, op, root).map(&mut on_root),
        Even(Gather { .. }) => return group.gather(inputs, root).map(&mut on_root),
        Uneven(Gather { .. }) => return group.gather_v(inputs, &counts, root).map(&mut on_root),
        Even(Scatter { .. }) => group.scatter(&input),
        Even(AllGather) => group.all_gather(inputs),
        Even(ReduceScatter) => group.reduce_scatter(inputs, op),
        Even(AllToAll) => group.all_to_all(inputs),
        Uneven(Scatter { .. }) => group.scatter_v(&input, &counts),
        Uneven(AllGather) => group.all_gather_v(inputs, &counts),
        Uneven(ReduceScatter) => group.reduce_scatter_v(inputs, &counts, op),
        Uneven(AllToAll) => group.all_to_all_v(inputs, &matrix(case)),
        _ => unreachable!("one caller has no {case}"),
    }?;
    *outputs = on_all.into_iter().map(CaseBuffer::Resident).collect();
    Ok(stats)
}

fn call_rank<T: Bits, D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    input: &CaseBuffer<T, D>,
    output: &mut CaseBuffer<T, D>,
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    let (rank, ranks) = (comm.rank(), case.ranks);
    let (own, identity) = own::<T>();
    match (case.operation, case.style) {
        (Even(Scan), _) if T::IS_STRUCT && case.is_exclusive => {
            comm.exclusive_scan_with(output, identity, own)
        }
        (Even(Scan), _) if T::IS_STRUCT => comm.scan_with(output, own),
        (Even(AllReduce), _) if T::IS_STRUCT => comm.all_reduce_with(output, own),
        (Even(Reduce { .. }), _) if T::IS_STRUCT => comm.reduce_with(input, output, own, root),
        (Even(ReduceScatter), _) if T::IS_STRUCT => comm.reduce_scatter_with(input, output, own),
        _ if case.is_exclusive => comm.exclusive_scan(output, op),
        (Even(AllReduce), InPlace) => comm.all_reduce(output, op),
        (Even(Scan), InPlace) => comm.scan(output, op),
        (Even(AllGather), InPlace) => comm.all_gather_in_place(output),
        (Even(Reduce { .. }), Into) => comm.reduce(input, output, op, root),
        (Uneven(ReduceScatter), Into) => comm.reduce_scatter_v(input, output, &counts, op),
        (Uneven(AllToAll), Into) => {
            let (send, recv) = (case.counts(|to| (rank, to)), case.counts(|from| (from, rank)));
            comm.all_to_all_v(input, output, &send, &recv)
        }
        (Shift, Into) => {
            comm.send_recv(input, output, (rank + 1) % ranks, (rank + ranks - 1) % ranks, 0)
        }
        form if T::IS_BASIC => match form {
            (Even(Broadcast { .. }), _) => comm.broadcast(output, root),
            (Even(Reduce { .. }), InPlace) => comm.reduce_in_place(output, op, root),
            (Even(ReduceScatter), InPlace) => comm.reduce_scatter_in_place(output, op),
            (Even(AllReduce), _) => comm.all_reduce_into(input, output, op),
            (Even(Scan), _) => comm.scan_into(input, output, op),
            (Even(Gather { .. }), _) => comm.gather(input, output, root),
            (Even(Scatter { .. }), _) => comm.scatter(input, output, root),
            (Even(AllGather), _) => comm.all_gather(input, output),
            (Even(ReduceScatter), _) => comm.reduce_scatter(input, output, op),
            (Even(AllToAll), _) => comm.all_to_all(input, output),
            (Uneven(Gather { .. }), _) => comm.gather_v(input, output, &counts, root),
            (Uneven(Scatter { .. }), _) => comm.scatter_v(input, output, &counts, root),
            (Uneven(AllGather), _) => comm.all_gather_v(input, output, &counts),
            _ => unreachable!("a communicator has no {case}"),
        },
        _ => unreachable!("the grid has no {case}"),
    }
}
