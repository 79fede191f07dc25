//! One call of any collective on `f64`, with its buffers and the result that it must give.

use std::ops::Range;

use ruccl_inprocess::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scan, Scatter,
};
use ruccl_inprocess::{
    Collective, CollectiveStats, Comm, Communicator, CpuDevice, InProcessCollective, ReduceOp,
    Result, RootedBuffer, World,
};

/// A group of `ranks` on the CPU.
pub fn cpu_group(ranks: usize) -> InProcessCollective {
    InProcessCollective::new(vec![CpuDevice::default(); ranks]).unwrap()
}

/// The ranks, and the share of their inputs, that make output `share` of `rank`.
pub fn sources(of: Collective, ranks: usize, rank: usize, share: usize) -> (Range<usize>, usize) {
    match of {
        Broadcast { root } => (root..root + 1, 0),
        Scatter { root } => (root..root + 1, rank),
        Gather { .. } | AllGather => (share..share + 1, 0),
        AllToAll => (share..share + 1, rank),
        ReduceScatter => (0..ranks, rank),
        Scan => (0..rank + 1, 0),
        _ => (0..ranks, 0),
    }
}

/// A call and its buffers. Its values are whole numbers, whose sums are exact in any order.
#[derive(Clone, Debug)]
pub struct Trial {
    collective: Collective,
    in_place: bool,
    len: usize,
    op: ReduceOp,
    inputs: Vec<Vec<f64>>,
    outputs: Vec<Vec<f64>>,
}

impl Trial {
    /// A trial for each form that `collective` has, in place and not, with shares of `len`.
    pub fn forms(collective: Collective, ranks: usize, len: usize) -> Vec<Self> {
        let forms: &[bool] = match collective {
            Broadcast { .. } => &[true],
            Gather { .. } | Scatter { .. } | AllToAll => &[false],
            _ => &[false, true],
        };
        let trial = |&in_place| {
            let (inputs, outputs) = (vec![Vec::new(); ranks], vec![Vec::new(); ranks]);
            let mut trial = Self { collective, in_place, len, op: ReduceOp::Sum, inputs, outputs };
            for rank in 0..ranks {
                (trial.inputs[rank], trial.outputs[rank]) = trial.at_start(rank);
            }
            trial
        };
        forms.iter().map(trial).collect()
    }

    /// Makes a reduction a mean instead of a sum.
    #[must_use]
    pub fn averaged(self) -> Self {
        Self { op: ReduceOp::Mean, ..self }
    }

    /// Makes the call as one caller. It allocates nothing itself.
    pub fn call(&mut self, group: &InProcessCollective) -> Result<CollectiveStats> {
        let (inputs, outputs) = (&self.inputs[..], &mut self.outputs[..]);
        let (op, root) = (self.op, self.collective.root().unwrap_or(0));
        let mut output = RootedBuffer::new(&mut outputs[root], root);
        match (self.collective, self.in_place) {
            (Broadcast { .. }, _) => group.broadcast(outputs, root),
            (Reduce { .. }, true) => group.reduce_in_place(outputs, op, root),
            (Reduce { .. }, false) => group.reduce_into(inputs, &mut output, op),
            (AllReduce, true) => group.all_reduce(outputs, op),
            (AllReduce, false) => group.all_reduce_into(inputs, outputs, op),
            (Gather { .. }, _) => group.gather_into(inputs, &mut output),
            (Scatter { .. }, _) => {
                group.scatter_into(&RootedBuffer::new(&inputs[root], root), outputs)
            }
            (AllGather, true) => group.all_gather_in_place(outputs),
            (AllGather, false) => group.all_gather_into(inputs, outputs),
            (ReduceScatter, true) => group.reduce_scatter_in_place(outputs, op),
            (ReduceScatter, false) => group.reduce_scatter_into(inputs, outputs, op),
            (AllToAll, _) => group.all_to_all_into(inputs, outputs),
            (_, true) => group.scan(outputs, op),
            (_, false) => group.scan_into(inputs, outputs, op),
        }
    }

