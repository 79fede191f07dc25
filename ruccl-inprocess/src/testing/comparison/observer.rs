//! Taking the observations of one run: keeping those of one rank, or comparing others with them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fmt::Write;
use std::sync::Arc;

use ruccl_core::backend::{RankList, Site};
use ruccl_core::observation::{Observation, Observer, Origin, Snapshot};
use ruccl_core::{Collective, ElementType, Error, ErrorKind, Result};

use super::difference::Difference;
use super::pieces::{Misfit, Pieces};
use super::tolerance::Tolerance;
use super::value::{Value, epsilon, norm};
use super::{Agreement, Comparison, fits};
use crate::settings::invalid;
use crate::sync::Mutex;
use crate::testing::RecordedCall;

/// How many of a rank's last calls a report shows.
const CALLS_SHOWN: usize = 4;

/// A value's norm counts as at least this part of the norm of those that were observed with it. One that is zero
/// in exact arithmetic is all rounding, and has no scale of its own.
const LEAST_SHARE: f64 = 0.01;

/// What one rank has observed.
#[derive(Default)]
pub(super) struct Reference {
    values: HashMap<(Origin, String), Vec<Due>>,
    count: usize,
    bytes: usize,
}

struct Due {
    value: Snapshot,
    /// The norm that errors are relative to.
    scale: f64,
    /// Its place among all of one rank's observations.
    order: usize,
    site: Site,
}

pub(crate) struct RunObserver {
    settings: Comparison,
    /// None in the run on one rank.
    reference: Option<Arc<Reference>>,
    ranks: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    recorded: Reference,
    /// How many times each rank has observed each name.
    counts: HashMap<(Origin, String), BTreeMap<usize, usize>>,
    /// Whether a library has observed on less than the whole world.
    is_partitioned: bool,
    /// What only some members have observed, by one rank's order and the group.
    incomplete: BTreeMap<(usize, Vec<usize>), Incomplete>,
    incomplete_bytes: usize,
    /// The first difference, with one rank's order and the group.
    failure: Option<((usize, Vec<usize>), Error)>,
    /// The first of a library's observations that one rank did not make.
    surplus: Option<Error>,
    /// Why the comparison stopped the run, if it did.
    stop: Option<String>,
    /// A limit that was passed. It fails the comparison even if the program goes on.
    refusal: Option<Error>,
    agreement: Agreement,
    last_calls: HashMap<usize, VecDeque<RecordedCall>>,
    /// The names of the groups of each size, below that of the world.
    sizes: BTreeMap<usize, BTreeSet<String>>,
    /// The last value that has agreed, in one rank's order, as a report names it.
    last_agreed: Option<(usize, String)>,
    /// The type of floats with the fewest digits that a call has carried.
    coarsest: Option<ElementType>,
    /// For each rank, the largest epsilon of a 16-bit float that it has reduced.
    roundings: HashMap<usize, f64>,
}

struct Incomplete {
    pieces: Pieces,
    misfit: Option<Misfit>,
    /// As in `at its observation 2, at src/train.rs:52`.
    place: String,
    name: String,
    origin: Origin,
    /// Each rank's last calls before it observed the value.
    calls: BTreeMap<usize, VecDeque<RecordedCall>>,
    /// The largest of the members' `roundings` when they observed it.
    rounding: f64,
}

fn place(number: usize, site: Site) -> String {
    format!("at its observation {number}, at {}:{}", site.file(), site.line())
}

impl RunObserver {
    pub(super) fn recording(settings: Comparison) -> Self {
        Self { settings, reference: None, ranks: 1, state: Mutex::default() }
    }

    pub(super) fn comparing(
        settings: Comparison,
        reference: &Arc<Reference>,
        ranks: usize,
    ) -> Self {
        Self { settings, reference: Some(Arc::clone(reference)), ranks, state: Mutex::default() }
    }

