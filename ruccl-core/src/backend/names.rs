//! What a program has said about a call, and a back end that adds it to every call.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{
    Backend, Backlog, Call, Form, Message, Operation, Original, Outcome, Pending, Site,
    SpawnedThread,
};
use crate::{CollectiveStats, ElementType, Error, Result};

/// The label of a call and the name of its group, which ranks compare. Copying it allocates nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names(Option<Arc<Parts>>);

#[derive(Clone, Debug, Default)]
struct Parts {
    label: Option<Arc<str>>,
    group: Option<Arc<str>>,
    original: Option<Arc<dyn Original>>,
}

/// Only an original can tell whether another agrees with it, so two never count as equal.
impl PartialEq for Parts {
    fn eq(&self, other: &Self) -> bool {
        let address = |it: &Self| it.original.as_ref().map(|it| Arc::as_ptr(it).addr());
        (&self.label, &self.group, address(self)) == (&other.label, &other.group, address(other))
    }
}

impl Eq for Parts {}

impl Names {
    fn new(label: Option<Arc<str>>, group: Option<Arc<str>>) -> Self {
        let has_any = label.is_some() || group.is_some();
        Self(has_any.then(|| Arc::new(Parts { label, group, original: None })))
    }

    pub(crate) fn of_label(label: &dyn fmt::Display) -> Self {
        Self::new(Some(text_of(label)), None)
    }

    fn parts(&self) -> Parts {
        self.0.as_deref().cloned().unwrap_or_default()
    }

    /// For the translation of `original`. A back end must check such a call with [`agree`](super::agree)
    /// or [`Message::check_pair`], and by no shorter way.
    #[doc(hidden)]
    pub fn of_original(original: Arc<dyn Original>, label: Option<&str>) -> Self {
        let (label, original) = (label.map(Arc::from), Some(original));
        Self(Some(Arc::new(Parts { label, group: None, original })))
    }

    /// The call that this one translates, if it does.
    #[doc(hidden)]
    #[inline]
    pub fn original(&self) -> Option<&dyn Original> {
        self.0.as_ref()?.original.as_deref()
    }

    /// What [`with_label`](crate::Communicator::with_label) was given. A call without a label matches
    /// only others without one.
    #[inline]
    pub fn label(&self) -> Option<&str> {
        self.0.as_ref()?.label.as_deref()
    }

    /// What [`with_name`](crate::Communicator::with_name) was given. A call without a name matches any.
    #[inline]
    pub fn group(&self) -> Option<&str> {
        self.0.as_ref()?.group.as_deref()
    }

    /// Whether there is neither.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// These, with whatever they lack taken from `inner`.
    #[inline]
    fn or(self, inner: &Self) -> Self {
        if self.is_empty() {
            return inner.clone();
        }
        let (Parts { label, group, original }, inner) = (self.parts(), inner.parts());
        let (label, group) = (label.or(inner.label), group.or(inner.group));
        Self(Some(Arc::new(Parts { label, group, original })))
    }
}

/// A back end whose calls carry `names`.
pub(crate) struct Named {
    inner: Arc<dyn Backend>,
    names: Names,
}

impl Named {
    pub(crate) fn with_label(
        inner: &Arc<dyn Backend>,
        label: &dyn fmt::Display,
    ) -> Arc<dyn Backend> {
        Self::wrap(inner, Names::of_label(label))
    }

    pub(crate) fn with_name(inner: &Arc<dyn Backend>, name: &dyn fmt::Display) -> Arc<dyn Backend> {
        Self::wrap(inner, Names::new(None, Some(text_of(name))))
    }

    /// Replaces a wrapper that is there, so that relabelling in a loop builds no chain.
    fn wrap(inner: &Arc<dyn Backend>, names: Names) -> Arc<dyn Backend> {
        let (inner, older) =
            inner.without_names().unwrap_or_else(|| (Arc::clone(inner), Names::default()));
        Arc::new(Self { inner, names: names.or(&older) })
    }

