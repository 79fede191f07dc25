//! What all the groups of one running world share.

use std::sync::{Arc, Weak};

use ruccl_core::Error;

use super::group::Group;
use super::monitor::Monitor;
use super::patience::Patience;
use super::progress::Progress;
use super::tools::Tools;
use crate::settings::Settings;
use crate::sync::Mutex;

pub(super) struct WorldState {
    pub(super) settings: Arc<Settings>,
    pub(super) ranks: usize,
    pub(super) monitor: Monitor,
    pub(super) patience: Patience,
    pub(super) progress: Progress,
    pub(super) tools: Option<Tools>,
    groups: Mutex<Vec<Weak<Group>>>,
}

impl WorldState {
    pub(super) fn new(
        settings: Settings,
        ranks: usize,
        monitor: Monitor,
        tools: Option<Tools>,
    ) -> Self {
        let patience = Patience::new(ranks, settings.machine);
        Self {
            patience: if monitor.baton.is_some() { patience.exhausted() } else { patience },
            monitor,
            tools,
            progress: Progress::default(),
            groups: Mutex::default(),
            settings: Arc::new(settings),
            ranks,
        }
    }

    pub(super) fn register(&self, group: &Arc<Group>) {
        let mut groups = self.groups.lock();
        // Pruning only when the list is about to grow keeps this constant on average.
        if groups.len() == groups.capacity() {
            groups.retain(|group| group.strong_count() > 0);
        }
        groups.push(Arc::downgrade(group));
    }

    /// Ends every wait in every group.
    pub(super) fn abort(&self, error: &Error) {
        let registered = self.groups.lock();
        let groups: Vec<_> = registered.iter().filter_map(Weak::upgrade).collect();
        // A group that registers too late for this list finds the note in its parent.
        groups.iter().for_each(|group| group.regroup.note_abort(error));
        drop(registered);
        for group in &groups {
            group.close(error);
            group.cancel_shrink(error);
        }
        self.monitor.wake(0..self.ranks);
    }
}
