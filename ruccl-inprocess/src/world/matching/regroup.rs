//! Making new groups from an old one: splitting it, and shrinking it after a failure.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ruccl_core::backend::{Call, Form, Operation, Site};
use ruccl_core::{Error, ErrorKind, Result};

use super::caller::Caller;
use super::group::Group;
use super::wait::Target;
use crate::sync::{AtomicBool, Mutex, Ordering};

#[derive(Default)]
pub(super) struct Regroup {
    /// By the number of the call.
    splits: Mutex<HashMap<u64, Split>>,
    shrink: Mutex<Option<Arc<Shrink>>>,
    /// The abort that ended the group, if one did. It also ends the groups still being split off.
    abort: Mutex<Option<Error>>,
}

impl Regroup {
    pub(super) fn note_abort(&self, error: &Error) {
        self.abort.lock().get_or_insert_with(|| error.clone());
    }
}

#[derive(Default)]
struct Split {
    /// For each color, the key and the rank in the old group of each member, until the first of them
    /// makes the new group.
    wishes: BTreeMap<usize, Vec<(usize, usize)>>,
    /// For each member that has yet to fetch it, its new group and its rank there.
    places: HashMap<usize, (Arc<Group>, usize)>,
}

/// One attempt of a group's survivors to find each other.
pub(super) struct Shrink {
    joined: Box<[AtomicBool]>,
    decided: AtomicBool,
    result: Mutex<Option<Result<Arc<Group>>>>,
}

impl Shrink {
    pub(super) fn is_decided(&self) -> bool {
        self.decided.load(Ordering::Acquire)
    }

    /// Whether `member` has neither joined nor gone.
    pub(super) fn awaits(&self, group: &Group, member: usize) -> bool {
        !self.joined[member].load(Ordering::Acquire)
            && !group.world.monitor.is_gone(group.members[member])
    }

    /// The result, which the first caller decides.
    fn decide(&self, result: impl FnOnce() -> Result<Arc<Group>>) -> Result<Arc<Group>> {
        let result = self.result.lock().get_or_insert_with(result).clone();
        self.decided.store(true, Ordering::Release);
        result
    }
}

impl Group {
    /// Fails the shrink that is under way, if one is, so that it can be tried again. The caller must
    /// wake the members.
    pub(super) fn cancel_shrink(&self, error: &Error) {
        let shrink = self.regroup.shrink.lock().take_if(|shrink| !shrink.is_decided());
        if let Some(shrink) = shrink {
            let _ = shrink.decide(|| Err(error.clone()));
        }
    }
}

impl Caller {
    pub(super) fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Self>> {
        let mut form = Form::new("split", Operation::Split);
        form.site = site;
        let (call, group) = (Call::new(form), &self.group);
        let splits = &group.regroup.splits;
        let number = self.with_own(&call, |own| {
            let number = own.upcoming_number();
            if let Some(color) = color {
                let mut splits = splits.lock();
                splits
                    .entry(number)
                    .or_default()
                    .wishes
                    .entry(color)
                    .or_default()
                    .push((key, self.member));
            }
            // SAFETY: the call has no buffers, and `own` is this member's.
            let met = unsafe { self.sit(own, &call) };
            // A split that fails, fails for all, so nobody wants the wishes.
            met.map(|_| number).inspect_err(|_| drop(splits.lock().remove(&number)))
        })?;
        let Some(color) = color else { return Ok(None) };

        let mut splits = splits.lock();
        let split = splits.entry(number).or_default();
        if let Some(mut wishes) = split.wishes.remove(&color) {
            wishes.sort_unstable();
            let ranks = wishes.iter().map(|&(_, member)| group.members[member]);
            let new = Group::new(&group.world, ranks.collect(), false);
            let abort = group.regroup.abort.lock().clone();
            if let Some(cause) = abort {
                new.close(&cause);
            }
            let places = wishes
                .iter()
                .enumerate()
                .map(|(rank, &(_, member))| (member, (Arc::clone(&new), rank)));
            split.places.extend(places);
        }
        let (group, member) = split.places.remove(&self.member).expect("each member has a place");
        if split.wishes.is_empty() && split.places.is_empty() {
            splits.remove(&number);
        }
        Ok(Some(Self { group, member, ..self.clone() }))
    }

    pub(super) fn shrink(&self, site: Site) -> Result<Self> {
        let doing = format!("shrink() at {}:{}", site.file(), site.line());
        self.alone(&doing, || {
            let (group, rank) = (&self.group, self.rank());
            let members = 0..group.members.len();
            let problem = format!("rank {rank} ended {group} with {doing}");
            let aborted = || Error::new(ErrorKind::Aborted, problem).with_ranks([rank]);
            // The failure that this rank is recovering from may have struck another group.
            group.close(&group.world.monitor.told(rank).unwrap_or_else(aborted));
            let shrink = Arc::clone(group.regroup.shrink.lock().get_or_insert_with(|| {
                Arc::new(Shrink {
                    joined: members.clone().map(|_| AtomicBool::new(false)).collect(),
                    decided: AtomicBool::new(false),
                    result: Mutex::new(None),
                })
            }));
            shrink.joined[self.member].store(true, Ordering::Release);
            group.world.monitor.wake(group.members.iter().copied());

            let ready = || {
                shrink.is_decided() || !members.clone().any(|member| shrink.awaits(group, member))
            };
            self.wait_for_peers(
                0,
                |_| true,
                ready,
                || (Target::Shrink(Arc::clone(&shrink)), format!("{doing}, in {group}").into()),
            );
            let survivors = shrink.decide(|| {
                let joined =
                    members.clone().filter(|&member| shrink.joined[member].load(Ordering::Acquire));
                Ok(Group::new(
                    &group.world,
                    joined.map(|member| group.members[member]).collect(),
                    false,
                ))
            })?;
            group.world.monitor.tell(rank, None);
            let member =
                survivors.members.iter().position(|&survivor| survivor == rank).ok_or_else(
                    || {
                        let problem = format!("the others had shrunk {group} without rank {rank}");
                        Error::new(ErrorKind::RankLost, problem).with_ranks([rank])
                    },
                )?;
            Ok(Self { group: survivors, member, ..self.clone() })
        })
    }
}
