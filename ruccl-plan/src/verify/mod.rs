//! Proves a schedule by running it on symbols.

mod sums;

use std::mem;

use sums::{Sum, Sums};

use crate::layout::{Inputs, Layout};
use crate::limits::{MAX_ACCESSES, MAX_STEPS, within};
use crate::memory::TryGrow;
use crate::section::Section;
use crate::table::Table;
use crate::{Chunk, PlanError, Schedule, Transfer, TransferPosition};

/// A step, and a transfer's index within it.
type Position = (u32, u32);

/// The last writer of a cell that nothing has written. An `Option` would make the table half as
/// large again.
const UNWRITTEN: Position = (u32::MAX, u32::MAX);

pub(crate) fn verify(schedule: &Schedule) -> Result<(), PlanError> {
    let layout = Layout::of(schedule)?;
    within("steps", schedule.steps.len(), MAX_STEPS)?;
    within("chunk accesses", schedule.accesses(), MAX_ACCESSES)?;

    verify_section(&Section::whole(schedule, &layout)).map(drop)
}

/// Returns the number of output chunks that it has found to hold what the goal asks of them.
pub(crate) fn verify_section(section: &Section<'_>) -> Result<usize, PlanError> {
    let mut verifier = Verifier::new(section)?;
    for step in 0..section.schedule.steps.len() {
        verifier.run_step(step)?;
    }
    verifier.check_outputs(section)
}

struct Verifier<'a> {
    schedule: &'a Schedule,
    layout: &'a Layout,
    sums: Sums,
    values: Table<Option<Sum>>,
    writers: Table<Position>,
    /// Applied when the step ends, since its reads see the state before it.
    writes: Vec<(u32, Option<Sum>)>,
}

impl<'a> Verifier<'a> {
    fn new(section: &Section<'a>) -> Result<Self, PlanError> {
        let Section { schedule, layout, .. } = *section;
        let sums = Sums::new(layout.ranks);
        let mut values = section.table(layout.cells(), None)?;
        for chunk in section.inputs() {
            *values.get_mut(layout.cell(chunk))? =
                Some(sums.of(&Inputs { ranks: chunk.rank..chunk.rank + 1, index: chunk.index }));
        }
        let writers = section.table(layout.cells(), UNWRITTEN)?;
        Ok(Self { schedule, layout, sums, values, writers, writes: Vec::new() })
    }

    fn site(&self, (step, transfer): Position) -> TransferPosition {
        let (step, transfer) = (step as usize, transfer as usize);
        let origin = self.schedule.steps[step][transfer].origin.clone();
        TransferPosition { step, transfer, origin }
    }

    fn run_step(&mut self, step: usize) -> Result<(), PlanError> {
        for (index, transfer) in self.schedule.steps[step].iter().enumerate() {
            let position = (step as u32, index as u32);
            self.check_bounds(transfer, position)?;
            for part in 0..transfer.count {
                let sum = self.fold(transfer, part, position)?;
                for destination in &transfer.destinations {
                    let cell = self.record_write(destination.offset(part), position)?;
                    self.writes.try_push((cell as u32, sum))?;
                }
            }
        }
        for (cell, sum) in self.writes.drain(..) {
            *self.values.get_mut(cell as usize)? = sum;
        }
        Ok(())
    }

    fn check_bounds(&self, transfer: &Transfer, position: Position) -> Result<(), PlanError> {
        let ranks = self.layout.ranks;
        let invalid =
            |problem| Err(PlanError::Invalid(format!("{} {problem}", self.site(position))));
        if transfer.count == 0 || transfer.sources.is_empty() || transfer.destinations.is_empty() {
            return invalid("needs a source, a destination and at least one chunk".to_owned());
        }
        for first in transfer.sources.iter().chain(&transfer.destinations) {
            let (chunk, len) = (first.offset(transfer.count - 1), self.layout.len(first.area));
            if chunk.rank >= ranks || chunk.index >= len {
                let site = self.site(position);
                return Err(PlanError::OutOfBounds { site, chunk, ranks, len });
            }
        }
        if transfer.rank >= ranks {
            return invalid(format!("runs on rank {}, but there are {ranks}", transfer.rank));
        }
        Ok(())
    }

    fn fold(
        &mut self,
        transfer: &Transfer,
        part: usize,
        position: Position,
    ) -> Result<Option<Sum>, PlanError> {
        let mut total = None;
        for source in &transfer.sources {
            let chunk = source.offset(part);
            let Some(value) = self.values.get(self.layout.cell(chunk)) else {
                return Err(PlanError::ReadBeforeWrite { site: self.site(position), chunk });
            };
            total = Some(self.add(total, value)?);
        }
        Ok(total)
    }

    fn add(&mut self, total: Option<Sum>, value: Sum) -> Result<Sum, PlanError> {
        total.map_or(Ok(value), |total| self.sums.add(total, value))
    }

    /// Notes who writes `chunk`, and returns its cell.
    fn record_write(&mut self, chunk: Chunk, position: Position) -> Result<usize, PlanError> {
        let cell = self.layout.cell(chunk);
        match mem::replace(self.writers.get_mut(cell)?, position) {
            earlier if earlier.0 == position.0 => Err(PlanError::WriteConflict {
                chunk,
                first: Box::new(self.site(earlier)),
                second: Box::new(self.site(position)),
            }),
            _ => Ok(cell),
        }
    }

    fn check_outputs(mut self, section: &Section<'_>) -> Result<usize, PlanError> {
        let mut first_wrong = None;
        let (mut results, mut wrong_chunks) = (0, 0);
        for chunk in section.outputs() {
            let mut expected = None;
            for inputs in self.layout.expected(chunk) {
                let value = self.sums.of(&inputs);
                expected = Some(self.add(expected, value)?);
            }
            results += usize::from(expected.is_some());
            if let Some(expected) = expected
                && self.values.get(self.layout.cell(chunk)) != Some(expected)
            {
                first_wrong.get_or_insert((chunk, expected));
                wrong_chunks += 1;
            }
        }
        let Some((chunk, expected)) = first_wrong else {
            return Ok(results);
        };
        let cell = self.layout.cell(chunk);
        let writer = self.writers.get(cell);
        let (found, difference) = match self.values.get(cell) {
            Some(found) => (self.sums.describe(found), self.sums.difference(found, expected)?),
            None => ("nothing".to_owned(), "no step writes it".to_owned()),
        };
        Err(PlanError::WrongResult {
            chunk,
            written: (writer != UNWRITTEN).then(|| Box::new(self.site(writer))),
            expected: self.sums.describe(expected).into(),
            found: found.into(),
            difference: difference.into(),
            wrong_chunks,
        })
    }
}
