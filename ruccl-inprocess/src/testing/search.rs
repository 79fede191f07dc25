//! Looking for a schedule or a fault that a program does not survive.

use std::fmt;

use ruccl_core::backend::catch_panic;
use ruccl_core::{Comm, Error, InProcessDevice, Result};

use super::{Choices, Coverage, Fault, Incomplete};
use crate::World;

/// A run that failed, with the seed, schedule or fault that repeats it. It can also be a search that
/// is [`incomplete`](Self::incomplete). `?` turns it into an [`Error`].
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counterexample {
    /// The seed, if [`explore`] chose one.
    pub seed: Option<u64>,
    /// The schedule, if [`explore_all`] chose one.
    pub schedule: Option<String>,
    /// The fault, if [`try_every_fault`] chose one.
    pub fault: Option<Fault>,
    /// If no run failed, why [`explore_all`] could not try every schedule.
    pub incomplete: Option<Incomplete>,
    /// The error, or the message of the panic.
    pub error: Error,
}

/// Runs `test` on `world` with each of `seeds`, until it fails or panics. It then prints the seed
/// to standard error and returns it; [`World::with_seed`] replays that run exactly.
///
/// ```
/// use ruccl_inprocess::testing::explore;
/// use ruccl_inprocess::{Communicator, World};
///
/// let rank_1_is_heard_first = |world: &World| {
///     world.run(|comm| {
///         if comm.rank() > 0 {
///             return comm.send(&[0u8], 0, 0).map(drop);
///         }
///         let (first, _) = comm.recv_any(&mut [0u8], 0)?;
///         comm.recv_any(&mut [0u8], 0)?;
///         assert_eq!(first, 1);
///         Ok(())
///     })
/// };
/// let found = explore(&World::cpu(3), 0..100, rank_1_is_heard_first).unwrap_err();
/// assert!(found.to_string().contains(".with_seed("));
/// ```
pub fn explore<D: InProcessDevice, T>(
    world: &World<D>,
    seeds: impl IntoIterator<Item = u64>,
    mut test: impl FnMut(&World<D>) -> Result<T>,
) -> Result<(), Counterexample> {
    seeds.into_iter().try_for_each(|seed| {
        attempt(|found| found.seed = Some(seed), || test(&world.clone().with_seed(seed))).map(drop)
    })
}

/// Runs `test` on `world` once for each way in which timing can change what it sees. `Ok` means that it
/// tried them all, provided that ranks and threads share nothing outside ruccl.
///
/// It varies which sender a wildcard receive or probe gets, how `test`, `try_probe`, `wait_any`, `cancel`
/// and futures come out, and the order of calls from one rank's threads. A program with none of these takes
/// one run. A loop that polls 100 times or more is [bounded](Coverage::has_bounded_polls). A time limit
/// expires only when nothing else can happen.
///
/// # Errors
///
/// At the first failure or panic it prints a schedule to standard error and returns it;
/// [`World::with_schedule`] replays that run. A search that needs more than `limit` runs, or is
/// [`Incomplete`] for another reason, is an error too. [`explore`] can sample such a test.
///
/// ```
/// use ruccl_inprocess::testing::explore_all;
/// use ruccl_inprocess::{Communicator, World};
///
/// let coverage = explore_all(&World::cpu(4), 1000, |world| {
///     world.run(|comm| match comm.rank() {
///         0 => (1..4).try_for_each(|_| comm.recv_any(&mut [0u8], 0).map(drop)),
///         _ => comm.send(&[0u8], 0, 0).map(drop),
///     })
/// })?;
/// assert_eq!(coverage.runs, 6);
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
pub fn explore_all<D: InProcessDevice, T>(
    world: &World<D>,
    limit: usize,
    mut test: impl FnMut(&World<D>) -> Result<T>,
) -> Result<Coverage, Counterexample> {
    let choices = Choices::default();
    let world = world.clone().with_choices(choices.clone());
    let (mut runs, mut has_more) = (0, true);
    while has_more && runs < limit {
        attempt(|found| found.schedule = Some(choices.schedule()), || test(&world))?;
        runs += 1;
        has_more = choices.advance(limit - runs);
    }
    match choices.incomplete().or(has_more.then_some(Incomplete::Limit)) {
        None => {
            Ok(Coverage { runs, complete: true, has_bounded_polls: choices.has_bounded_polls() })
        }
        Some(reason) => Err(Counterexample {
            incomplete: Some(reason),
            ..Counterexample::new(reason.error(runs))
        }),
    }
}

