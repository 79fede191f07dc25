//! Checks a device or a back end against a naive reference.
//!
//! ```
//! use ruccl_inprocess::conformance::Suite;
//! use ruccl_inprocess::{CpuDevice, World};
//!
//! let suite = Suite::new().with_sample(500);
//! suite.check_device(|ranks| Ok(vec![CpuDevice::default(); ranks]))?;
//! World::cpu(3).run(|comm| suite.check_communicator(&comm))?;
//! # Ok::<(), ruccl_inprocess::Error>(())
//! ```
//!
//! The suite runs a *grid* of cases: every form of every operation, for each strategy, element
//! type, operator, number of ranks and length. The root varies between cases, and so does whether
//! the buffers are on the host, on the device or mixed. The same suite always makes the same cases.
//!
//! The basic types get every operator. The other types get every operator only in all-reduce, and a
//! struct is reduced with a user-defined operator. Only `f32` tests the forms that allocate their
//! output.
//!
//! Outputs must match the reference bit for bit, except that a NaN made by a reduction may be any
//! NaN. Inputs must not change.
//!
//! Float sums, products and means run on two kinds of values. The first kind gives the same result
//! in any order. The second kind rounds at every step, so only the direct algorithm is compared
//! with the reference. For every algorithm, [`InProcessCollective`] and [`World`] must give the
//! same bits.
//!
//! After the grid, short programs test labels, wildcards, probes, message order, requests, threads,
//! groups, and the methods that consist of several calls. For a device, the suite also [checks
//! fences](Suite::check_fences).

mod arithmetic;
mod buffer;
mod case;
mod comparison;
mod complex;
mod fences;
mod interfaces;
mod methods;
mod programs;
mod reference;
mod values;
mod views;

use ruccl_core::{
    CollectiveAlgorithm, Communicator, ElementType, ErrorKind, InProcessDevice, Result,
};

pub use self::buffer::STRUCT;
use self::case::Case;
use self::comparison::{ResultDigest, failure};
pub use self::fences::FenceCheck;
use crate::settings::invalid;
use crate::{InProcessCollective, Strategy, World};

/// The types beyond the basic ones that this build has.
const OTHER_ELEMENTS: &[ElementType] = &[
    ElementType::Isize,
    ElementType::Usize,
    STRUCT,
    #[cfg(feature = "num-complex")]
    ElementType::Complex32,
    #[cfg(feature = "num-complex")]
    ElementType::Complex64,
    #[cfg(feature = "float8")]
    ElementType::F8E4M3,
    #[cfg(feature = "float8")]
    ElementType::F8E5M2,
];

/// A grid of cases. See the [module](self).
#[derive(Clone, Debug)]
pub struct Suite {
    ranks: Vec<usize>,
    lengths: Vec<usize>,
    elements: Vec<ElementType>,
    strategies: Vec<Strategy>,
    window_bytes: Option<usize>,
    one_in: usize,
    is_strict: bool,
}

impl Default for Suite {
    fn default() -> Self {
        Self::new()
    }
}

impl Suite {
    /// The whole grid: over 110,000 cases for a device, and about 6,000 for a communicator.
    pub fn new() -> Self {
        Self {
            ranks: vec![1, 2, 3, 5, 8],
            lengths: vec![0, 1, 7, 73, 261],
            elements: [ElementType::ALL, OTHER_ELEMENTS].concat(),
            strategies: vec![Strategy::Direct, Strategy::Ring, Strategy::Hierarchical],
            window_bytes: None,
            one_in: 1,
            is_strict: false,
        }
    }

