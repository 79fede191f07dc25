//! Starting an exchange as one call of the checker's world.

use super::{Exchange, Fold};
use crate::Result;
use crate::heading::Heading;
use crate::memory::Span;
use crate::request::{Ending, Request};
use crate::wire::{self, Arithmetic};

/// A collective of ruccl's, on parts that all have one size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collective {
    Broadcast,
    Reduce,
    AllReduce,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Scan,
}

/// The world's call for an exchange.
pub(crate) enum Route {
    Barrier,
    /// With the arithmetic if the world also folds.
    Even(Collective, Option<Arithmetic>),
    /// An uneven all-to-all, which can carry any parts.
    Pairwise,
}

impl Collective {
    fn name(self) -> &'static str {
        match self {
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllReduce => "all-reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllGather => "all-gather",
            Self::AllToAll => "all-to-all",
            Self::Scan => "scan",
        }
    }
}

impl Exchange {
    /// Starts it. With a `fold`, what it receives is reduced, and only the result is stored.
    pub(crate) fn start(mut self, route: Route, fold: Option<(Fold, Span)>) -> Result<Request> {
        let heading = Heading::new(self.call, &self.comm, &self);
        // From here on, peers are members of the checker's group.
        for parts in [&mut self.sends, &mut self.receives] {
            parts.iter_mut().for_each(|part| part.0 = self.comm.peers()[part.0]);
            parts.sort_by_key(|part| part.0);
        }
        let call = self.describe(&heading);
        let route = match route {
            Route::Barrier => wire::Route::Barrier,
            Route::Even(collective, arithmetic) if self.is_even() => {
                // Such a collective takes one copy of what it sends to all, and gives one of what it folds.
                if !matches!(collective, Collective::Scatter | Collective::AllToAll) {
                    self.sends.truncate(1);
                }
                if arithmetic.is_some() {
                    self.receives.truncate(1);
                }
                let root = self.root.and_then(|root| root.peer).unwrap_or(0);
                wire::Route::Even { collective: collective.name().to_owned(), root, arithmetic }
            }
            _ => wire::Route::Pairwise,
        };
        let [reads, arrivals] = [self.sends, self.receives]
            .map(|parts| Vec::from_iter(parts.into_iter().map(|it| it.1)));
        let output_len = arrivals.iter().map(Span::bytes).fold(0, usize::saturating_add);
        let (ending, writes) = match fold {
            Some((fold, result)) => (Ending::Fold(fold), vec![result]),
            None => (Ending::Store, arrivals),
        };
        let request = Request::prepare(heading, [reads, writes], ending)?;
        let input = request.pack();
        request.heading.start(wire::Request::Collective { call, route, input, output_len })?;
        Ok(request)
    }

    fn describe(&self, heading: &Heading) -> wire::Call {
        let [sends, receives] = [&self.sends, &self.receives].map(|parts| {
            parts.iter().map(|(peer, span)| (*peer, span.items().for_checker())).collect()
        });
        let terms =
            self.terms.iter().map(|(name, value)| ((*name).to_owned(), value.clone())).collect();
        let is_root = self.root.is_some_and(|root| root.is_here || root.peer.is_none());
        wire::Call { terms, is_root, sends, receives, ..heading.call() }
    }

    /// A rank whose own parts differ in size is about to be told so, whatever its peers' route.
    fn is_even(&self) -> bool {
        let mut sizes = self.sends.iter().chain(&self.receives).map(|part| part.1.bytes());
        !self.comm.is_inter() && sizes.next().is_none_or(|first| sizes.all(|it| it == first))
    }
}