/// Runs `program` once for each way in which one rank can fail, and gives `check` the fault and
/// every rank's result. It returns the number of faults, or prints and returns the first for which
/// `check` fails or anything panics.
///
/// A first run counts what each rank does, and must succeed unless `world` has faults of its own.
/// Each rank then fails before and inside each of its calls and, on
/// [fallible devices](World::with_fallible_devices), at each allocation and copy. If the number of
/// calls depends on timing, give the world a seed.
///
/// ```
/// use ruccl_inprocess::testing::try_every_fault;
/// use ruccl_inprocess::{Communicator, World};
///
/// let tried = try_every_fault(
///     &World::cpu(3),
///     |comm| comm.barrier(),
///     |fault, results| {
///         assert!(results.into_iter().all(|result| result.unwrap_err().ranks() == [fault.rank()]));
///         Ok(())
///     },
/// )?;
/// assert_eq!(tried, 6);
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
pub fn try_every_fault<D: InProcessDevice, T: Send>(
    world: &World<D>,
    program: impl Fn(Comm<D>) -> Result<T> + Sync,
    mut check: impl FnMut(Fault, Vec<Result<T>>) -> Result<()>,
) -> Result<usize, Counterexample> {
    let (counting, counts, has_faults) = world.clone().with_counters();
    attempt(
        |_| (),
        || {
            if has_faults {
                counting.run_each(&program).map(drop)
            } else {
                counting.run(&program).map(drop)
            }
        },
    )?;
    let faults: Vec<Fault> = counts.possible_failures().collect();
    for &fault in &faults {
        let run = || world.clone().with_fault(fault).run_each(&program);
        attempt(|found| found.fault = Some(fault), || check(fault, run()?))?;
    }
    Ok(faults.len())
}

/// If `run` fails, `describe` says under what circumstances.
fn attempt<T>(
    describe: impl FnOnce(&mut Counterexample),
    run: impl FnOnce() -> Result<T>,
) -> Result<T, Counterexample> {
    catch_panic(run)
        .unwrap_or_else(|panic| Err(Error::other(format!("panicked: {panic}"))))
        .map_err(|error| {
            let mut found = Counterexample::new(error);
            describe(&mut found);
            eprintln!("{found}");
            found
        })
}

impl Counterexample {
    fn new(error: Error) -> Self {
        Self { seed: None, schedule: None, fault: None, incomplete: None, error }
    }

    fn circumstances(&self) -> String {
        match (self.seed, &self.schedule, self.fault) {
            _ if self.incomplete.is_some() => {
                "`explore_all` cannot cover this test, so sample it with `explore`".to_owned()
            }
            (Some(seed), ..) => format!("failed in a world `.with_seed({seed})`"),
            (_, Some(schedule), _) => format!("failed in a world `.with_schedule({schedule:?})`"),
            (.., Some(fault)) => format!("failed in a world `.with_fault(Fault::{fault:?})`"),
            _ => "failed before any fault was tried".to_owned(),
        }
    }
}

impl From<Counterexample> for Error {
    fn from(found: Counterexample) -> Self {
        let circumstances = found.circumstances();
        found.error.context(circumstances)
    }
}

impl fmt::Display for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.circumstances(), self.error)
    }
}

impl fmt::Debug for Counterexample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Counterexample {}