    /// Sets the world sizes for [`check_device`](Self::check_device). The default is 1, 2, 3, 5 and
    /// 8.
    #[must_use]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: ranks.into_iter().collect(), ..self }
    }

    /// Sets the lengths of one rank's share, in elements. The default is 0, 1, 7, 73 and 261.
    #[must_use]
    pub fn with_lengths(self, lengths: impl IntoIterator<Item = usize>) -> Self {
        Self { lengths: lengths.into_iter().collect(), ..self }
    }

    /// Sets the element types. The default is all of them, including those that this crate's
    /// features enable.
    #[must_use]
    pub fn with_elements(self, elements: impl IntoIterator<Item = ElementType>) -> Self {
        Self { elements: elements.into_iter().collect(), ..self }
    }

    /// Sets the strategies for [`check_device`](Self::check_device). The default is direct, ring
    /// and hierarchical. Hierarchical runs with up to two node sizes.
    #[must_use]
    pub fn with_strategies(self, strategies: impl IntoIterator<Item = Strategy>) -> Self {
        Self { strategies: strategies.into_iter().collect(), ..self }
    }

    /// Sets the [window size](InProcessCollective::with_window_bytes) for a device's calls. A tiny
    /// window makes short buffers take the CPU code paths of long ones.
    #[must_use]
    pub fn with_window_bytes(self, bytes: usize) -> Self {
        Self { window_bytes: Some(bytes), ..self }
    }

    /// Runs about one case in `one_in`, chosen from all over the grid. Use it for a slow device.
    #[must_use]
    pub fn with_sample(self, one_in: usize) -> Self {
        Self { one_in, ..self }
    }

    /// Makes [`check_communicator`](Self::check_communicator) require the optional calls. None of
    /// the short programs may then fail with `Unsupported`, and cancelling must work. Ranks whose
    /// labels, lists or methods differ must get a `Mismatch`.
    #[must_use]
    pub fn with_nothing_optional(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// Runs the grid through an [`InProcessCollective`] and a [`World`], which must give the same
    /// bits and statistics. `devices` takes a number of ranks, and returns a device for each.
    ///
    /// Returns the number of cases, or an error that names the first failing case. An empty grid is
    /// also an error.
    ///
    /// The last step is [`check_fences`](Self::check_fences). If the device has an engine but that
    /// check cannot run, a note goes to standard error.
    pub fn check_device<D: InProcessDevice>(
        &self,
        mut devices: impl FnMut(usize) -> Result<Vec<D>>,
    ) -> Result<usize> {
        self.check_elements()?;
        let (mut count, mut program_count, mut has_engine) = (0, 0, false);
        for &ranks in &self.ranks {
            let devices = make_devices(&mut devices, ranks)?;
            has_engine |= devices.iter().any(|device| device.access().engine().is_some());
            for &strategy in &self.strategies {
                for node in node_sizes(strategy, ranks) {
                    count +=
                        self.check_both_interfaces(&devices, strategy, node).map_err(|error| {
                            error.context(format!("{strategy} on {ranks} ranks in nodes of {node}"))
                        })?;
                }
            }
            program_count += views::check(&devices)?;
            let programs = World::new(devices).run(|comm| programs::run(&comm, true));
            program_count += programs.map_err(|error| error.context(format!("{ranks} ranks")))?[0];
        }
        count = at_least_one(count)? + program_count;
        match self.check_fences(devices)? {
            FenceCheck::Passed(cases) => count += cases,
            not_run if has_engine => eprintln!("ruccl: {not_run}"),
            _ => {}
        }
        Ok(count)
    }

    /// Checks that a call waits for the work that its ranks have queued, and that their later work
    /// waits for the call. It uses the suite's largest number of ranks.
    ///
    /// [`InProcessDevice::queue_delayed_copy`] delivers one rank's input late. A correct device
    /// passes whatever the timing. For a device without that method, the result is
    /// [`FenceCheck::NotRun`].
    pub fn check_fences<D: InProcessDevice>(
        &self,
        devices: impl FnMut(usize) -> Result<Vec<D>>,
    ) -> Result<FenceCheck> {
        let ranks = at_least_one(self.ranks.iter().copied().max().unwrap_or(0))?;
        fences::check(&make_devices(devices, ranks)?)
    }

    /// Runs the grid on one rank of a group. Every rank must call this with the same suite. The
    /// communicator decides the number of ranks, the strategy and the window.
    ///
    /// Returns the number of cases, or an error that names the first case that failed on this rank.
    /// A rank with a wrong result still runs the remaining cases, so that its peers do not wait for
    /// it.
    ///
    /// If the back end has wildcards, short programs also test messages, threads and groups. A
    /// program that gets `Unsupported` is skipped and not counted, unless
    /// [`with_nothing_optional`](Self::with_nothing_optional) is set.
    pub fn check_communicator(&self, comm: &impl Communicator) -> Result<usize> {
        self.check_elements()?;
        let mut cases = self.cases(comm.world_size(), 0);
        cases.retain(Case::suits_communicator);
        let grid = at_least_one(cases.len()).and_then(|_| run_on_rank(comm, &cases));
        // A wrong result is on one rank, whose peers go on. Any other error is on all.
        if let Err(error) = &grid
            && error.kind() != ErrorKind::Other
        {
            return Err(error.clone());
        }
        // The grid asks a back end only for collectives, and one written for that alone must still pass.
        let has_programs = self.is_strict || comm.backend().has_wildcards();
        let programs =
            if has_programs { programs::run(&comm.to_comm(), self.is_strict) } else { Ok(0) };
        Ok(grid?.len() + programs?)
    }

    fn check_elements(&self) -> Result<()> {
        match self.elements.iter().find(|it| !it.is_basic() && !OTHER_ELEMENTS.contains(it)) {
            Some(element) => Err(invalid(format!(
                "the suite lacks {element}; it has its own `STRUCT`, and the types of the features `float8` and `num-complex`"
            ))),
            None => Ok(()),
        }
    }

    fn check_both_interfaces<D: InProcessDevice>(
        &self,
        devices: &[D],
        strategy: Strategy,
        node: usize,
    ) -> Result<usize> {
        let mut group = InProcessCollective::new(devices.to_vec())?;
        let mut world = World::new(devices.to_vec());
        group = group.with_strategy(strategy).with_ranks_per_node(node);
        world = world.with_strategy(strategy).with_ranks_per_node(node);
        if let Some(bytes) = self.window_bytes {
            (group, world) = (group.with_window_bytes(bytes), world.with_window_bytes(bytes));
        }

        let cases = self.cases(devices.len(), crate::random::hash(strategy as u64, node));
        let shared: Vec<Case> = cases.iter().copied().filter(Case::suits_communicator).collect();
        let threads = world.run(|comm| run_on_rank(&comm, &shared));
        let mut threads: Vec<_> =
            threads.map_err(|e| e.context("World"))?.into_iter().map(Vec::into_iter).collect();
        for case in &cases {
            let threads: Option<Vec<ResultDigest>> = case
                .suits_communicator()
                .then(|| threads.iter_mut().filter_map(Iterator::next).collect());
            if case.suits_one_caller() {
                let one_caller = run_on_group(&group, case, strategy)
                    .map_err(|error| error.context(case).context("InProcessCollective"))?;
                if let Some(threads) = threads {
                    comparison::compare_interfaces(&one_caller, &threads)
                        .map_err(|e| e.context(case))?;
                }
            }
        }
        Ok(cases.len())
    }

    fn cases(&self, ranks: usize, seed: u64) -> Vec<Case> {
        let mut cases = case::grid(ranks, &self.lengths, &self.elements, seed);
        cases.retain(|case| case.is_sampled(self.one_in));
        cases
    }
}

