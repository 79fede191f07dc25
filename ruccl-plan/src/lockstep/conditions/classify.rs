//! Identifying the goal that a collective file's entries define.

use super::{Addresses, Conditions, Contribution, share_of, standard_name};
use crate::layout::Layout;
use crate::limits::{MAX_RANKS, within};
use crate::{Area, Collective, CustomCollective, Goal, PlanError, Quoted, Spec};

impl Conditions {
    /// Checks the `(address, contribution)`s of a file, and works out what they compute.
    pub(crate) fn from_entries(
        name: String,
        ranks: usize,
        entries: impl Iterator<Item = (usize, Contribution)>,
    ) -> Result<Self, PlanError> {
        within("ranks", ranks, MAX_RANKS)?;
        let mut addresses = Addresses::new();
        for (index, (address, entry)) in entries.enumerate() {
            let invalid = |problem| {
                PlanError::Invalid(format!(
                    "chunk {index} of collective {} {problem}",
                    Quoted(&name)
                ))
            };
            if let Some(rank) = entry.pre.iter().chain(&entry.post).find(|&&rank| rank >= ranks) {
                return Err(invalid(format!("names rank {rank}, but there are {ranks}")));
            }
            if entry.pre.is_empty() {
                return Err(invalid("starts on no rank".to_owned()));
            }
            let contributions = addresses.entry(address).or_default();
            within("contributions to one address", contributions.len() + 1, MAX_RANKS)?;
            contributions.push(entry);
        }
        let goal = Collective::AllReduce.into();
        let mut conditions = Self { name, goal, ranks, addresses: addresses.into() };
        conditions.goal = conditions.classify()?;
        Ok(conditions)
    }

    /// Names are free text, so they only choose among collectives that are the same, as all
    /// are on one rank.
    fn classify(&self) -> Result<Goal, PlanError> {
        let layout_of = |goal: Goal| Layout::new(&Spec::new("", goal, self.ranks), 1, 0);
        let stated = layout_of(self.as_custom().into())?;
        let first = self.addresses.values().flatten().next();
        let roots = first.into_iter().flat_map(|it| [it.pre.first(), it.post.first()]).flatten();
        let mut candidates: Vec<Collective> = roots
            .flat_map(|&root| Collective::ALL.iter().map(move |it| it.with_root(root)))
            .collect();
        candidates.sort_by_key(|&it| standard_name(it, self.ranks) != self.name);
        let replicates = self.addresses.values().flatten().any(|it| it.pre.len() > 1);
        let is_stated = |candidate: &Layout| !replicates && same_results(candidate, &stated);
        let standard = candidates.into_iter().flat_map(|it| layout_of(it.into())).find(is_stated);
        Ok(standard.unwrap_or(stated).goal)
    }

    fn as_custom(&self) -> CustomCollective {
        let (inputs, outputs) = (self.inputs(), self.outputs());
        let shares = |buffers: &[Vec<usize>]| buffers.iter().map(Vec::len).max().unwrap_or(0);
        let mut custom = CustomCollective::new(&self.name, shares(&inputs), shares(&outputs));
        for (&address, contributions) in self.addresses.iter() {
            for Contribution { pre, post } in contributions {
                let input = (pre[0], share_of(&inputs[pre[0]], address));
                for &rank in post {
                    let output = (rank, share_of(&outputs[rank], address));
                    custom.results.entry(output).or_default().push(input);
                }
            }
        }
        for terms in custom.results.values_mut() {
            terms.sort_unstable();
            terms.dedup();
        }
        custom
    }
}

fn same_results(a: &Layout, b: &Layout) -> bool {
    let terms = |layout: &Layout, output| -> Vec<(usize, usize)> {
        let inputs = layout.expected(output);
        inputs.flat_map(|it| it.ranks.map(move |rank| (rank, it.index))).collect()
    };
    [Area::Input, Area::Output].into_iter().all(|area| a.len(area) == b.len(area))
        && a.outputs().all(|output| terms(a, output) == terms(b, output))
}