    fn around(&self, inner: Arc<dyn Backend>) -> Arc<dyn Backend> {
        Arc::new(Self { inner, names: self.names.clone() })
    }

    #[inline]
    fn name(&self, names: &mut Names) {
        *names = std::mem::take(names).or(&self.names);
    }
}

/// Unlike `to_string`, this does not panic if `value` fails half-way.
fn text_of(value: &dyn fmt::Display) -> Arc<str> {
    let mut text = String::new();
    let _ = fmt::write(&mut text, format_args!("{value}"));
    text.into()
}

impl Backend for Named {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn members(&self) -> &[usize] {
        self.inner.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        let mut call = call.clone();
        self.name(&mut call.form.names);
        // SAFETY: the inner back end has this rank and group, and the regions are unchanged.
        unsafe { self.inner.run(&call) }
    }

    unsafe fn start(&self, mut call: Call<'static>) -> Box<dyn Pending> {
        self.name(&mut call.form.names);
        // SAFETY: the inner back end has this rank and group, and the regions are unchanged.
        unsafe { self.inner.start(call) }
    }

    unsafe fn post(&self, mut message: Message) -> Box<dyn Pending> {
        self.name(&mut message.names);
        // SAFETY: the inner back end has this rank and group, and the region is unchanged.
        unsafe { self.inner.post(message) }
    }

    fn split(
        &self,
        color: Option<usize>,
        key: usize,
        site: Site,
    ) -> Result<Option<Arc<dyn Backend>>> {
        self.split_as(Form { site, ..Form::new("split", Operation::Split) }, color, key)
    }

    fn split_as(
        &self,
        mut form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        self.name(&mut form.names);
        self.inner.split_as(form, color, key)
    }

    fn group(&self, mut form: Form<'static>, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        self.name(&mut form.names);
        self.inner.group(form, ranks)
    }

    fn fork(&self) -> Arc<dyn Backend> {
        self.around(self.inner.fork())
    }

    fn begin_thread(&self, site: Site) -> (Arc<dyn Backend>, Option<Arc<dyn SpawnedThread>>) {
        let (inner, thread) = self.inner.begin_thread(site);
        (self.around(inner), thread)
    }

    fn for_requests(&self) -> Option<Arc<dyn Backend>> {
        self.inner.for_requests()
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.around(self.inner.with_time_limit(limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        self.inner.abort(reason, site);
    }

    /// The survivors are still the group of this name, but their calls are not the labelled ones.
    fn shrink(&self, site: Site) -> Result<Arc<dyn Backend>> {
        let (inner, group) = (self.inner.shrink(site)?, self.names.parts().group);
        Ok(if group.is_some() {
            Arc::new(Self { inner, names: Names::new(None, group) })
        } else {
            inner
        })
    }

    fn device_failed(&self, error: &Error) {
        self.inner.device_failed(error);
    }

    fn has_element(&self, element: ElementType) -> bool {
        self.inner.has_element(element)
    }

    fn has_wildcards(&self) -> bool {
        self.inner.has_wildcards()
    }

    fn try_probe(&self, mut probe: Message) -> Result<Option<Outcome>> {
        self.name(&mut probe.names);
        self.inner.try_probe(probe)
    }

    fn wait_any(&self, pending: &mut [&mut dyn Pending]) -> usize {
        self.inner.wait_any(pending)
    }

    fn backlog(&self) -> Option<Arc<Backlog>> {
        self.inner.backlog()
    }

    fn divergence(&self) -> Option<String> {
        self.inner.divergence()
    }

    fn without_names(&self) -> Option<(Arc<dyn Backend>, Names)> {
        Some((Arc::clone(&self.inner), self.names.clone()))
    }
}

impl fmt::Debug for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)?;
        self.names.group().map_or(Ok(()), |name| write!(f, " named {name:?}"))?;
        self.names.label().map_or(Ok(()), |label| write!(f, " labelled {label:?}"))
    }
}
