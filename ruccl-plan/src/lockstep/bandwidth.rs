//! Whether sends fit the links and switches of a topology.

use super::{Hop, Sends};
use crate::topology::Traffic;
use crate::{PlanError, Quoted, Topology};

/// The fewest rounds that each step needs, and at least one. Every send must have a link.
pub(crate) fn least_rounds(topology: &Topology, sends: &Sends) -> Result<Vec<usize>, PlanError> {
    let mut traffic = Traffic::new(topology);
    let rounds = |(step, hops): (usize, &Vec<Hop>)| {
        for hop @ &Hop { from, to, .. } in hops {
            if topology.link(from, to).is_none() {
                return Err(PlanError::Invalid(format!(
                    "step {step}, {hop}: topology {} has no link from rank {from} to rank {to}",
                    Quoted(topology.name())
                )));
            }
            traffic.add(from, to, 1.0);
        }
        Ok(traffic.finish_step().map_or(1, |bottleneck| bottleneck.rounds().ceil() as usize))
    };
    sends.steps.iter().enumerate().map(rounds).collect()
}

#[cfg(feature = "formats")]
impl super::Algorithm {
    /// Gives the steps the lengths that a file states, if their sends fit.
    pub(crate) fn with_rounds(
        self,
        rounds: Vec<usize>,
        pipeline: Option<usize>,
    ) -> Result<Self, PlanError> {
        use crate::topology::{Bottleneck, Resource};

        let (steps, mut traffic) = (&self.sends.steps, Traffic::new(&self.topology));
        let period = pipeline.unwrap_or(usize::MAX);
        for (step, &budget) in rounds.iter().enumerate() {
            // The first step of a period also carries the later steps of earlier calls.
            let overlapping = if step < period { steps.len().div_ceil(period) } else { 1 };
            for hop in steps[step..].iter().step_by(period).take(overlapping).flatten() {
                traffic.add(hop.from, hop.to, 1.0);
            }
            let overload = traffic.finish_step().filter(|worst| worst.rounds() > budget as f64);
            if let Some(Bottleneck { resource, chunks, bandwidth }) = overload {
                let place = match resource {
                    Resource::Link { from, to } => {
                        format!("the link from rank {from} to rank {to}")
                    }
                    Resource::Switch(index) => {
                        format!("switch {}", Quoted(self.topology.switches()[index].name()))
                    }
                };
                let company = match overlapping {
                    1 => String::new(),
                    _ => format!(", with the steps that pipeline = {period} puts beside it,"),
                };
                return Err(PlanError::Invalid(format!(
                    "step {step}{company} has {chunks} sends on {place}, \
                     above its bandwidth of {bandwidth} times rounds = {budget}"
                )));
            }
        }
        Ok(Self { rounds, pipeline, ..self })
    }
}