fn make_devices<D>(mut make: impl FnMut(usize) -> Result<Vec<D>>, ranks: usize) -> Result<Vec<D>> {
    match make(ranks)? {
        devices if devices.len() == ranks => Ok(devices),
        devices => Err(invalid(format!("got {} devices for {ranks} ranks", devices.len()))),
    }
}

fn run_on_group<D: InProcessDevice>(
    group: &InProcessCollective<D>,
    case: &Case,
    strategy: Strategy,
) -> Result<Vec<ResultDigest>> {
    let before: Vec<_> = (0..case.ranks).map(|rank| case.before(rank)).collect();
    let (after, stats) = interfaces::call_as_one_caller(group, case, &before)?;
    // Order-sensitive results are compared only if the algorithm is direct, so check that too.
    let must_be_direct = matches!(strategy, Strategy::Auto | Strategy::Direct);
    if must_be_direct && stats.algorithm != CollectiveAlgorithm::Direct {
        return Err(failure(format!("the {} algorithm ran", stats.algorithm)));
    }
    let each = before.iter().zip(&after).enumerate();
    each.map(|(rank, (before, after))| case.check_result(rank, before, after, stats.clone()))
        .collect()
}

fn run_on_rank(comm: &impl Communicator, cases: &[Case]) -> Result<Vec<ResultDigest>> {
    let (comm, rank) = (comm.to_comm(), comm.rank());
    let mut digests = Vec::new();
    for case in cases {
        let before = case.before(rank);
        let (after, stats) =
            interfaces::call_as_rank(&comm, case, &before).map_err(|e| e.context(case))?;
        digests.push(case.check_result(rank, &before, &after, stats).map_err(|e| e.context(case)));
    }
    digests.into_iter().collect()
}

/// The node sizes to test. Where possible, they give several nodes of several ranks each.
fn node_sizes(strategy: Strategy, ranks: usize) -> Vec<usize> {
    let smallest = (2..ranks).find(|&size| ranks.is_multiple_of(size)).unwrap_or(1);
    let mut sizes = match strategy {
        Strategy::Hierarchical => vec![smallest, ranks / smallest],
        _ => vec![smallest],
    };
    sizes.dedup();
    sizes
}

fn at_least_one(cases: usize) -> Result<usize> {
    if cases == 0 { Err(invalid("the suite has no cases".to_owned())) } else { Ok(cases) }
}
