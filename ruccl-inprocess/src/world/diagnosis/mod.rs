//! Deciding whether a wait can ever end.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use ruccl_core::{Error, ErrorKind};

use super::monitor::LineId;
use super::report::{self, Stuck};
use super::wait::{Target, Wait};
use super::wait_graph::WaitGraph;

/// A program drops its handle just before it returns, and its peers should hear how it ended. If it
/// has not ended after this long, they hear only that the handle was dropped.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// What the monitor knows about every rank.
pub(super) struct Roll {
    pub(super) ranks: Vec<Rank>,
    crashed: BTreeSet<usize>,
    serial: u64,
    /// The member at which the last search found a running rank, and the next will most likely too.
    hint: usize,
}

#[derive(Default)]
pub(super) struct Rank {
    pub(super) lines: Vec<LineId>,
    /// Each with a serial number.
    pub(super) sleepers: Vec<(u64, Wait)>,
    /// Present once it is gone.
    pub(super) fate: Option<Fate>,
    /// The fatal error that it was last given.
    pub(super) told: Option<Error>,
}

pub(super) enum Fate {
    /// It has dropped its handles, and how it ends is not yet known.
    Leaving(Instant),
    Left(&'static str),
    Crashed(Error),
    /// It ended because of this error, so that is what its own peers are told.
    Echoed(Error),
}

impl Fate {
    pub(super) fn crashed(rank: usize, how: &str) -> Self {
        Self::Crashed(
            Error::new(ErrorKind::RankLost, format!("rank {rank} {how}")).with_ranks([rank]),
        )
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Leaving(_) => "dropped its handle".to_owned(),
            Self::Left(how) => (*how).to_owned(),
            Self::Crashed(error) | Self::Echoed(error) => {
                format!("ended ({})", error.to_string().lines().next().unwrap_or_default())
            }
        }
    }
}

pub(super) enum Finding {
    Nothing,
    /// These ranks are stuck, but the report waits to learn how a leaving rank ends.
    TooEarly(Vec<usize>),
    Failures(Vec<(Wait, Error)>),
}

impl Finding {
    /// This finding if it fails something, or else what `other` fails, if anything.
    pub(super) fn or(self, other: impl FnOnce() -> Option<(Wait, Error)>) -> Self {
        match self {
            Self::Failures(_) => self,
            _ => other().map_or(self, |failure| Self::Failures(vec![failure])),
        }
    }
}

/// What one look at the roll has learned so far.
struct Search {
    /// Whether a rank is stuck. Without this, each wait in a chain would walk the whole of it.
    known: HashMap<usize, bool>,
    hint: usize,
}

