//! A run-length encoding of a whole plan's traffic statistics, by lane.

use std::ops::Range;

use ruccl_core::CollectiveStats;

use super::lengths::Lanes;
use crate::PlanError;
use crate::memory::TryGrow;
use crate::program::Program;

#[derive(Debug, Default)]
pub(super) struct Traffic {
    runs: Vec<Run>,
    /// Steps in which all the lanes of a run cross between ranks, and that run.
    steps: Vec<(Range<u32>, u32)>,
    /// How many of those are the last run's.
    last_run_steps: usize,
}

/// Consecutive lanes that cross between ranks, and between nodes, equally often and in the same steps.
#[derive(Debug)]
struct Run {
    lanes: Range<u32>,
    crossings: (u32, u32),
}

impl Traffic {
    /// Counts the lanes that `program` holds now.
    pub(super) fn add(&mut self, program: &Program) -> Result<(), PlanError> {
        let (mut crossings, mut steps) = (Vec::new(), Vec::<Range<u32>>::new());
        program.crossings().try_for_each(|crossing| crossings.try_push(crossing))?;
        crossings.sort_unstable();
        for of_lane in crossings.chunk_by(|a, b| a.0 == b.0) {
            steps.clear();
            for &(_, step) in of_lane {
                match steps.last_mut() {
                    Some(last) if step <= last.end => last.end = step + 1,
                    _ => steps.try_push(step..step + 1)?,
                }
            }
            let index = of_lane[0].0;
            let counts = program.lanes()[index as usize].crossings();
            self.add_lane(program.first_lane() + index, counts, &steps)?;
        }
        Ok(())
    }

    fn add_lane(
        &mut self,
        lane: u32,
        crossings: (u32, u32),
        steps: &[Range<u32>],
    ) -> Result<(), PlanError> {
        let last_steps = self.steps[self.steps.len() - self.last_run_steps..].iter();
        if let Some(last) = self.runs.last_mut()
            && (last.lanes.end, last.crossings) == (lane, crossings)
            && last_steps.map(|(steps, _)| steps).eq(steps)
        {
            last.lanes.end += 1;
            return Ok(());
        }
        let run = self.runs.len() as u32;
        self.last_run_steps = steps.len();
        steps.iter().try_for_each(|steps| self.steps.try_push((steps.clone(), run)))?;
        self.runs.try_push(Run { lanes: lane..lane + 1, crossings })
    }

    /// Called once, after the last lane.
    pub(super) fn finish(&mut self) {
        self.steps.sort_unstable_by_key(|(steps, _)| steps.start);
    }

    #[inline]
    pub(super) fn stats(&self, lanes: Lanes<'_>, element_size: usize) -> CollectiveStats {
        let bytes = |run: &Run| lanes.total(&run.lanes).saturating_mul(element_size);
        let mut stats = CollectiveStats::default();
        for run in &self.runs {
            let (bytes, (crossings, inter_node)) = (bytes(run), run.crossings);
            let add = |total: usize, times| total.saturating_add(bytes.saturating_mul(times));
            stats.transferred_bytes = add(stats.transferred_bytes, crossings as usize);
            stats.inter_node_bytes = add(stats.inter_node_bytes, inter_node as usize);
        }
        let mut counted_to = 0;
        for (steps, run) in &self.steps {
            if steps.end > counted_to && bytes(&self.runs[*run as usize]) > 0 {
                stats.steps += (steps.end - steps.start.max(counted_to)) as usize;
                counted_to = steps.end;
            }
        }
        stats
    }
}
