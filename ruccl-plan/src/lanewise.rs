//! Verifying and lowering a built-in plan while it is being built, a few lanes at a time.
//!
//! The whole plan is then never in memory. A rank that needs only its own part avoids memory that
//! is quadratic in the number of ranks.

use ruccl_core::CollectiveAlgorithm;

use crate::layout::Layout;
use crate::part::{self, PartBuilder};
use crate::program::{Program, Rotation};
use crate::section::Section;
use crate::{Area, Goal, Part, PlanError, Schedule, memory, verify};

/// What to make of a built-in algorithm. `nodes` has a node number for each rank.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Plan,
    Program { in_place: bool, nodes: &'a [usize] },
    Part { rank: usize, nodes: &'a [usize] },
}

#[derive(Debug)]
pub(crate) struct Lanewise {
    in_place: bool,
    nodes: Vec<usize>,
    program: Program,
    /// If there is one, it takes the lanes out of the program as they come.
    part: Option<PartBuilder>,
    results_proved: usize,
}

impl Lanewise {
    /// None if the target is a whole plan.
    pub(crate) fn new(target: Target<'_>, layout: &Layout) -> Result<Option<Self>, PlanError> {
        let (in_place, nodes, part) = match target {
            Target::Plan => return Ok(None),
            Target::Program { in_place, nodes } => (in_place, nodes, None),
            Target::Part { rank, nodes } => {
                (part::may_be_in_place(layout), nodes, Some(PartBuilder::new(layout, rank, nodes)?))
            }
        };
        let (nodes, program) = (memory::collect(nodes.iter().copied())?, Program::empty(layout));
        Ok(Some(Self { in_place, nodes, program, part, results_proved: 0 }))
    }

    /// `lanes` has every transfer of the lanes that come next, and no other.
    pub(crate) fn add(&mut self, lanes: &Schedule, layout: &Layout) -> Result<(), PlanError> {
        let section = Section::of_lanes(lanes, layout)?;
        self.results_proved += verify::verify_section(&section)?;
        self.program.add(&section, self.in_place, &self.nodes)?;
        self.pass_to_part()
    }

    /// Like [`add`](Self::add), where `lanes` are those of rank `first`. It proves them once, and adds them
    /// and then their rotation to each of the `others`.
    pub(crate) fn add_rotations(
        &mut self,
        lanes: &Schedule,
        layout: &Layout,
        first: usize,
        others: impl Iterator<Item = usize>,
    ) -> Result<(), PlanError> {
        let section = Section::of_lanes(lanes, layout)?;
        let results = verify::verify_section(&section)?;
        let mut proved = Program::empty(layout);
        proved.add(&section, self.in_place, &self.nodes)?;
        let size = lanes.spec.ranks_per_node.unwrap_or(1);
        for owner in [first].into_iter().chain(others) {
            let rotation = Rotation::new(layout, size, [first, owner])?;
            self.program.add_rotated(&proved, &rotation, &self.nodes)?;
            self.results_proved += results;
            self.pass_to_part()?;
        }
        Ok(())
    }

    fn pass_to_part(&mut self) -> Result<(), PlanError> {
        if let Some(part) = &mut self.part {
            part.add(&self.program)?;
            self.program.forget_lanes();
        }
        Ok(())
    }

    /// Each result has been proved in its own lane, which came only once, so a count finds any gap.
    pub(crate) fn check_complete(&self, layout: &Layout) -> Result<(), PlanError> {
        let (ranks, proved) = (layout.ranks, self.results_proved);
        let chunks = |rank| match layout.goal {
            Goal::Standard(it) => it.output_shares(rank, ranks) * layout.chunks_per_share,
            Goal::Custom(_) => layout.len(Area::Output),
        };
        match (0..ranks).map(chunks).sum::<usize>() {
            due if due == proved => Ok(()),
            due => Err(PlanError::Invalid(format!("the plan makes {proved} of {due} results"))),
        }
    }

    pub(crate) fn into_program(self) -> Program {
        self.program
    }

    pub(crate) fn into_part(self, algorithm: CollectiveAlgorithm) -> Result<Part, PlanError> {
        self.part.expect("the target was a part").finish(self.program.folding(), algorithm)
    }
}
