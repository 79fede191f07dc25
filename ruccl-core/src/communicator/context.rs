//! The label, group name and enclosing method that a handle attaches to its calls.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::ElementType;
use crate::backend::{Description, Form, Message, Names, Site};

/// A handle's label, the name of its group, and the method that its calls are phases of.
#[derive(Clone, Debug, Default)]
pub(super) struct Context {
    pub(super) names: Names,
    method: Option<Arc<Method>>,
}

/// One use of a method that is made of several calls.
#[derive(Debug)]
struct Method {
    name: &'static str,
    site: Site,
    /// The type of the user's elements, for reports.
    element: Option<&'static ElementType>,
    /// How many collectives have been made for it.
    phases: AtomicU16,
}

impl Context {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.names.is_empty() && self.method.is_none()
    }

    pub(super) fn with_label(&self, label: &dyn Display) -> Self {
        Self { names: Names::of_label(label).or(&self.names), method: self.method.clone() }
    }

    pub(super) fn with_name(&self, name: &dyn Display) -> Self {
        Self { names: Names::of_group(name).or(&self.names), method: self.method.clone() }
    }

    pub(super) fn with_description(&self, description: Description) -> Self {
        let names = Names::of_description(description).or(&self.names);
        Self { names, method: self.method.clone() }
    }

    /// Returns the context for the survivors of a `shrink`, who keep the group's name.
    pub(super) fn only_name(&self) -> Self {
        Self { names: self.names.without_label(), method: None }
    }

    /// Returns the context for one use of the method `name`. If methods nest, the outermost is
    /// kept.
    pub(super) fn in_method(
        &self,
        name: &'static str,
        site: Site,
        element: Option<&'static ElementType>,
    ) -> Self {
        let new = || Arc::new(Method { name, site, element, phases: AtomicU16::new(0) });
        Self { names: self.names.clone(), method: Some(self.method.clone().unwrap_or_else(new)) }
    }

    /// Gives a collective its names, and makes it the next phase of the method.
    pub(super) fn stamp(&self, form: &mut Form<'_>) {
        form.names = std::mem::take(&mut form.names).or(&self.names);
        if let Some(method) = &self.method {
            let phase = method.phases.fetch_update(Relaxed, Relaxed, |it| it.checked_add(1));
            (form.method, form.site) = (method.name, method.site);
            (form.phase, form.shown_element) = (Some(phase.unwrap_or(u16::MAX)), method.element);
        }
    }

    /// Gives a message its names, and the line of the method.
    #[inline]
    pub(super) fn stamp_message(&self, message: &mut Message) {
        if !self.is_empty() {
            message.names = std::mem::take(&mut message.names).or(&self.names);
            message.site = self.method.as_ref().map_or(message.site, |method| method.site);
            message.claimed = message.claimed.or_else(|| self.names.description()?.claim);
        }
    }
}
