//! Sharing a job's items among workers.
//!
//! Each worker has a *home*, a run of consecutive items, which it empties before it steals from
//! the others. A repeated call then finds its data in the same core's cache, and no counter is
//! fought over until the end.

use crate::sync::{AtomicUsize, Ordering, Padded};

#[derive(Debug, Default)]
pub(crate) struct WorkQueue {
    homes: Vec<Padded<Home>>,
}

#[derive(Debug, Default)]
struct Home {
    next: AtomicUsize,
    end: usize,
}

impl WorkQueue {
    /// Divides `items` among `homes`.
    pub(crate) fn reset(&mut self, items: usize, homes: usize) {
        let start = |home: usize| items / homes * home + (items % homes).min(home);
        if self.homes.len() != homes {
            self.homes.resize_with(homes, Padded::default);
        }
        for (index, home) in self.homes.iter_mut().enumerate() {
            home.0 = Home { next: AtomicUsize::new(start(index)), end: start(index + 1) };
        }
    }

    /// Claims items, each for one caller only, starting with those of home `worker`.
    pub(crate) fn claim(&self, worker: usize) -> impl Iterator<Item = usize> {
        let (before, from_own) = self.homes.split_at(worker % self.homes.len());
        from_own.iter().chain(before).flat_map(|home| {
            std::iter::from_fn(|| {
                // Looking first leaves an empty home's line shared, instead of taking it.
                let available = home.next.load(Ordering::Relaxed) < home.end;
                available
                    .then(|| home.next.fetch_add(1, Ordering::Relaxed))
                    .filter(|&item| item < home.end)
            })
        })
    }
}
