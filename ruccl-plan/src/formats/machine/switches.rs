//! Converting each segment that several routes share into a switch, which limits all links from a
//! set of senders to a set of receivers.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;

use super::routes::{Routes, Segment};

/// A switch, between the ends of [`Routes`].
pub(super) struct SharedSegment {
    pub(super) name: String,
    pub(super) senders: FixedBitSet,
    pub(super) receivers: FixedBitSet,
    pub(super) speed: f64,
}

/// The switches that neither a link's own speed nor another switch implies.
pub(super) fn shared_segments(routes: &Routes<'_>) -> Vec<SharedSegment> {
    let size = routes.size();
    let no_ends = FixedBitSet::with_capacity(2 * size);
    // By sender, the receivers that it has a link to. Other nodes have links among themselves.
    let mut linked = vec![no_ends.clone(); 2 * size];
    linked[size..].iter_mut().for_each(|receivers| receivers.insert_range(size..));
    let mut users: BTreeMap<Segment, BTreeMap<usize, FixedBitSet>> = BTreeMap::new();
    for (&(from, to), route) in &routes.by_ends {
        linked[from].insert(to);
        for &segment in route {
            let senders = users.entry(segment).or_default();
            senders.entry(from).or_insert_with(|| no_ends.clone()).insert(to);
        }
    }

    let mut switches = Vec::new();
    for (segment, users) in users {
        let groups = group_senders(users, &linked);
        let remark = if groups.len() > 1 { " (in part)" } else { "" };
        for SenderGroup { senders, receivers, .. } in groups {
            let name = routes.name(segment) + remark;
            switches.push(SharedSegment { name, senders, receivers, speed: routes.speed(segment) });
        }
    }

    let pairs =
        |switch: &SharedSegment| switch.senders.count_ones(..) * switch.receivers.count_ones(..);
    let is_local =
        |switch: &SharedSegment| (&switch.senders | &switch.receivers).maximum() < Some(size);
    switches.retain(|switch| pairs(switch) > 1 || !is_local(switch));
    // A switch can be implied only by one that comes before it in this order.
    switches.sort_by(|a, b| a.speed.total_cmp(&b.speed).then(pairs(b).cmp(&pairs(a))));
    let mut kept: Vec<SharedSegment> = Vec::new();
    for switch in switches {
        let implies = |other: &SharedSegment| {
            switch.senders.is_subset(&other.senders) && switch.receivers.is_subset(&other.receivers)
        };
        if !kept.iter().any(implies) {
            kept.push(switch);
        }
    }
    kept
}

struct SenderGroup {
    senders: FixedBitSet,
    receivers: FixedBitSet,
    /// The receivers that one of the senders reaches by another way.
    excluded: FixedBitSet,
}

/// Groups the senders that use a segment, so that every link from a group's senders to its
/// receivers uses it. A switch cannot leave a link out, so a segment may need several. Each then
/// gets its whole speed, which keeps every lower bound true of the machine.
fn group_senders(users: BTreeMap<usize, FixedBitSet>, linked: &[FixedBitSet]) -> Vec<SenderGroup> {
    let mut groups: Vec<SenderGroup> = Vec::new();
    for (sender, receivers) in users {
        let mut excluded = linked[sender].clone();
        excluded.difference_with(&receivers);
        let admits = |group: &&mut SenderGroup| {
            group.receivers.is_disjoint(&excluded) && group.excluded.is_disjoint(&receivers)
        };
        match groups.iter_mut().find(admits) {
            Some(group) => {
                group.senders.insert(sender);
                group.receivers.union_with(&receivers);
                group.excluded.union_with(&excluded);
            }
            None => {
                let mut senders = FixedBitSet::with_capacity(linked.len());
                senders.insert(sender);
                groups.push(SenderGroup { senders, receivers, excluded });
            }
        }
    }
    groups
}