impl Roll {
    pub(super) fn new(ranks: usize) -> Self {
        Self {
            ranks: (0..ranks).map(|_| Rank::default()).collect(),
            crashed: BTreeSet::new(),
            serial: 0,
            hint: 0,
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(super) fn note_departure(&mut self, rank: usize) {
        if let Some(Fate::Crashed(_) | Fate::Echoed(_)) = self.ranks[rank].fate {
            self.crashed.insert(rank);
        }
    }

    fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.ranks.iter().flat_map(|rank| &rank.sleepers).map(|(_, wait)| wait)
    }

    /// The ranks that are asleep in a shrink.
    pub(super) fn shrinking(&self) -> impl Iterator<Item = usize> {
        self.waits().filter(|wait| matches!(wait.target, Target::Shrink(_))).map(Wait::rank)
    }

    /// Checks one wait, and if that can never end, finds all that cannot.
    pub(super) fn examine(&mut self, wait: &Wait) -> Finding {
        let mut search = Search { known: HashMap::new(), hint: self.hint };
        let hopeless = self.awaited_crash(wait).is_some() || self.is_stuck(wait, &mut search);
        self.hint = search.hint;
        if hopeless { self.examine_all(Some(wait)) } else { Finding::Nothing }
    }

    /// Checks every sleeper's wait, and `extra`.
    pub(super) fn examine_all(&self, extra: Option<&Wait>) -> Finding {
        let waits = || self.waits().chain(extra);
        // Nobody waits for slow peers to hear of a crash.
        let crashes = waits().filter_map(|wait| Some((wait.clone(), self.awaited_crash(wait)?)));
        let crashes = one_for_each_group(crashes);

        let mut search = Search { known: HashMap::new(), hint: self.hint };
        let stuck = waits().filter(|wait| self.is_stuck(wait, &mut search));
        // An abort, which takes no lock, may end a wait between the two looks.
        let stuck =
            stuck.map(|wait| (wait, wait.absent())).filter(|(_, absent)| !absent.is_empty());
        let stuck: Vec<Stuck<'_>> = stuck.collect();
        let is_leaving = |&rank: &usize| matches!(self.ranks[rank].fate, Some(Fate::Leaving(since)) if since.elapsed() < GRACE);
        if !crashes.is_empty() {
            Finding::Failures(crashes)
        } else if stuck.is_empty() {
            Finding::Nothing
        } else if stuck.iter().any(|(_, absent)| absent.iter().any(is_leaving)) {
            Finding::TooEarly(stuck.iter().map(|(wait, _)| wait.rank()).collect())
        } else {
            let failures = self.lost(&stuck).or_else(|| left_behind(&stuck));
            let failures =
                failures.or_else(|| self.starved(&stuck)).or_else(|| self.deadlock(&stuck));
            failures.map(one_for_each_group).map_or(Finding::Nothing, Finding::Failures)
        }
    }

    /// The error for a wait that needs a rank that has crashed.
    fn awaited_crash(&self, wait: &Wait) -> Option<Error> {
        if self.crashed.is_empty() || wait.needs_any() {
            None
        } else {
            self.crash_among_absent(wait)
        }
    }

    fn crash_among_absent(&self, wait: &Wait) -> Option<Error> {
        let fates = wait.absent().into_iter().filter_map(|rank| self.ranks[rank].fate.as_ref());
        let crashes = fates.filter_map(|fate| match fate {
            Fate::Crashed(error) => Some((false, error)),
            Fate::Echoed(error) => Some((true, error)),
            _ => None,
        });
        let (is_echo, error) = crashes.min_by_key(|(is_echo, _)| *is_echo)?;
        Some(if is_echo { error.clone() } else { report::crash(error, wait) })
    }

    /// Whether every rank that `wait` depends on, directly or through others, is gone or is blocked
    /// with absent peers.
    fn is_stuck(&self, wait: &Wait, search: &mut Search) -> bool {
        // For each blocked rank, the one through which it was reached.
        let mut reached = HashMap::new();
        let mut unvisited = Vec::new();
        let mut next = Some((wait, None));
        while let Some((wait, owner)) = next {
            let mut any_absent = false;
            let visit = wait.visit_absent(search.hint, |absent| {
                any_absent = true;
                match search.known.get(&absent) {
                    Some(false) => return ControlFlow::Break(()),
                    None if !self.is_gone(absent) && !reached.contains_key(&absent) => {
                        let Some(waits) = self.blocking(absent) else {
                            return ControlFlow::Break(());
                        };
                        reached.insert(absent, owner);
                        unvisited.extend(waits.map(|wait| (wait, Some(absent))));
                    }
                    _ => {}
                }
                ControlFlow::Continue(())
            });
            if let ControlFlow::Break(member) = visit {
                search.hint = member;
            }
            if visit.is_break() || !any_absent || self.has_restless_company(wait) {
                let path = std::iter::successors(owner, |rank| reached[rank]);
                search.known.extend(path.map(|rank| (rank, false)));
                return false;
            }
            next = unvisited.pop();
        }
        search.known.extend(reached.into_keys().map(|rank| (rank, true)));
        true
    }

    /// The waits of `rank`, if each of its lines is asleep in one that is not over.
    fn blocking(&self, rank: usize) -> Option<impl Iterator<Item = &Wait>> {
        let Rank { lines, sleepers, .. } = &self.ranks[rank];
        let asleep =
            |line: &LineId| sleepers.iter().map(|(_, wait)| wait).find(|w| w.line == *line);
        let is_blocked = |line| asleep(line).is_some_and(|wait| !wait.is_over());
        lines.iter().all(is_blocked).then(|| lines.iter().filter_map(asleep))
    }

    /// Whether a member is seated for the same call, but still awake. It is about to fall asleep and
    /// look for itself, and until then a report would leave it out.
    fn has_restless_company(&self, wait: &Wait) -> bool {
        let Target::Seats(number) = wait.target else { return false };
        wait.group.members.iter().enumerate().any(|(member, &rank)| {
            let mut sleepers = self.ranks[rank].sleepers.iter();
            wait.group.seats.is_seated(member, number)
                && !sleepers.any(|(_, other)| other.collective() == wait.collective())
        })
    }

    fn is_gone(&self, rank: usize) -> bool {
        self.ranks[rank].fate.is_some()
    }

    /// Fails the waits that need ranks that have left. Those behind them may yet be served.
    fn lost(&self, stuck: &[Stuck<'_>]) -> Option<Vec<(Wait, Error)>> {
        let is_gone = |rank: &usize| self.is_gone(*rank);
        let is_bereft = |(wait, absent): &&Stuck<'_>| {
            if wait.needs_any() { absent.iter().all(is_gone) } else { absent.iter().any(is_gone) }
        };
        let bereft: Vec<Stuck<'_>> = stuck.iter().filter(is_bereft).cloned().collect();
        (!bereft.is_empty()).then(|| fail_all(&bereft, &report::lost(self, &bereft)))
    }

    /// Fails the receives from any that a crashed rank might have served. That the other ranks are
    /// waiting by now is then no deadlock of theirs.
    fn starved(&self, stuck: &[Stuck<'_>]) -> Option<Vec<(Wait, Error)>> {
        let fail = |&(wait, _): &Stuck<'_>| Some((wait.clone(), self.crash_among_absent(wait)?));
        Some(Vec::from_iter(stuck.iter().filter_map(fail))).filter(|failures| !failures.is_empty())
    }

    /// Fails the waits that make up a deadlock. Ranks that merely wait behind it are left out, since
    /// timing decides which of them are there yet.
    fn deadlock(&self, stuck: &[Stuck<'_>]) -> Option<Vec<(Wait, Error)>> {
        let edges = stuck.iter().flat_map(|(wait, absent)| {
            absent.iter().filter(|&&rank| !self.is_gone(rank)).map(|&rank| (wait.rank(), rank))
        });
        let graph = WaitGraph::new(edges);
        let knot = graph.knot()?;
        let is_in_knot = |wait: &Wait| knot.contains(&wait.rank());
        let waits = stuck.iter().map(|(wait, _)| wait);
        let calls: HashSet<_> =
            waits.filter(|wait| is_in_knot(wait)).filter_map(|wait| wait.collective()).collect();
        let is_concerned = |(wait, _): &&Stuck<'_>| {
            is_in_knot(wait) || wait.collective().is_some_and(|call| calls.contains(&call))
        };
        let concerned: Vec<Stuck<'_>> = stuck.iter().filter(is_concerned).cloned().collect();
        let cycle = graph.cycle_from(*knot.first()?)?;
        Some(fail_all(&concerned, &report::deadlock(self, &concerned, &cycle)))
    }
}

/// If a rank is shrinking, those that it waits for are not deadlocked: they have yet to hear of
/// the failure, because they wait in other groups.
fn left_behind(stuck: &[Stuck<'_>]) -> Option<Vec<(Wait, Error)>> {
    let (shrinking, others): (Vec<_>, Vec<_>) =
        stuck.iter().cloned().partition(|(wait, _)| matches!(wait.target, Target::Shrink(_)));
    let cause = shrinking.first()?.0.group.gate.cause();
    (!others.is_empty()).then(|| fail_all(&others, &cause))
}

fn fail_all(stuck: &[Stuck<'_>], error: &Error) -> Vec<(Wait, Error)> {
    stuck.iter().map(|(wait, _)| ((*wait).clone(), error.clone())).collect()
}

/// Failing one wait of a group fails them all, apart from a shrink.
fn one_for_each_group(failures: impl IntoIterator<Item = (Wait, Error)>) -> Vec<(Wait, Error)> {
    let mut seen = HashSet::new();
    let key = |wait: &Wait| {
        (std::sync::Arc::as_ptr(&wait.group), matches!(wait.target, Target::Shrink(_)))
    };
    failures.into_iter().filter(|(wait, _)| seen.insert(key(wait))).collect()
}