    /// Notes a call for reports.
    pub(crate) fn note(&self, call: &RecordedCall) {
        let state = &mut *self.state.lock();
        if (2..self.ranks).contains(&call.group.len()) {
            state.sizes.entry(call.group.len()).or_default().extend(call.group_name.clone());
        }
        if call.element.and_then(epsilon) > state.coarsest.and_then(epsilon) {
            state.coarsest = call.element;
        }
        use Collective::{AllReduce, Reduce, ReduceScatter, Scan};
        if let Some(AllReduce | Reduce { .. } | ReduceScatter | Scan) = call.collective
            && let Some(epsilon) = call.element.filter(|it| it.size() == 2).and_then(epsilon)
        {
            let rounding = state.roundings.entry(call.rank).or_default();
            *rounding = rounding.max(epsilon);
        }
        let calls = state.last_calls.entry(call.rank).or_default();
        let repeated =
            calls.back().filter(|last| (last.site, last.method) == (call.site, call.method));
        match repeated {
            // Of the calls that make up a method, the one with the most data stands for it.
            Some(last) if call.is_continuation && last.bytes >= call.bytes => return,
            Some(_) => _ = calls.pop_back(),
            None if calls.len() == CALLS_SHOWN => _ = calls.pop_front(),
            None => {}
        }
        calls.push_back(call.clone());
    }

    /// What the run on one rank has observed.
    pub(super) fn reference(&self) -> Result<Arc<Reference>> {
        let state = std::mem::take(&mut *self.state.lock());
        state.refusal.map_or(Ok(()), Err)?;
        if state.recorded.count == 0 {
            return Err(invalid(
                "the program observes nothing; call `observe` on its results".into(),
            ));
        }
        let names = || state.recorded.values.keys().map(|key| &*key.1);
        if let Some((pattern, _)) =
            self.settings.tolerances.iter().find(|it| !names().any(|name| fits(&it.0, name)))
        {
            return Err(invalid(format!(
                "there is a tolerance for {pattern:?}, but no value of that name"
            )));
        }
        Ok(Arc::new(state.recorded))
    }

    /// The first difference, or else the `error` of the run.
    pub(super) fn verdict(&self, error: Option<Error>) -> Result<Agreement> {
        let mut state = std::mem::take(&mut *self.state.lock());
        let error = state.refusal.take().or(error);
        if let (None, Some(reference)) = (&error, &self.reference) {
            self.find_omissions(&mut state, reference);
        }
        let ranks = self.ranks;
        match (state.failure, error) {
            (Some((_, failure)), Some(error))
                if !error.to_string().contains(&failure.to_string()) =>
            {
                let first_line = || error.to_string().lines().next().unwrap_or_default().to_owned();
                let later = state.stop.unwrap_or_else(first_line);
                Err(failure.with_notes(&format!("\n  the run then failed: {later}")))
            }
            (Some((_, failure)), _) => Err(failure),
            (None, Some(error)) => {
                let progress = match state.last_agreed {
                    Some((_, value)) => {
                        format!("\n  the last value that agreed with one rank's is {value}")
                    }
                    None => "\n  no value had been compared with one rank's".to_owned(),
                };
                Err(error.context(format!("on {ranks} ranks")).with_notes(&progress))
            }
            (None, None) if state.agreement.values == 0 => Err(invalid(format!(
                "on {ranks} ranks the program observes nothing that can be compared; call `observe` on its results"
            ))),
            (None, None) => Ok(state.agreement),
        }
    }