    fn call_rank(&self, comm: &Comm, output: &mut Vec<f64>) -> Result<CollectiveStats> {
        let (input, op) = (&self.inputs[comm.rank()], self.op);
        match (self.collective, self.in_place) {
            (Broadcast { root }, _) => comm.broadcast(output, root),
            (Reduce { root }, true) => comm.reduce_in_place(output, op, root),
            (Reduce { root }, false) => comm.reduce(input, output, op, root),
            (AllReduce, true) => comm.all_reduce(output, op),
            (AllReduce, false) => comm.all_reduce_into(input, output, op),
            (Gather { root }, _) => comm.gather(input, output, root),
            (Scatter { root }, _) => comm.scatter(input, output, root),
            (AllGather, true) => comm.all_gather_in_place(output),
            (AllGather, false) => comm.all_gather(input, output),
            (ReduceScatter, true) => comm.reduce_scatter_in_place(output, op),
            (ReduceScatter, false) => comm.reduce_scatter(input, output, op),
            (AllToAll, _) => comm.all_to_all(input, output),
            (_, true) => comm.scan(output, op),
            (_, false) => comm.scan_into(input, output, op),
        }
    }

    /// Makes the call as one caller, and asserts that every buffer is as it should be.
    #[track_caller]
    pub fn check(mut self, group: &InProcessCollective) -> CollectiveStats {
        let stats = self.call(group).unwrap();
        self.assert_right(&format!("{group:?}"));
        stats
    }

    /// Like [`check`](Self::check), with a thread for each rank.
    #[track_caller]
    pub fn check_threads(mut self, world: &World) -> CollectiveStats {
        let ranks = world.run(|comm| {
            let mut output = self.outputs[comm.rank()].clone();
            self.call_rank(&comm, &mut output).map(|stats| (output, stats))
        });
        let mut stats: Vec<CollectiveStats>;
        (self.outputs, stats) = ranks.unwrap().into_iter().unzip();
        self.assert_right(&format!("{world:?}"));
        stats.dedup();
        assert_eq!(stats.len(), 1, "the ranks' statistics differ: {stats:?}");
        stats.remove(0)
    }

    fn at_start(&self, rank: usize) -> (Vec<f64>, Vec<f64>) {
        let ranks = self.inputs.len();
        let inputs = self.collective.input_shares(rank, ranks) * self.len;
        let outputs = self.collective.output_shares(rank, ranks) * self.len;
        let input = (0..inputs).map(|index| value(rank, index)).collect::<Vec<_>>();
        if !self.in_place {
            return (input, vec![-1.0; outputs]);
        }
        let mut buffer = vec![-1.0; inputs.max(outputs)];
        let start = if self.collective == AllGather { rank * self.len } else { 0 };
        buffer[start..][..inputs].copy_from_slice(&input);
        (Vec::new(), buffer)
    }

    #[track_caller]
    fn assert_right(&self, door: &str) {
        let Self { collective, in_place, len, op, .. } = *self;
        let ranks = self.inputs.len();
        for rank in 0..ranks {
            let (input, mut output) = self.at_start(rank);
            let start = if in_place && collective == ReduceScatter { rank * len } else { 0 };
            for share in 0..collective.output_shares(rank, ranks) {
                let (from, their_share) = sources(collective, ranks, rank, share);
                let divisor = if op == ReduceOp::Mean { from.len() as f64 } else { 1.0 };
                for (index, to) in output[start + share * len..][..len].iter_mut().enumerate() {
                    let terms = from.clone().map(|rank| value(rank, their_share * len + index));
                    *to = terms.sum::<f64>() / divisor;
                }
            }
            assert!(
                input == self.inputs[rank] && output == self.outputs[rank],
                "rank {rank} of {door}: {collective:?}, {op}, shares of {len}, in place: {in_place}"
            );
        }
    }
}

/// Forty bits that no wrong combination of other values is likely to equal.
fn value(rank: usize, index: usize) -> f64 {
    let spread = ((rank as u64) << 40 | (index as u64 + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((spread ^ (spread >> 31)).wrapping_mul(spread) >> 24) as f64
}
