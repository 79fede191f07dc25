//! Giving addresses to the data of a goal.

use std::collections::{BTreeMap, BTreeSet};

use super::{Addresses, Contribution};
use crate::{Collective, CustomCollective, PlanError, Quoted};

/// The addresses that msccl-tools uses.
pub(super) fn standard(collective: Collective, n: usize) -> Result<Addresses, PlanError> {
    let count = match collective {
        Collective::Broadcast { .. } => 1,
        Collective::AllToAll | Collective::ReduceScatter => n * n,
        _ => n,
    };
    let only = |rank| rank..rank + 1;
    let mut addresses = Addresses::new();
    for k in 0..count {
        let (address, pre, post) = match collective {
            Collective::Broadcast { root } => (0, root, 0..n),
            Collective::Scatter { root } => (k, root, only(k)),
            Collective::Gather { root } => (k, k, only(root)),
            Collective::AllGather => (k, k, 0..n),
            Collective::AllToAll => (k, k % n, only(k / n)),
            Collective::Reduce { root } => (0, k, only(root)),
            Collective::AllReduce => (0, k, 0..n),
            Collective::Scan => (0, k, k..n),
            Collective::ReduceScatter => (k / n, k % n, only(k / n)),
            _ => return Err(PlanError::Unsupported(format!("{collective} has no addresses"))),
        };
        let contribution = Contribution { pre: vec![pre], post: post.collect() };
        addresses.entry(address).or_default().push(contribution);
    }
    Ok(addresses)
}

/// A rank, and a share of one of its buffers.
type Share = (usize, usize);

/// Inputs that meet in a result share an address. The addresses are then put in an order that
/// agrees with the order of the shares in every buffer.
pub(super) fn custom(custom: &CustomCollective, ranks: usize) -> Result<Addresses, PlanError> {
    let refuse = |problem: &str| {
        PlanError::Unsupported(format!(
            "collective {} cannot be stated as addresses that each rank keeps in order: {problem}",
            Quoted(&custom.name)
        ))
    };
    if custom.results.is_empty() {
        return Err(refuse("it has no stated result"));
    }
    let mut receivers = receivers_of_inputs(custom, ranks);
    let mut groups = Groups(receivers.keys().map(|&input| (input, input)).collect());
    for (&(rank, share), terms) in &custom.results {
        if share > 0 && !custom.results.contains_key(&(rank, share - 1)) {
            return Err(refuse(&format!("rank {rank} has no result before output share {share}")));
        }
        for &term in terms {
            groups.join(terms[0], term);
            let post = receivers.entry(term).or_default();
            if post.last() == Some(&rank) {
                return Err(refuse(&format!("rank {rank} uses one input twice")));
            }
            post.push(rank);
        }
    }

    let inputs: Vec<_> = receivers.keys().map(|&input| (input.0, groups.find(input))).collect();
    let outputs = custom.results.iter().map(|(&(rank, _), terms)| (rank, groups.find(terms[0])));
    let outputs: Vec<_> = outputs.collect();
    let neighbours = inputs.windows(2).chain(outputs.windows(2));
    let orders = neighbours.filter(|pair| pair[0].0 == pair[1].0).map(|it| (it[0].1, it[1].1));
    let numbers = number_in_order(inputs.iter().map(|&(_, group)| group), orders)
        .ok_or_else(|| refuse("its buffers hold the same data in different orders"))?;

    let mut addresses = Addresses::new();
    for ((rank, group), post) in inputs.into_iter().zip(receivers.into_values()) {
        addresses.entry(numbers[&group]).or_default().push(Contribution { pre: vec![rank], post });
    }
    Ok(addresses)
}

/// An empty list for each input that needs an address: up to the last that a rank's results use.
fn receivers_of_inputs(custom: &CustomCollective, ranks: usize) -> BTreeMap<Share, Vec<usize>> {
    let mut lengths = vec![0; ranks];
    for &(rank, share) in custom.results.values().flatten() {
        lengths[rank] = lengths[rank].max(share + 1);
    }
    // Some rank has to show how long the input is.
    if !lengths.contains(&custom.input_shares) {
        lengths[0] = custom.input_shares;
    }
    let shares = |rank: usize| (0..lengths[rank]).map(move |share| ((rank, share), Vec::new()));
    (0..ranks).flat_map(shares).collect()
}

/// Disjoint sets of inputs, each input pointing towards the one that stands for its set.
struct Groups(BTreeMap<Share, Share>);

impl Groups {
    fn find(&mut self, mut input: Share) -> Share {
        while self.0[&input] != input {
            let grandparent = self.0[&self.0[&input]];
            self.0.insert(input, grandparent);
            input = grandparent;
        }
        input
    }

    fn join(&mut self, a: Share, b: Share) {
        let (a, b) = (self.find(a), self.find(b));
        self.0.insert(a.max(b), a.min(b));
    }
}

/// Numbers the groups so that the first of each pair is the lower, if that can be done.
fn number_in_order(
    groups: impl Iterator<Item = Share>,
    orders: impl Iterator<Item = (Share, Share)>,
) -> Option<BTreeMap<Share, usize>> {
    let mut waits: BTreeMap<Share, usize> = groups.map(|group| (group, 0)).collect();
    let mut followers: BTreeMap<Share, Vec<Share>> = BTreeMap::new();
    for (earlier, later) in orders {
        *waits.get_mut(&later)? += 1;
        followers.entry(earlier).or_default().push(later);
    }
    let mut ready: BTreeSet<Share> = waits.keys().copied().filter(|it| waits[it] == 0).collect();
    let mut numbers = BTreeMap::new();
    while let Some(group) = ready.pop_first() {
        numbers.insert(group, numbers.len());
        for later in followers.remove(&group).unwrap_or_default() {
            let left = waits.get_mut(&later)?;
            *left -= 1;
            if *left == 0 {
                ready.insert(later);
            }
        }
    }
    (numbers.len() == waits.len()).then_some(numbers)
}
