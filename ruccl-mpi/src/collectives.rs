//! The collectives, as exchanges between pairs of ranks.
//!
//! A reduction brings every rank's part to the rank that owns the result, a window at a time, and
//! folds them there in rank order with the kernel that threads use. So the bits are the same.

use ruccl_core::backend::{Call, Shares, Summary};
use ruccl_core::kernel::Kernel;
use ruccl_core::{Collective, CollectiveStats, Error, ErrorKind, ReduceOp, Result};

use crate::agreement::signature;
use crate::context::Context;
use crate::packet::Signature;
use crate::span::{Scratch, Span};
use crate::traffic::Traffic;

/// From this many bytes on, the other ranks help the root to broadcast.
const RELAY_FROM: usize = 64 << 10;

/// The bytes in each rank's share of the input and of the output.
pub(crate) fn share_sizes(call: &Call<'_>, ranks: usize) -> [Vec<usize>; 2] {
    let bytes = |counts: &[usize]| {
        counts.iter().map(|count| count.saturating_mul(call.element.size())).collect()
    };
    match &call.form.shares {
        Shares::Counts(counts) => [bytes(counts), bytes(counts)],
        Shares::Pairwise { send, recv } => [bytes(send), bytes(recv)],
        _ => [(); 2].map(|()| vec![call.len * call.element.size(); ranks]),
    }
}

/// One rank's part in one collective.
pub(crate) struct Run<'a> {
    context: Context<'a>,
    call: &'a Call<'a>,
    signature: Signature,
    input: Span,
    output: Span,
    traffic: Traffic<'a>,
}

impl<'a> Run<'a> {
    pub(crate) fn new(
        context: Context<'a>,
        call: &'a Call<'a>,
        [input, output]: [Span; 2],
    ) -> Self {
        let traffic = Traffic::new(&context.group.nodes);
        Self { context, call, signature: signature(call), input, output, traffic }
    }

    /// `summaries` are those that the ranks compared, which an uneven all-to-all always has.
    pub(crate) async fn perform(
        mut self,
        collective: Collective,
        summaries: &[Summary],
    ) -> Result<CollectiveStats> {
        let [sent, received] = share_sizes(self.call, self.context.group.size());
        match collective {
            Collective::Broadcast { root } => self.broadcast(root, sent[root]).await?,
            Collective::Reduce { root } => self.reduce(root, &sent).await?,
            Collective::AllReduce => self.all_reduce().await?,
            Collective::Gather { root } => self.gather(root, &sent).await?,
            Collective::Scatter { root } => self.scatter(root, &sent).await?,
            Collective::AllGather => self.all_gather(self.input, &sent).await?,
            Collective::ReduceScatter => self.reduce_scatter(self.output, &sent).await?,
            Collective::AllToAll => self.all_to_all(&sent, &received, summaries).await?,
            Collective::Scan => self.scan().await?,
            _ => {
                return Err(Error::new(ErrorKind::Unsupported, format!("MPI has no {collective}")));
            }
        }
        Ok(self.traffic.stats())
    }

    fn rank(&self) -> usize {
        self.context.group.rank
    }

    /// The span that `choose` gives for each peer, if any.
    fn each_peer(&self, choose: impl Fn(usize) -> Option<Span>) -> Vec<(usize, Span)> {
        self.context.group.peers().filter_map(|peer| Some((peer, choose(peer)?))).collect()
    }

    /// Sends to each peer, and receives from each, the span that these give for it, if any.
    async fn exchange(
        &self,
        send: impl Fn(usize) -> Option<Span>,
        receive: impl Fn(usize) -> Option<Span>,
    ) -> Result<()> {
        self.context.exchange(self.signature, &self.each_peer(send), &self.each_peer(receive)).await
    }

    /// Sends as `exchange` does, while folding `own` and the like parts of the other ranks below
    /// `sources` into `result`. A rank with no result has no sources.
    async fn fold(
        &self,
        send: impl Fn(usize) -> Option<Span>,
        (own, sources): (Span, usize),
        result: Span,
    ) -> Result<()> {
        let kernel = Kernel::new(self.call.element, self.call.form.op.unwrap_or(ReduceOp::Sum));
        let (sends, window) = (self.each_peer(send), self.context.window());
        let longest = sends.iter().map(|(_, span)| span.len()).fold(result.len(), usize::max);
        let mut scratch = Scratch::new(result.len().min(window) * sources.saturating_sub(1));
        // SAFETY: the scratch lives to the end of the function, and `exchange` leaves no request.
        let received = unsafe { scratch.span() };

        for round in 0..longest.div_ceil(window) {
            let result = result.window(round, window);
            let part = |rank: usize| match rank == self.rank() {
                true => own.window(round, window),
                false => received.window(rank - usize::from(rank > self.rank()), result.len()),
            };
            let sends: Vec<_> =
                sends.iter().map(|&(peer, span)| (peer, span.window(round, window))).collect();
            let receives = self.each_peer(|peer| (peer < sources).then(|| part(peer)));
            self.context.exchange(self.signature, &sends, &receives).await?;
            if result.len() > 0 {
                result.fold(kernel, &(0..sources).map(part).collect::<Vec<_>>());
            }
        }
        Ok(())
    }

