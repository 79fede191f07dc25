//! ruccl's two interfaces, `World` and `InProcessCollective`, as contenders.

use std::hint::black_box;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ruccl_inprocess::{
    Collective, CollectiveStats, Comm, Communicator, CpuDevice, Element, InProcessCollective,
    ReduceOp::Sum, RootedBuffer, World,
};

use crate::Result;
use crate::cell::{Cell, Work};
use crate::timing::{Contender, warm_up_calls};

/// Every rank's input and output for one cell, on the ordinary heap. The contenders share them.
pub(crate) struct Buffers<T> {
    pub(crate) cell: Cell,
    value: T,
    ranks: Vec<Mutex<[Vec<T>; 2]>>,
}

impl<T: Element> Buffers<T> {
    /// Buffers full of `value`, which should not be zero: some machines write zeros faster.
    pub(crate) fn new(cell: Cell, value: T) -> Self {
        let of_rank =
            |rank| Mutex::new(cell.shares(rank).map(|it| vec![value; it * cell.share::<T>()]));
        Self { cell, value, ranks: (0..cell.ranks).map(of_rank).collect() }
    }

    pub(crate) fn lock(&self, rank: usize) -> MutexGuard<'_, [Vec<T>; 2]> {
        self.ranks[rank].lock().expect("no contender has panicked")
    }

    pub(crate) fn on_world(&self, world: World) -> Contender<'_> {
        Box::new(move |calls| {
            let times = world.run(|comm| {
                let mut buffers = self.lock(comm.rank());
                let mut call = self.call(&comm, &mut buffers)?;
                (0..warm_up_calls(calls)).try_for_each(|_| call())?;
                comm.barrier()?;
                let start = Instant::now();
                (0..calls).try_for_each(|_| call())?;
                let time = start.elapsed();
                comm.barrier().map(|_| time)
            })?;
            Ok(times.into_iter().max().unwrap_or_default())
        })
    }

    /// One rank's part in one call.
    fn call<'a>(
        &'a self,
        comm: &'a Comm,
        [input, output]: &'a mut [Vec<T>; 2],
    ) -> ruccl_inprocess::Result<impl FnMut() -> ruccl_inprocess::Result<()> + 'a> {
        let (cell, rank) = (self.cell, comm.rank());
        let (left, right) = ((rank + cell.ranks - 1) % cell.ranks, (rank + 1) % cell.ranks);
        let (share, counts) = (cell.share::<T>(), cell.uneven_counts::<T>(rank));
        let (half, calls) =
            (comm.split(usize::from(rank < cell.ranks / 2), 0)?, comm.nonblocking());
        Ok(move || {
            match cell.work {
                Work::Blocking(collective) => _ = call_on_thread(comm, collective, input, output)?,
                Work::Rewritten => {
                    black_box(&mut *output).fill(self.value);
                    comm.all_reduce(output, Sum)?;
                }
                Work::Nonblocking => {
                    *output = calls.all_reduce(std::mem::take(output), Sum).finish()?;
                }
                Work::Subgroups => _ = half.all_reduce(output, Sum)?,
                Work::AllToAllV => _ = comm.all_to_all_v(input, output, &counts, &counts)?,
                Work::PingPong if rank % 2 == 0 => {
                    comm.send(output, rank ^ 1, 0)?;
                    comm.recv(output, rank ^ 1, 0)?;
                }
                Work::PingPong => {
                    comm.recv(output, rank ^ 1, 0)?;
                    comm.send(output, rank ^ 1, 0)?;
                }
                Work::Halo => {
                    let (from_left, from_right) = output.split_at_mut(share);
                    let (to_right, to_left) = input.split_at(share);
                    let receives = comm.batch().recv(from_left, left, 0).recv(from_right, right, 1);
                    receives.send(to_right, right, 0).send(to_left, left, 1).run()?;
                }
            }
            Ok(())
        })
    }

    /// None unless the work is a blocking collective.
    pub(crate) fn on_one_caller(&self) -> Result<Option<Contender<'_>>> {
        let Work::Blocking(collective) = self.cell.work else { return Ok(None) };
        let group = InProcessCollective::new(vec![CpuDevice::default(); self.cell.ranks])?;
        Ok(Some(Box::new(move |calls| {
            let mut ranks: Vec<_> = (0..self.cell.ranks).map(|rank| self.lock(rank)).collect();
            let (inputs, mut outputs): (Vec<&[T]>, Vec<&mut [T]>) = ranks
                .iter_mut()
                .map(|rank| {
                    let [input, output] = &mut **rank;
                    (&input[..], &mut output[..])
                })
                .unzip();
            let mut time = |calls| -> Result<Duration> {
                let start = Instant::now();
                for _ in 0..calls {
                    call_for_all(&group, collective, &inputs, &mut outputs)?;
                }
                Ok(start.elapsed())
            };
            time(warm_up_calls(calls))?;
            time(calls)
        })))
    }
}

pub(crate) fn call_on_thread<T: Element>(
    comm: &Comm,
    collective: Collective,
    input: &[T],
    output: &mut [T],
) -> ruccl_inprocess::Result<CollectiveStats> {
    match collective {
        Collective::AllReduce => comm.all_reduce(output, Sum),
        Collective::Broadcast { root } => comm.broadcast(output, root),
        Collective::Reduce { root } => comm.reduce(input, output, Sum, root),
        Collective::Gather { root } => comm.gather(input, output, root),
        Collective::Scatter { root } => comm.scatter(input, output, root),
        Collective::AllGather => comm.all_gather(input, output),
        Collective::ReduceScatter => comm.reduce_scatter(input, output, Sum),
        Collective::AllToAll => comm.all_to_all(input, output),
        Collective::Scan => comm.scan_into(input, output, Sum),
        _ => unreachable!("{collective} is not in the grid"),
    }
}

fn call_for_all<T: Element>(
    group: &InProcessCollective,
    collective: Collective,
    inputs: &[&[T]],
    outputs: &mut [&mut [T]],
) -> ruccl_inprocess::Result<CollectiveStats> {
    match collective {
        Collective::AllReduce => group.all_reduce(outputs, Sum),
        Collective::Broadcast { root } => group.broadcast(outputs, root),
        Collective::Reduce { root } => {
            group.reduce_into(inputs, &mut RootedBuffer::new(&mut *outputs[root], root), Sum)
        }
        Collective::Gather { root } => {
            group.gather_into(inputs, &mut RootedBuffer::new(&mut *outputs[root], root))
        }
        Collective::Scatter { root } => {
            group.scatter_into(&RootedBuffer::new(inputs[root], root), outputs)
        }
        Collective::AllGather => group.all_gather_into(inputs, outputs),
        Collective::ReduceScatter => group.reduce_scatter_into(inputs, outputs, Sum),
        Collective::AllToAll => group.all_to_all_into(inputs, outputs),
        Collective::Scan => group.scan_into(inputs, outputs, Sum),
        _ => unreachable!("{collective} is not in the grid"),
    }
}
