//! The shapes and expected results of a plan's buffers, for code that runs and checks a plan.

use crate::{Area, Chunk, Plan};

impl Plan {
    /// The number of shares in a rank's input. For a rooted collective, this describes the root.
    pub fn input_shares(&self) -> usize {
        self.layout().len(Area::Input) / self.schedule().chunks_per_share
    }

    /// The number of shares in a rank's output. For a rooted collective, this describes the root.
    pub fn output_shares(&self) -> usize {
        self.layout().len(Area::Output) / self.schedule().chunks_per_share
    }

    /// Lists each output that the goal specifies, with the inputs that are reduced into it. Outputs
    /// and inputs are `(rank, share)` pairs.
    ///
    /// ```
    /// use ruccl_plan::{Collective, algorithms};
    ///
    /// let plan = algorithms::direct(Collective::Reduce { root: 1 }, 2)?;
    /// assert_eq!(Vec::from_iter(plan.results()), [((1, 0), vec![(0, 0), (1, 0)])]);
    /// # Ok::<(), ruccl_plan::PlanError>(())
    /// ```
    pub fn results(&self) -> impl Iterator<Item = ((usize, usize), Vec<(usize, usize)>)> + use<> {
        let (layout, per_share) = (self.layout(), self.schedule().chunks_per_share);
        layout.outputs().step_by(per_share).filter_map(
            move |output @ Chunk { rank, index, .. }| {
                let terms = layout.expected(output).flat_map(|inputs| {
                    inputs.ranks.map(move |rank| (rank, inputs.index / per_share))
                });
                let terms: Vec<_> = terms.collect();
                (!terms.is_empty()).then_some(((rank, index / per_share), terms))
            },
        )
    }
}
