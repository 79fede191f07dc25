//! Comparing what a program observes on several ranks with what it observes on one.
//!
//! `observe` asks the back end for an `Observer`, and returns if there is none. During a comparison the `hooks` layer supplies one, and
//! `observe` copies the buffer to the host. The observer stores every value of the run on one rank. In the other runs it judges a value
//! as soon as the whole group has observed it, and then drops it. A difference does not stop the run, because a slower rank may still
//! reveal an earlier one.

mod difference;
mod observer;
mod pieces;
mod tolerance;
mod value;

use std::fmt;
use std::sync::Arc;

use ruccl_core::{Comm, Error, ErrorKind, InProcessDevice, Result};

pub(crate) use self::observer::RunObserver;
use crate::World;
use crate::settings::invalid;

/// Runs `program` on one rank and then on each of `worlds`, and checks that it
/// [observes](crate::Communicator::observe) the same values on all.
///
/// The k-th value of a name is compared with one rank's k-th. Integers must be equal. Floats are compared in
/// norm, and may differ by the square root of their type's epsilon: 3.5e-4 for `f32`. No single element may be off
/// by ten times that, relative to the largest of itself, 1, and the median element that differs. Once a rank has
/// reduced `bf16` or `f16`, its values may differ by twice that type's epsilon. A [`Comparison`] sets other
/// tolerances. The one rank has the first world's first device.
///
/// ```
/// use ruccl_inprocess::testing::same_as_one_rank;
/// use ruccl_inprocess::{Comm, Communicator, Placement, ReduceOp, World};
///
/// let mean_by = |op| {
///     move |comm: Comm| {
///         let own = Vec::from_iter((comm.rank()..12).step_by(comm.world_size()));
///         let mut mean = own.iter().sum::<usize>() as f32 / own.len() as f32;
///         comm.all_reduce(&mut mean, op)?;
///         comm.observe("mean", &mean, Placement::Replicated)
///     }
/// };
/// same_as_one_rank([2, 3, 4].map(World::cpu), mean_by(ReduceOp::Mean))?;
///
/// let error = same_as_one_rank([World::cpu(4)], mean_by(ReduceOp::Sum)).unwrap_err();
/// assert!(error.to_string().contains("4.0 times as much: the world's size"));
/// # Ok::<(), ruccl_inprocess::Error>(())
/// ```
///
/// # Errors
///
/// A [`Mismatch`](ErrorKind::Mismatch) for the first value that differs, in one rank's order. That includes a
/// name that only one side has, and a count of observations that differs. A run that fails is an error too,
/// and so is one in which nothing is compared.
pub fn same_as_one_rank<D: InProcessDevice, T: Send>(
    worlds: impl IntoIterator<Item = World<D>>,
    program: impl Fn(Comm<D>) -> Result<T> + Sync,
) -> Result<Agreement> {
    Comparison::new().run(worlds, program)
}

/// [`same_as_one_rank`] with settings.
#[derive(Clone, Debug)]
pub struct Comparison {
    tolerances: Vec<(String, f64)>,
    memory_limit: usize,
}

/// What a comparison that passed has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Agreement {
    /// How many values were compared, over all worlds and groups.
    pub values: usize,
    /// The largest relative error among them.
    pub largest_error: f64,
}

impl Default for Comparison {
    fn default() -> Self {
        Self { tolerances: Vec::new(), memory_limit: 1 << 31 }
    }
}

impl Comparison {
    /// The settings of [`same_as_one_rank`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the floats called `name` differ by this part of their norm, whatever single elements do. A `*` in the name stands for any
    /// text, and the last setting that fits holds. With an infinite tolerance the values are not compared.
    /// A name that fits no value is an error.
    #[must_use]
    pub fn with_tolerance(mut self, name: impl Into<String>, tolerance: f64) -> Self {
        self.tolerances.push((name.into(), tolerance));
        self
    }

    /// Sets the most bytes of observations that are held, which is 2 GiB by default. Each number takes 8. It
    /// holds all of one rank's, and those of other runs only until every member has observed its part.
    #[must_use]
    pub fn with_memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Compares as [`same_as_one_rank`] does.
    pub fn run<D: InProcessDevice, T: Send>(
        &self,
        worlds: impl IntoIterator<Item = World<D>>,
        program: impl Fn(Comm<D>) -> Result<T> + Sync,
    ) -> Result<Agreement> {
        if let Some((name, bad)) = self.tolerances.iter().find(|it| it.1.is_nan() || it.1 < 0.0) {
            return Err(invalid(format!(
                "the tolerance of {name:?} is {bad}, and must be 0 or more"
            )));
        }
        let mut worlds = worlds.into_iter().peekable();
        let first = worlds.peek().ok_or_else(|| invalid("there is no world to compare".into()))?;

        let recording = Arc::new(RunObserver::recording(self.clone()));
        let alone = first.with_one_rank().with_observer(Arc::clone(&recording)).run(&program);
        alone.map_err(|error| error.context("on one rank"))?;
        let reference = recording.reference()?;

        let mut total = Agreement::default();
        for world in worlds {
            let ranks = world.world_size();
            let comparing = Arc::new(RunObserver::comparing(self.clone(), &reference, ranks));
            let run = world.with_observer(Arc::clone(&comparing)).run(&program);
            let agreement = comparing.verdict(run.err())?;
            total.values += agreement.values;
            total.largest_error = total.largest_error.max(agreement.largest_error);
        }
        Ok(total)
    }

    fn tolerance(&self, name: &str) -> Option<f64> {
        self.tolerances.iter().rfind(|it| fits(&it.0, name)).map(|it| it.1)
    }

    fn check_memory(&self, bytes: usize, name: &str) -> Result<()> {
        if bytes <= self.memory_limit {
            return Ok(());
        }
        let problem = format!(
            "with {name:?}, the observations take {bytes} bytes, and the limit is {}\n  \
             hint: observe less, or raise `Comparison::with_memory_limit`",
            self.memory_limit
        );
        Err(Error::new(ErrorKind::TooLarge, problem))
    }
}

/// Whether `name` is `pattern`, with any text in place of each `*`.
fn fits(pattern: &str, name: &str) -> bool {
    let Some((front, end)) = pattern.rsplit_once('*') else { return pattern == name };
    let mut parts = front.split('*');
    let middle = parts.next().and_then(|start| name.strip_prefix(start)?.strip_suffix(end));
    middle
        .and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values are one rank's, to within {:.1e}", self.values, self.largest_error)
    }
}
