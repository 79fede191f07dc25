//! Starting an exchange as one call of the world.

use std::sync::Arc;

use ruccl_core::backend::{Form, Operation, Shares};
use ruccl_inprocess::{Collective, ElementType, ReduceOp};

use super::{Exchange, Fold};
use crate::Result;
use crate::description::{Data, Description, Heading};
use crate::memory::{Bytes, Span};
use crate::request::{Ending, Request, Status};
use crate::transfer::Transfer;

/// The world's call for an exchange.
#[derive(Clone, Copy)]
pub(crate) enum Route {
    Barrier,
    /// One whose parts all have one size, and are those of this collective.
    Even(Collective),
    /// The same, where the world also folds.
    Folding(Collective, ElementType, ReduceOp),
    /// An uneven all-to-all, which can carry any parts.
    Pairwise,
}

impl Exchange {
    /// Starts it. With a `fold`, what it receives is reduced, and only the result is stored.
    pub(crate) fn start(mut self, route: Route, fold: Option<(Fold, Span)>) -> Result<Request> {
        let heading = Heading::new(self.call, &self.comm, self.to_string());
        // From here on, peers are members of the world's group.
        for parts in [&mut self.sends, &mut self.receives] {
            parts.iter_mut().for_each(|part| part.0 = self.comm.peers()[part.0]);
            parts.sort_by_key(|part| part.0);
        }
        let description = Arc::new(self.describe(heading));
        let (form, element) = self.translate(route, description.form(Operation::Barrier));

        // A standard collective takes one copy of what it sends to all, and gives one of what it folds.
        let backend = &*self.comm.backend;
        let (member, members) = (backend.rank(), backend.members().len());
        let standard = form.collective().filter(|_| form.shares == Shares::Even);
        let [inputs, outputs] = standard.map_or([usize::MAX; 2], |collective| {
            [collective.input_shares(member, members), collective.output_shares(member, members)]
        });
        let [reads, arrivals] = [(self.sends, inputs), (self.receives, outputs)]
            .map(|(parts, most)| Vec::from_iter(parts.into_iter().take(most).map(|part| part.1)));
        let bytes = [Bytes::pack(&reads)?, Bytes::for_all(&arrivals)?];
        let (ending, writes) = match fold {
            Some((fold, result)) => (Ending::Fold(fold), vec![result]),
            None => (Ending::Report(Status::EMPTY), arrivals),
        };
        let request = Request::prepare(description, [&reads, &writes], ending)?;
        Ok(request.with_transfer(Transfer::start(backend, form, element, bytes)))
    }

    fn describe(&self, heading: Heading) -> Description {
        let [sends, receives] = [&self.sends, &self.receives]
            .map(|parts| parts.iter().map(|(peer, span)| (*peer, span.items().clone())).collect());
        let data = Data::Parts { member: self.comm.backend.rank(), sends, receives };
        let has_own_part = self.root.is_some_and(|root| root.is_here || root.peer.is_none());
        let description = Description::new(heading, data).with_root(has_own_part);
        self.terms.iter().fold(description, |it, (aspect, value)| it.with_term(aspect, value))
    }

    /// Makes `form`, which is a barrier's, that of `route`. It returns the type that lengths count too.
    fn translate(&self, route: Route, mut form: Form<'static>) -> (Form<'static>, ElementType) {
        // A rank whose own parts differ in size is about to be told so, whatever its peers' route.
        let mut sizes = self.sends.iter().chain(&self.receives).map(|part| part.1.bytes());
        let is_even =
            !self.comm.is_inter() && sizes.next().is_none_or(|first| sizes.all(|it| it == first));
        match route {
            Route::Barrier => {}
            Route::Even(collective) if is_even => form.operation = collective.into(),
            Route::Folding(collective, element, op) if is_even => {
                form.operation = collective.into();
                return (form.op(op), element);
            }
            _ => {
                let [send, recv] = [&self.sends, &self.receives].map(|parts| {
                    let mut bytes = vec![0; self.comm.backend.members().len()];
                    parts.iter().for_each(|(peer, span)| bytes[*peer] += span.bytes());
                    bytes.into()
                });
                (form.operation, form.shares) =
                    (Collective::AllToAll.into(), Shares::Pairwise { send, recv });
            }
        }
        (form, ElementType::U8)
    }
}