    /// Finds what only one of the two runs has observed.
    fn find_omissions(&self, state: &mut State, reference: &Reference) {
        // What a library observes, such as averaged gradients, must match in number only if both runs have such
        // values, and this run observed all of them on the whole world.
        let is_library = |key: &(Origin, String)| key.0 == Origin::Library;
        let has_library = !state.is_partitioned
            && state.counts.keys().any(is_library)
            && reference.values.keys().any(is_library);
        let counts_in = |origin| origin == Origin::Program || has_library;

        for (key, entry) in std::mem::take(&mut state.incomplete) {
            let mut missing = Vec::from_iter(entry.pieces.missing());
            missing.sort_unstable();
            if counts_in(entry.origin) {
                let problem =
                    format!("{} of its group did not observe it there", RankList(&missing));
                self.fail(state, key, (&entry.name, &entry.place), (problem, missing));
            }
        }
        for (key, all) in reference.values.iter().filter(|it| counts_in(it.0.0)) {
            let counts = state.counts.remove(key).unwrap_or_default();
            let fewest = counts.values().copied().min().unwrap_or(0);
            let Some(due) = all.get(fewest) else { continue };
            let ranks = Vec::from_iter(counts.iter().filter(|it| *it.1 == fewest).map(|it| *it.0));
            let problem = match fewest {
                0 => "only the run on one rank observes it".to_owned(),
                _ => format!(
                    "one rank observes it {} times, and {} only {fewest}",
                    all.len(),
                    RankList(&ranks)
                ),
            };
            // This key sorts after any group's, so a report that names the missing members is preferred.
            let first = (due.order, vec![usize::MAX]);
            self.fail(state, first, (&key.1, &place(fewest + 1, due.site)), (problem, ranks));
        }
        if let Some(surplus) = state.surplus.take().filter(|_| has_library) {
            state.failure.get_or_insert(((usize::MAX, Vec::new()), surplus));
        }
    }

    fn report(&self, (name, place): (&str, &str), (problem, mut ranks): Misfit) -> Error {
        let heading = format!("{name:?} differs from one rank's on {} ranks, {place}", self.ranks);
        ranks.sort_unstable();
        Error::new(ErrorKind::Mismatch, format!("{heading}\n  {problem}")).with_ranks(ranks)
    }

    /// Keeps a failure if it is the first, and returns it.
    fn fail(
        &self,
        state: &mut State,
        key: (usize, Vec<usize>),
        value: (&str, &str),
        misfit: Misfit,
    ) -> Error {
        let error = self.report(value, misfit);
        if state.failure.as_ref().is_none_or(|first| key < first.0) {
            state.failure = Some((key, error.clone()));
        }
        error
    }

    fn record(&self, state: &mut State, together: Vec<Observation>) -> Result<()> {
        let norms = Vec::from_iter(together.iter().map(|it| it.piece.norm()));
        let floats = together.iter().zip(&norms).filter(|(it, _)| it.piece.is_float());
        let least = LEAST_SHARE * norm(floats.map(|it| *it.1));
        let recorded = &mut state.recorded;
        for (Observation { name, piece, origin, site, .. }, norm) in together.into_iter().zip(norms)
        {
            recorded.bytes += piece.bytes() + size_of::<Due>();
            self.settings.check_memory(recorded.bytes, &name)?;
            let due = Due {
                value: piece,
                scale: norm.max(least).min(f64::MAX),
                order: recorded.count,
                site,
            };
            recorded.values.entry((origin, name)).or_default().push(due);
            recorded.count += 1;
        }
        Ok(())
    }

    fn compare(
        &self,
        (state, reference): (&mut State, &Reference),
        (member, members): (usize, &[usize]),
        Observation { name, piece, axes, known_ranks, origin, site, .. }: Observation,
    ) -> Result<()> {
        let rank = members[member];
        let id = (origin, name.clone());
        let all = reference.values.get(&id).map_or(&[][..], |all| all);
        let count = state.counts.entry(id).or_default().entry(rank).or_default();
        *count += 1;
        let (due, place) = (all.get(*count - 1), place(*count, site));
        if origin == Origin::Library && known_ranks < self.ranks {
            state.is_partitioned = true;
            return Ok(());
        }
        let Some(due) = due else {
            let problem =
                format!("one rank observes it {} times, and rank {rank} more often", all.len());
            let (value, misfit) = ((&*name, &*place), (problem, vec![rank]));
            if origin == Origin::Library {
                state.surplus.get_or_insert_with(|| self.report(value, misfit));
                return Ok(());
            }
            // This error ends a loop that would never converge.
            state
                .stop
                .get_or_insert_with(|| format!("it observed {name:?} more often than one rank"));
            return Err(self.fail(state, (usize::MAX, vec![rank]), value, misfit));
        };
        let key = (due.order, members.to_vec());
        let mut entry = state.incomplete.remove(&key).unwrap_or_else(|| {
            let (pieces, calls) = (Pieces::new(members, &axes), BTreeMap::new());
            Incomplete {
                pieces,
                misfit: None,
                place: place.clone(),
                name,
                origin,
                calls,
                rounding: 0.0,
            }
        });
        entry.rounding =
            state.roundings.get(&rank).map_or(entry.rounding, |it| it.max(entry.rounding));
        entry.calls.extend(state.last_calls.get(&rank).map(|calls| (rank, calls.clone())));
        if member == 0 {
            entry.place = place;
        }
        state.incomplete_bytes -= entry.pieces.bytes;
        entry.misfit = entry.misfit.or(entry.pieces.add(member, &axes, piece).err());
        if entry.pieces.missing().next().is_none() {
            self.judge(state, key, entry, due);
            return Ok(());
        }
        state.incomplete_bytes += entry.pieces.bytes;
        let within_limit =
            self.settings.check_memory(reference.bytes + state.incomplete_bytes, &entry.name);
        state.incomplete.insert(key, entry);
        within_limit
    }

