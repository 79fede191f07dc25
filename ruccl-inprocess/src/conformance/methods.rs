//! Making a case's call with the method that a program would use.
//!
//! Each method is compiled for each type of element and device. So only `f32` goes through them all, and
//! the suite's struct through those that take an operator.

use ruccl_core::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scan, Scatter,
};
use ruccl_core::{
    CollectiveStats, Comm, Communicator, DeviceBuffer, InProcessDevice, ReduceOp, Result,
};

use super::arithmetic::{identity, own_operator};
use super::buffer::{Bits, CaseBuffer, STRUCT, Struct};
use super::case::CallStyle::{Allocating, InPlace, Into};
use super::case::Case;
use super::case::CaseOperation::{CopyRange, Even, Uneven};
use crate::{DistributedBuffer, InProcessCollective, RootedBuffer};

/// The operator, the root and the counts, for whichever calls take them.
fn arguments(case: &Case) -> (ReduceOp, usize, Vec<usize>) {
    (case.op.unwrap_or(ReduceOp::Sum), case.root(), case.counts(|rank| (rank, rank)))
}

fn matrix(case: &Case) -> Vec<Vec<usize>> {
    (0..case.ranks).map(|from| case.counts(|to| (from, to))).collect()
}

fn combine(a: Struct, b: Struct) -> Struct {
    Struct::decode(own_operator(a.encode(), b.encode()))
}

pub(super) fn fold_on_group<D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    inputs: &[CaseBuffer<Struct, D>],
    outputs: &mut [CaseBuffer<Struct, D>],
) -> Result<CollectiveStats> {
    let (root, identity) = (case.root(), Struct::decode(identity(STRUCT, None)));
    match case.operation {
        _ if case.is_exclusive => group.exclusive_scan_with(outputs, identity, combine),
        Even(Scan) => group.scan_with(outputs, combine),
        Even(AllReduce) => group.all_reduce_with(outputs, combine),
        Even(ReduceScatter) => group.reduce_scatter_with(inputs, outputs, combine),
        _ => group.reduce_with(inputs, &mut RootedBuffer::new(&mut outputs[root], root), combine),
    }
}

pub(super) fn fold_on_rank<D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    input: &CaseBuffer<Struct, D>,
    output: &mut CaseBuffer<Struct, D>,
) -> Result<CollectiveStats> {
    let identity = Struct::decode(identity(STRUCT, None));
    match case.operation {
        _ if case.is_exclusive => comm.exclusive_scan_with(output, identity, combine),
        Even(Scan) => comm.scan_with(output, combine),
        Even(AllReduce) => comm.all_reduce_with(output, combine),
        Even(ReduceScatter) => comm.reduce_scatter_with(input, output, combine),
        _ => comm.reduce_with(input, output, combine, case.root()),
    }
}

pub(super) fn call_group<D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    inputs: &[CaseBuffer<f32, D>],
    outputs: &mut Vec<CaseBuffer<f32, D>>,
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    let input = RootedBuffer::new(&inputs[root], root);
    let mut output = RootedBuffer::new(&mut outputs[root], root);
    match (case.operation, case.style) {
        (_, Allocating) => call_allocating(group, case, inputs, outputs),
        (Even(AllReduce), InPlace) => group.all_reduce(outputs, op),
        (Even(Scan), InPlace) => group.scan(outputs, op),
        (Even(AllGather), InPlace) => group.all_gather_in_place(outputs),
        (Even(Reduce { .. }), Into) => group.reduce_into(inputs, &mut output, op),
        (Uneven(ReduceScatter), _) => group.reduce_scatter_v_into(inputs, outputs, &counts, op),
        (Uneven(AllToAll), _) => group.all_to_all_v_into(inputs, outputs, &matrix(case)),
        (Even(Broadcast { .. }), _) => group.broadcast(outputs, root),
        (Even(Reduce { .. }), InPlace) => group.reduce_in_place(outputs, op, root),
        (Even(ReduceScatter), InPlace) => group.reduce_scatter_in_place(outputs, op),
        (CopyRange, InPlace) => group.send_recv_within(outputs, &case.transfer()),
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
    }
}

/// Puts the buffers that the call returns into `outputs`.
fn call_allocating<D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    inputs: &[CaseBuffer<f32, D>],
    outputs: &mut Vec<CaseBuffer<f32, D>>,
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    let input = RootedBuffer::new(&inputs[root], root);
    let mut on_root = |(output, stats): (RootedBuffer<DeviceBuffer<f32, D>>, _)| {
        let root = output.root();
        outputs[root] = CaseBuffer::Resident(output.into_inner());
        stats
    };
    let (on_all, stats): (DistributedBuffer<f32, D>, _) = match case.operation {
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

pub(super) fn call_rank<D: InProcessDevice>(
    comm: &Comm<D>,
    case: &Case,
    input: &CaseBuffer<f32, D>,
    output: &mut CaseBuffer<f32, D>,
) -> Result<CollectiveStats> {
    let (op, root, counts) = arguments(case);
    match (case.operation, case.style) {
        (Even(AllReduce), InPlace) => comm.all_reduce(output, op),
        (Even(Scan), InPlace) => comm.scan(output, op),
        (Even(AllGather), InPlace) => comm.all_gather_in_place(output),
        (Even(Reduce { .. }), Into) => comm.reduce(input, output, op, root),
        (Uneven(ReduceScatter), _) => comm.reduce_scatter_v(input, output, &counts, op),
        (Uneven(AllToAll), _) => {
            let [send, recv] = case.pairwise_counts(comm.rank());
            comm.all_to_all_v(input, output, &send, &recv)
        }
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
    }
}
