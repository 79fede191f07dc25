//! A span for each call and message, with the `tracing` feature.

use tracing::field::{Empty, display};

use crate::Result;
use crate::backend::{Backend, Brief, Call, Message, RankList};

/// A call's span, which is open from its start until it has been waited for.
pub(super) struct Span(tracing::Span);

impl Default for Span {
    fn default() -> Self {
        Self(tracing::Span::none())
    }
}

impl Span {
    /// Whether a subscriber may want spans.
    #[inline]
    pub(super) fn is_wanted() -> bool {
        tracing::Level::DEBUG <= tracing::level_filters::LevelFilter::current()
    }

    #[inline]
    pub(super) fn of_call(backend: &dyn Backend, call: &Call<'_>) -> Self {
        Self::new(backend, |span| {
            span.record("bytes", call.input.len().max(call.output.len()) * call.element.size());
            span.record("phase", call.form.phase);
            call.into()
        })
    }

    #[inline]
    pub(super) fn of_message(backend: &dyn Backend, message: &Message) -> Self {
        Self::new(backend, |span| {
            span.record("bytes", message.region.len() * message.element.size());
            span.record("peer", message.peer.and_then(|peer| backend.members().get(peer)));
            span.record("tag", (!message.any_tag).then_some(message.tag));
            message.into()
        })
    }

    /// Opens a span. `describe` runs only if a subscriber wants the span.
    #[inline]
    fn new(backend: &dyn Backend, describe: impl FnOnce(&tracing::Span) -> Brief) -> Self {
        let span = open(backend);
        if !span.is_disabled() {
            record(&span, backend, &describe(&span));
        }
        Self(span)
    }

    /// Enters the span while `wait` runs, and records its error.
    #[inline]
    pub(super) fn around<T>(self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.in_scope(wait).inspect_err(|error| {
            self.0.record("error", display(error));
        })
    }
}

#[inline]
fn open(backend: &dyn Backend) -> tracing::Span {
    tracing::debug_span!(
        target: "ruccl",
        "call",
        rank = backend.members()[backend.rank()],
        method = Empty,
        group = Empty,
        label = Empty,
        bytes = Empty,
        peer = Empty,
        tag = Empty,
        phase = Empty,
        site = Empty,
        error = Empty,
    )
}

fn record(span: &tracing::Span, backend: &dyn Backend, brief: &Brief) {
    let names = &brief.names;
    span.record("method", brief.method);
    match names.group() {
        Some(name) => span.record("group", name),
        None => span.record("group", display(RankList(backend.members()))),
    };
    span.record("label", names.label());
    span.record("site", format_args!("{}:{}", brief.site.file(), brief.site.line()));
}
