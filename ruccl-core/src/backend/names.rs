//! A call's label, and the name of its group.

use std::fmt;
use std::sync::Arc;

use super::{Description, Header, Mistake, Original};

/// A call's label, group name and description, which ranks compare. Cloning allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names(Option<Arc<Parts>>);

#[derive(Clone, Debug, Default)]
struct Parts {
    label: Option<Arc<str>>,
    group: Option<Arc<str>>,
    description: Option<Arc<Description>>,
    original: Option<Arc<dyn Original>>,
}

/// Names that have an original are never equal, since only `Original::meet` can compare two.
impl PartialEq for Parts {
    fn eq(&self, other: &Self) -> bool {
        let address = |it: &Self| it.original.as_ref().map(|it| Arc::as_ptr(it).addr());
        (&self.label, &self.group, &self.description, address(self))
            == (&other.label, &other.group, &other.description, address(other))
    }
}

impl Eq for Parts {}

impl Names {
    fn new(label: Option<Arc<str>>, group: Option<Arc<str>>) -> Self {
        let has_any = label.is_some() || group.is_some();
        Self(has_any.then(|| Arc::new(Parts { label, group, ..Parts::default() })))
    }

    pub(crate) fn of_label(label: &dyn fmt::Display) -> Self {
        Self::new(Some(text_of(label)), None)
    }

    pub(crate) fn of_group(name: &dyn fmt::Display) -> Self {
        Self::new(None, Some(text_of(name)))
    }

    pub(crate) fn of_description(description: Description) -> Self {
        Self(Some(Arc::new(Parts { description: Some(Arc::new(description)), ..Parts::default() })))
    }

    #[inline]
    pub(crate) fn description(&self) -> Option<&Description> {
        self.0.as_ref()?.description.as_deref()
    }

    /// The terms of the call's description, if it has one.
    #[inline]
    pub(super) fn terms(&self) -> &[(&'static str, String)] {
        self.description().map_or(&[], |description| &description.terms)
    }

    /// The header of a send, which a back end gives to probes as [`Outcome::header`](super::Outcome::header).
    #[inline]
    pub fn header(&self) -> Option<&Header> {
        self.description()?.header.as_ref()
    }

    pub(crate) fn without_label(&self) -> Self {
        Self::new(None, self.parts().group)
    }

    fn parts(&self) -> Parts {
        self.0.as_deref().cloned().unwrap_or_default()
    }

    /// Returns the names for a call that was translated from `original`. A back end must check such
    /// a call with [`agree`](super::agree) or [`Message::check_pair`], and must not take a fast
    /// path.
    #[doc(hidden)]
    pub fn of_original(original: Arc<dyn Original>, label: Option<&str>) -> Self {
        let (label, original) = (label.map(Arc::from), Some(original));
        Self(Some(Arc::new(Parts { label, original, ..Parts::default() })))
    }

    /// The call that this one was translated from, if any.
    #[doc(hidden)]
    #[inline]
    pub fn original(&self) -> Option<&dyn Original> {
        self.0.as_ref()?.original.as_deref()
    }

    /// Returns the advice for `mistake`. That is ruccl's `own` text, unless the call was translated
    /// from another interface.
    #[doc(hidden)]
    pub fn advice(&self, mistake: Mistake, own: &'static str) -> Option<&'static str> {
        self.original().map_or(Some(own), |original| original.advice(mistake))
    }

    /// The label from [`with_label`](crate::Communicator::with_label). A call without a label
    /// matches only calls without one.
    #[inline]
    pub fn label(&self) -> Option<&str> {
        self.0.as_ref()?.label.as_deref()
    }

    /// The group name from [`with_name`](crate::Communicator::with_name). A call without a name
    /// matches any.
    #[inline]
    pub fn group(&self) -> Option<&str> {
        self.0.as_ref()?.group.as_deref()
    }

    /// Whether there is no label, name of a group, description or original.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// A copy of these names, in which each missing one is taken from `inner`.
    #[inline]
    pub(crate) fn or(self, inner: &Self) -> Self {
        if self.is_empty() {
            return inner.clone();
        }
        let (Parts { label, group, description, original }, inner) = (self.parts(), inner.parts());
        let (label, group) = (label.or(inner.label), group.or(inner.group));
        let description = description.or(inner.description);
        Self(Some(Arc::new(Parts { label, group, description, original })))
    }
}

/// Unlike `to_string`, this does not panic if `value` fails half-way.
fn text_of(value: &dyn fmt::Display) -> Arc<str> {
    let mut text = String::new();
    let _ = fmt::write(&mut text, format_args!("{value}"));
    text.into()
}
