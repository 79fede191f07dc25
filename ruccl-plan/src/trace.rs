//! Tracing input chunks through a plan, to find what each message carries.

use crate::{Chunk, Plan, PlanError};

/// One chunk that crosses ranks, or that a rank adds up without any crossing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Message {
    /// What the inputs in it are called, if they are all called the same.
    pub(crate) label: Option<usize>,
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// Whether the receiver adds it to something.
    pub(crate) is_added: bool,
}

/// For each step, its messages in two sorted waves: what a transfer collects from other ranks, it
/// can pass on only in the second.
pub(crate) fn waves(
    plan: &Plan,
    label: impl Fn(Chunk) -> Option<usize>,
) -> Result<impl Iterator<Item = [Vec<Message>; 2]>, PlanError> {
    plan.check_expandable()?;
    let layout = plan.layout();
    let mut labels = vec![None; layout.cells()];
    layout.inputs().for_each(|chunk| labels[layout.cell(chunk)] = label(chunk));

    Ok(plan.schedule().steps.iter().map(move |transfers| {
        let (mut waves, mut writes) = ([Vec::new(), Vec::new()], Vec::new());
        for transfer in transfers {
            let (own, adds) = (transfer.rank, transfer.sources.len() > 1);
            let collects = transfer.sources.iter().any(|source| source.rank != own);
            let routes = transfer.crossings().chain((adds && !collects).then_some((own, own)));
            let routes: Vec<_> = routes.collect();
            for part in 0..transfer.count {
                let mut read = transfer.sources.iter().map(|it| labels[layout.cell(*it) + part]);
                let label = read.next().flatten().filter(|&it| read.all(|next| next == Some(it)));
                writes.extend(
                    transfer.destinations.iter().map(|it| (layout.cell(*it) + part, label)),
                );
                for &(from, to) in &routes {
                    let message = Message { label, from, to, is_added: adds && to == own };
                    waves[usize::from(collects && to != own)].push(message);
                }
            }
        }
        writes.into_iter().for_each(|(cell, label)| labels[cell] = label);
        waves.iter_mut().for_each(|wave| wave.sort_unstable());
        waves
    }))
}
