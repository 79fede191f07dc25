//! Deciding whether a wait can ever end, and saying why not.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use ruccl_core::backend::{RankList, table};
use ruccl_core::{Error, ErrorKind};

use super::monitor::LineId;
use super::wait::{Target, Wait};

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

    fn describe(&self) -> String {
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

/// A wait that can never end, with the ranks that it waits for.
type Stuck<'a> = (&'a Wait, Vec<usize>);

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
        let mut hint = self.hint;
        let hopeless = self.awaited_crash(wait).is_some()
            || self.is_stuck(wait, &mut HashSet::new(), &mut hint);
        self.hint = hint;
        if hopeless { self.examine_all(Some(wait)) } else { Finding::Nothing }
    }

    /// Checks every sleeper's wait, and `extra`.
    pub(super) fn examine_all(&self, extra: Option<&Wait>) -> Finding {
        let waits = || self.waits().chain(extra);
        // Nobody waits for slow peers to hear of a crash.
        let crashes = waits().filter_map(|wait| Some((wait.clone(), self.awaited_crash(wait)?)));
        let crashes = one_for_each_group(crashes);

        let (mut known, mut hint) = (HashSet::new(), self.hint);
        let stuck = waits().filter(|wait| self.is_stuck(wait, &mut known, &mut hint));
        let stuck: Vec<Stuck<'_>> = stuck.map(|wait| (wait, wait.absent())).collect();
        let is_leaving = |&rank: &usize| matches!(self.ranks[rank].fate, Some(Fate::Leaving(since)) if since.elapsed() < GRACE);
        if !crashes.is_empty() {
            Finding::Failures(crashes)
        } else if stuck.is_empty() {
            Finding::Nothing
        } else if stuck.iter().any(|(_, absent)| absent.iter().any(is_leaving)) {
            Finding::TooEarly(stuck.iter().map(|(wait, _)| wait.rank()).collect())
        } else {
            let failures = self.lost(&stuck).or_else(|| left_behind(&stuck));
            Finding::Failures(one_for_each_group(failures.unwrap_or_else(|| self.deadlock(&stuck))))
        }
    }

    /// The error for a wait that needs a rank that has crashed.
    fn awaited_crash(&self, wait: &Wait) -> Option<Error> {
        if self.crashed.is_empty() || wait.needs_any() {
            return None;
        }
        let fates = wait.absent().into_iter().filter_map(|rank| self.ranks[rank].fate.as_ref());
        let crashes = fates.filter_map(|fate| match fate {
            Fate::Crashed(error) => Some((false, error)),
            Fate::Echoed(error) => Some((true, error)),
            _ => None,
        });
        crashes.min_by_key(|(is_echo, _)| *is_echo).map(|(is_echo, error)| {
            if is_echo {
                return error.clone();
            }
            let report = format!("{error}\n  it never arrived at {}", wait.doing);
            Error::new(error.kind(), report).with_ranks(error.ranks().iter().copied())
        })
    }

    /// Whether every rank that `wait` depends on, directly or through others, is gone or is blocked
    /// with absent peers. `known` holds ranks of which that is already known, and gains more.
    fn is_stuck(&self, wait: &Wait, known: &mut HashSet<usize>, hint: &mut usize) -> bool {
        let mut seen = HashSet::new();
        let mut unvisited = Vec::new();
        let mut next = Some(wait);
        while let Some(wait) = next {
            let mut any_absent = false;
            let search = wait.visit_absent(*hint, |absent| {
                any_absent = true;
                let Rank { lines, sleepers, fate, .. } = &self.ranks[absent];
                if fate.is_some() || known.contains(&absent) {
                    return ControlFlow::Continue(());
                }
                let asleep = |line: &LineId| sleepers.iter().find(|(_, wait)| wait.line == *line);
                let is_blocked = |line| asleep(line).is_some_and(|(_, wait)| !wait.is_over());
                if !lines.iter().all(is_blocked) {
                    return ControlFlow::Break(());
                }
                if seen.insert(absent) {
                    unvisited.extend(lines.iter().filter_map(asleep).map(|(_, wait)| wait));
                }
                ControlFlow::Continue(())
            });
            if let ControlFlow::Break(member) = search {
                *hint = member;
            }
            if search.is_break() || !any_absent {
                return false;
            }
            next = unvisited.pop();
        }
        known.extend(seen);
        true
    }

    /// Fails the waits that need ranks that have left. Those behind them may yet be served.
    fn lost(&self, stuck: &[Stuck<'_>]) -> Option<Vec<(Wait, Error)>> {
        let is_gone = |rank: &usize| self.ranks[*rank].fate.is_some();
        let is_bereft = |(wait, absent): &&Stuck<'_>| {
            if wait.needs_any() { absent.iter().all(is_gone) } else { absent.iter().any(is_gone) }
        };
        let bereft: Vec<Stuck<'_>> = stuck.iter().filter(is_bereft).cloned().collect();
        let gone: BTreeSet<usize> =
            bereft.iter().flat_map(|(_, absent)| absent.clone()).filter(is_gone).collect();
        let gone: Vec<usize> = gone.into_iter().collect();
        let report = format!("{} never arrived{}", RankList(&gone), self.describe(&bereft));
        let error = Error::new(ErrorKind::RankLost, report).with_ranks(gone);
        (!bereft.is_empty()).then(|| fail_all(&bereft, &error))
    }

    fn deadlock(&self, stuck: &[Stuck<'_>]) -> Vec<(Wait, Error)> {
        let is_here = |rank: &&usize| self.ranks[**rank].fate.is_none();
        let next: BTreeMap<usize, usize> = stuck
            .iter()
            .filter_map(|(wait, absent)| Some((wait.rank(), *absent.iter().find(is_here)?)))
            .collect();
        let cycle: Vec<String> = find_cycle(&next).iter().map(usize::to_string).collect();
        let mut report =
            format!("deadlock in the cycle {}{}", cycle.join(" -> "), self.describe(stuck));
        if stuck.iter().all(|(wait, _)| wait.doing.starts_with("send(")) {
            report += "\n  a send waits for its receive at every size; use send_recv or a batch";
        }
        let ranks = stuck.iter().map(|(wait, _)| wait.rank());
        fail_all(stuck, &Error::new(ErrorKind::Deadlock, report).with_ranks(ranks))
    }

    /// A line for what each rank waits for, and for how each that is waited for in vain ended.
    fn describe(&self, stuck: &[Stuck<'_>]) -> String {
        let mut lines = BTreeSet::new();
        for (wait, absent) in stuck {
            let any = if wait.needs_any() && absent.len() > 1 { "any of " } else { "" };
            lines.insert((
                wait.rank(),
                format!("waiting for {any}{} in {}", RankList(absent), wait.doing),
            ));
        }
        let awaited: BTreeSet<usize> =
            stuck.iter().flat_map(|(_, absent)| absent.clone()).collect();
        let fate = |rank: usize| Some((rank, self.ranks[rank].fate.as_ref()?.describe()));
        let named: BTreeSet<usize> =
            lines.iter().map(|line| line.0).chain(awaited.clone()).collect();
        let history = stuck.first().map(|(wait, _)| wait.group.world.history(named));
        table(lines.into_iter().chain(awaited.into_iter().filter_map(fate)))
            + &history.unwrap_or_default()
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

/// The failure of a wait that has passed its limit, unless it is over.
pub(super) fn time_out(wait: &Wait, limit: Duration) -> Option<(Wait, Error)> {
    let absent = Some(wait.absent()).filter(|absent| !absent.is_empty())?;
    let report = format!(
        "{} did not arrive within {limit:?}\n  rank {}: waiting in {}",
        RankList(&absent),
        wait.rank(),
        wait.doing
    );
    Some((wait.clone(), Error::new(ErrorKind::TimedOut, report).with_ranks(absent)))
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

/// Follows `next` from the lowest rank until it comes round, and returns the round, with its
/// lowest rank at both ends.
fn find_cycle(next: &BTreeMap<usize, usize>) -> Vec<usize> {
    let mut path: Vec<usize> = Vec::new();
    let mut rank = next.keys().next();
    while let Some(&current) = rank {
        if let Some(start) = path.iter().position(|&earlier| earlier == current) {
            path.drain(..start);
            let lowest = (0..path.len()).min_by_key(|&index| path[index]).unwrap_or(0);
            path.rotate_left(lowest);
            path.push(path[0]);
            break;
        }
        path.push(current);
        rank = next.get(&current);
    }
    path
}
