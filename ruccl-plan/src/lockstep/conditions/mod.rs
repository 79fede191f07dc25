//! A collective expressed as preconditions and postconditions on its data.

mod addressing;
#[cfg(feature = "formats")]
mod classify;

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::layout::Layout;
use crate::topology::rank_set;
use crate::{Collective, Goal, PlanError, Quoted, Spec, Topology};

/// One term of the sum at an address, or the whole of its data where nothing is summed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Contribution {
    /// The ranks that start with it, in order.
    pub(crate) pre: Vec<usize>,
    /// The ranks that must end with it, in order.
    pub(crate) post: Vec<usize>,
}

pub(crate) type Addresses = BTreeMap<usize, Vec<Contribution>>;

/// A collective on a fixed number of ranks, defined by which ranks start with each piece of data
/// and which must end with it. An msccl-tools collective file holds this definition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conditions {
    name: String,
    goal: Goal,
    ranks: usize,
    addresses: Arc<Addresses>,
}

impl Conditions {
    /// The conditions of `goal` on `ranks` ranks.
    ///
    /// In this form, every rank stores its shares in address order. So this fails for a custom
    /// collective that reorders shares, repeats a share on one rank, or leaves gaps in an output.
    pub fn new(goal: impl Into<Goal>, ranks: usize) -> Result<Self, PlanError> {
        let goal = goal.into();
        Layout::new(&Spec::new("", goal.clone(), ranks), 1, 0)?;
        let (name, addresses) = match &goal {
            Goal::Standard(collective) => {
                (standard_name(*collective, ranks), addressing::standard(*collective, ranks)?)
            }
            Goal::Custom(custom) => (custom.name.clone(), addressing::custom(custom, ranks)?),
        };
        Ok(Self { name, goal, ranks, addresses: Arc::new(addresses) })
    }

    /// The collective's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the collective computes. If data starts on several ranks, the goal names the lowest of
    /// them as its source.
    pub fn goal(&self) -> &Goal {
        &self.goal
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn check_ranks(&self, topology: &Topology) -> Result<(), PlanError> {
        if self.ranks == topology.ranks() {
            return Ok(());
        }
        Err(PlanError::Invalid(format!(
            "the collective has {} ranks, but topology {} has {}",
            self.ranks,
            Quoted(topology.name()),
            topology.ranks()
        )))
    }

    pub(crate) fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    /// The addresses in each rank's input, in the order of its shares.
    pub(crate) fn inputs(&self) -> Vec<Vec<usize>> {
        self.buffers(|contribution| &contribution.pre)
    }

    /// The addresses in each rank's output, in the order of its shares.
    pub(crate) fn outputs(&self) -> Vec<Vec<usize>> {
        self.buffers(|contribution| &contribution.post)
    }

    fn buffers(&self, side: impl Fn(&Contribution) -> &Vec<usize>) -> Vec<Vec<usize>> {
        let mut buffers = vec![Vec::new(); self.ranks];
        for (&address, contributions) in self.addresses.iter() {
            for rank in rank_set(contributions.iter().flat_map(&side).copied()) {
                buffers[rank].push(address);
            }
        }
        buffers
    }
}

/// The share of a buffer that holds `address`.
pub(super) fn share_of(buffer: &[usize], address: usize) -> usize {
    buffer.partition_point(|&earlier| earlier < address)
}

/// The name that msccl-tools gives a collective.
fn standard_name(collective: Collective, ranks: usize) -> String {
    let mut name = match collective {
        Collective::ReduceScatter => "ReduceScatter".to_owned(),
        _ => collective.to_string().replace('-', ""),
    };
    name[..1].make_ascii_uppercase();
    let root = collective.root().map(|root| format!(",root={root}")).unwrap_or_default();
    format!("{name}(n={ranks}{root})")
}
