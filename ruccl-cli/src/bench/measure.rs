//! Making the calls of one row: a first that is checked, and then many that are timed.

use std::slice;
use std::time::Duration;

use ruccl_inprocess::{
    Collective, CollectiveStats, Comm, Communicator, DeviceBuffer, ElementType, Error,
    InProcessCollective, ReduceOp, Result, RootedBuffer, World, bf16, f16,
};

use super::pattern::{Sample, Work};
use super::timing::{Timed, seconds_a_call};

pub(super) enum Interface<D> {
    Single(InProcessCollective<D>),
    Threads(Box<World<D>>),
}

pub(super) struct Measured {
    pub(super) seconds: f64,
    pub(super) wrong: usize,
    pub(super) stats: CollectiveStats,
}

impl<D: Timed> Interface<D> {
    pub(super) fn measure(&self, work: &Work) -> Result<Measured> {
        match self {
            Self::Single(group) => one_caller(group, work),
            Self::Threads(world) => {
                let mut ranks = world.run(|comm| one_rank(&comm, work))?;
                let wrong = ranks.iter().map(|rank| rank.wrong).sum();
                Ok(Measured { wrong, ..ranks.swap_remove(0) })
            }
        }
    }
}

fn one_caller<D: Timed>(group: &InProcessCollective<D>, work: &Work) -> Result<Measured> {
    let mut buffers = upload(group.devices(), 0, work)?;
    let stats = buffers.call_group(group, work)?;
    let wrong = buffers.count_wrong(0, work)?;
    let seconds = seconds_a_call(&mut |calls| {
        D::time(group.devices(), &mut || {
            (0..calls).try_for_each(|_| buffers.call_group(group, work).map(drop))
        })
    })?;
    Ok(Measured { seconds, wrong, stats })
}

fn one_rank<D: Timed>(comm: &Comm<D>, work: &Work) -> Result<Measured> {
    let device = slice::from_ref(comm.device());
    let mut buffers = upload(device, comm.rank(), work)?;
    let stats = buffers.call_rank(comm, work)?;
    let wrong = buffers.count_wrong(comm.rank(), work)?;
    let seconds = seconds_a_call(&mut |calls| {
        comm.barrier()?;
        let own = D::time(device, &mut || {
            (0..calls).try_for_each(|_| buffers.call_rank(comm, work).map(drop))
        })?;
        // All ranks take the slowest one's time, and so choose the same number of calls.
        let mut seconds = [own.as_secs_f64()];
        comm.all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(Duration::from_secs_f64(seconds[0]))
    })?;
    Ok(Measured { seconds, wrong, stats })
}

/// The buffers of consecutive ranks, whatever their element type.
trait Buffers<D> {
    fn call_group(
        &mut self,
        group: &InProcessCollective<D>,
        work: &Work,
    ) -> Result<CollectiveStats>;
    fn call_rank(&mut self, comm: &Comm<D>, work: &Work) -> Result<CollectiveStats>;
    fn count_wrong(&self, first_rank: usize, work: &Work) -> Result<usize>;
}

fn upload<D: Timed>(devices: &[D], first_rank: usize, work: &Work) -> Result<Box<dyn Buffers<D>>> {
    let upload = match work.element {
        ElementType::F32 => Typed::<f32, D>::upload,
        ElementType::F64 => Typed::<f64, D>::upload,
        ElementType::F16 => Typed::<f16, D>::upload,
        ElementType::Bf16 => Typed::<bf16, D>::upload,
        ElementType::I8 => Typed::<i8, D>::upload,
        ElementType::I16 => Typed::<i16, D>::upload,
        ElementType::I32 => Typed::<i32, D>::upload,
        ElementType::I64 => Typed::<i64, D>::upload,
        ElementType::U8 => Typed::<u8, D>::upload,
        ElementType::U16 => Typed::<u16, D>::upload,
        ElementType::U32 => Typed::<u32, D>::upload,
        ElementType::U64 => Typed::<u64, D>::upload,
        ElementType::Bool => Typed::<bool, D>::upload,
        other => return Err(cannot_time(&other)),
    };
    upload(devices, first_rank, work)
}

struct Typed<T, D: Timed> {
    inputs: Vec<DeviceBuffer<T, D>>,
    outputs: Vec<DeviceBuffer<T, D>>,
}

impl<T: Sample, D: Timed> Typed<T, D> {
    fn upload(devices: &[D], first_rank: usize, work: &Work) -> Result<Box<dyn Buffers<D>>> {
        let mut all = Self { inputs: Vec::new(), outputs: Vec::new() };
        for (rank, device) in (first_rank..).zip(devices) {
            let [input, output] = work.buffers(rank)?;
            all.inputs.push(DeviceBuffer::upload(device, &input)?);
            all.outputs.push(DeviceBuffer::upload(device, &output)?);
        }
        Ok(Box::new(all))
    }
}

impl<T: Sample, D: Timed> Buffers<D> for Typed<T, D> {
    fn call_group(
        &mut self,
        group: &InProcessCollective<D>,
        work: &Work,
    ) -> Result<CollectiveStats> {
        let (inputs, outputs) = (&self.inputs[..], &mut self.outputs[..]);
        let (op, root) = (work.op.unwrap_or(ReduceOp::Sum), work.root());
        let input = RootedBuffer::new(&inputs[root], root);
        let mut output = RootedBuffer::new(&mut outputs[root], root);
        match work.collective {
            Collective::Broadcast { .. } => group.broadcast(outputs, root),
            Collective::Reduce { .. } => group.reduce_into(inputs, &mut output, op),
            Collective::AllReduce if work.in_place => group.all_reduce(outputs, op),
            Collective::AllReduce => group.all_reduce_into(inputs, outputs, op),
            Collective::Gather { .. } => group.gather_into(inputs, &mut output),
            Collective::Scatter { .. } => group.scatter_into(&input, outputs),
            Collective::AllGather => group.all_gather_into(inputs, outputs),
            Collective::ReduceScatter => group.reduce_scatter_into(inputs, outputs, op),
            Collective::AllToAll => group.all_to_all_into(inputs, outputs),
            Collective::Scan => group.scan_into(inputs, outputs, op),
            other => Err(cannot_time(&other)),
        }
    }

    fn call_rank(&mut self, comm: &Comm<D>, work: &Work) -> Result<CollectiveStats> {
        let (input, output) = (&self.inputs[0], &mut self.outputs[0]);
        let (op, root) = (work.op.unwrap_or(ReduceOp::Sum), work.root());
        match work.collective {
            Collective::Broadcast { .. } => comm.broadcast(output, root),
            Collective::Reduce { .. } => comm.reduce(input, output, op, root),
            Collective::AllReduce if work.in_place => comm.all_reduce(output, op),
            Collective::AllReduce => comm.all_reduce_into(input, output, op),
            Collective::Gather { .. } => comm.gather(input, output, root),
            Collective::Scatter { .. } => comm.scatter(input, output, root),
            Collective::AllGather => comm.all_gather(input, output),
            Collective::ReduceScatter => comm.reduce_scatter(input, output, op),
            Collective::AllToAll => comm.all_to_all(input, output),
            Collective::Scan => comm.scan_into(input, output, op),
            other => Err(cannot_time(&other)),
        }
    }

    fn count_wrong(&self, first_rank: usize, work: &Work) -> Result<usize> {
        let outputs = (first_rank..).zip(&self.outputs);
        outputs.map(|(rank, output)| Ok(work.count_wrong(rank, &output.download()?))).sum()
    }
}

fn cannot_time(what: &dyn std::fmt::Display) -> Error {
    Error::other(format!("this program cannot time {what}"))
}