    /// Compares a value that all of its group have observed.
    fn judge(&self, state: &mut State, key: (usize, Vec<usize>), entry: Incomplete, due: &Due) {
        let Incomplete { pieces, misfit, place, name, calls, rounding, .. } = entry;
        let (Due { value: due, scale, .. }, epsilon) = (due, epsilon(due.value.element));
        let set = self.settings.tolerance(&name);
        let relative = epsilon.map_or(0.0, |it| set.unwrap_or(it.sqrt().max(2.0 * rounding)));
        if relative.is_infinite() || state.failure.as_ref().is_some_and(|first| first.0 < key) {
            return;
        }
        let tolerance = Tolerance { relative, scale: *scale, is_default: set.is_none() };
        let (mut problem, ranks) = match misfit.map_or_else(|| pieces.whole(tolerance), Err) {
            Ok(found) if found.is_all_nan() && due.is_all_nan() => {
                ("it is all NaN, on one rank too, so it shows nothing".to_owned(), Vec::new())
            }
            Ok(found) => {
                let distance = found.distance(due);
                if tolerance.admits_norm(distance) && tolerance.outlier(&found, due).is_none() {
                    state.agreement.values += 1;
                    let agreed = Some((key.0, format!("{name:?}, {place}")));
                    state.last_agreed = state.last_agreed.take().max(agreed);
                    // For a value of all zeros this is 0 / 0, and `max` ignores that NaN.
                    state.agreement.largest_error =
                        state.agreement.largest_error.max(distance / scale);
                    return;
                }
                let (found, pieces, sizes) = (&*found, &pieces, &state.sizes);
                Difference { due, found, pieces, tolerance, ranks: self.ranks, sizes }.explain()
            }
            Err(misfit) => misfit,
        };
        let suspect = ranks.iter().min().unwrap_or(&key.1[0]);
        if let Some(calls) = calls.get(suspect) {
            let _ = write!(problem, "\n  the last calls of rank {suspect} before it:");
            calls.iter().for_each(|call| _ = write!(problem, "\n    {call}"));
        }
        let rounding = |it: &ElementType| epsilon.is_some() && self::epsilon(*it) > epsilon;
        if let Some(coarsest) = state.coarsest.filter(rounding) {
            let _ = write!(
                problem,
                "\n  hint: the run sends {coarsest}; if that is the cause, use `Comparison::with_tolerance`"
            );
        }
        self.fail(state, key, (&name, &place), (problem, ranks));
    }
}

impl Observer for RunObserver {
    fn take(&self, rank: usize, members: &[usize], together: Vec<Observation>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.refusal.clone().map_or(Ok(()), Err)?;
        let taken = match &self.reference {
            None => self.record(state, together),
            Some(reference) => together
                .into_iter()
                .try_for_each(|it| self.compare((state, reference), (rank, members), it)),
        };
        state.refusal = taken.clone().err().filter(|error| error.kind() == ErrorKind::TooLarge);
        taken
    }
}