    /// Cuts `bytes` into `parts` runs of whole elements, as equal as can be.
    fn shards(&self, bytes: usize, parts: usize) -> Vec<usize> {
        let size = self.call.element.size();
        let len = bytes / size;
        (0..parts).map(|part| (len / parts + usize::from(part < len % parts)) * size).collect()
    }

    /// A long buffer leaves the root once, a shard to each rank, and they pass their shards on.
    async fn broadcast(&mut self, root: usize, bytes: usize) -> Result<()> {
        let (rank, ranks, buffer) = (self.rank(), self.context.group.size(), self.output);
        if rank == root {
            buffer.copy_from(self.input);
        }
        if bytes < RELAY_FROM || ranks <= 2 {
            self.traffic.with_root(root, &vec![bytes; ranks]);
            let (send, receive) = (rank == root, |peer| peer == root);
            return self
                .exchange(|_| send.then_some(buffer), |peer| receive(peer).then_some(buffer))
                .await;
        }
        let mut sizes = self.shards(bytes, ranks - 1);
        sizes.insert(root, 0);
        let shards = buffer.split(&sizes);
        self.traffic.with_root(root, &sizes);
        self.traffic.with_all_but(root, &sizes);
        if rank == root {
            return self.exchange(|peer| Some(shards[peer]), |_| None).await;
        }
        self.exchange(|_| None, |peer| (peer == root).then_some(shards[rank])).await?;
        self.exchange(|peer| (peer != root).then_some(shards[rank]), |peer| Some(shards[peer]))
            .await
    }

    async fn reduce(&mut self, root: usize, sizes: &[usize]) -> Result<()> {
        self.traffic.with_root(root, sizes);
        let sources = if self.rank() == root { sizes.len() } else { 0 };
        self.fold(|peer| (peer == root).then_some(self.input), (self.input, sources), self.output)
            .await
    }

    async fn all_reduce(&mut self) -> Result<()> {
        let sizes = self.shards(self.input.len(), self.context.group.size());
        let own = self.output.split(&sizes)[self.rank()];
        self.reduce_scatter(own, &sizes).await?;
        self.all_gather(own, &sizes).await
    }

    async fn gather(&mut self, root: usize, sizes: &[usize]) -> Result<()> {
        self.traffic.with_root(root, sizes);
        if self.rank() != root {
            return self.exchange(|peer| (peer == root).then_some(self.input), |_| None).await;
        }
        let shares = self.output.split(sizes);
        shares[root].copy_from(self.input);
        self.exchange(|_| None, |peer| Some(shares[peer])).await
    }

    async fn scatter(&mut self, root: usize, sizes: &[usize]) -> Result<()> {
        self.traffic.with_root(root, sizes);
        if self.rank() != root {
            return self.exchange(|_| None, |peer| (peer == root).then_some(self.output)).await;
        }
        let shares = self.input.split(sizes);
        self.output.copy_from(shares[root]);
        self.exchange(|peer| Some(shares[peer]), |_| None).await
    }

    async fn all_gather(&mut self, own: Span, sizes: &[usize]) -> Result<()> {
        self.traffic.with_all(sizes);
        let shares = self.output.split(sizes);
        shares[self.rank()].copy_from(own);
        self.exchange(|_| Some(own), |peer| Some(shares[peer])).await
    }

    async fn reduce_scatter(&mut self, result: Span, sizes: &[usize]) -> Result<()> {
        self.traffic.with_all(sizes);
        let shares = self.input.split(sizes);
        self.fold(|peer| Some(shares[peer]), (shares[self.rank()], sizes.len()), result).await
    }

    async fn all_to_all(
        &mut self,
        sent: &[usize],
        received: &[usize],
        summaries: &[Summary],
    ) -> Result<()> {
        if self.call.form.shares == Shares::Even {
            self.traffic.with_all(sent);
        } else {
            self.traffic.pairwise(|from, to| summaries[from].send[to] * self.call.element.size());
        }
        let (inputs, outputs) = (self.input.split(sent), self.output.split(received));
        outputs[self.rank()].copy_from(inputs[self.rank()]);
        self.exchange(|peer| Some(inputs[peer]), |peer| Some(outputs[peer])).await
    }

    async fn scan(&mut self) -> Result<()> {
        self.traffic.upward(self.input.len());
        let send = |peer| (peer > self.rank()).then_some(self.input);
        self.fold(send, (self.input, self.rank() + 1), self.output).await
    }
}
