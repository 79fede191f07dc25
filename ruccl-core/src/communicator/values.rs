//! Calls on any value that serde can write and read.

mod encoding;
mod leaves;

use std::any::type_name;
use std::panic::Location;
use std::sync::Arc;

use encoding::{deserialize, invalid, serialize};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::dispatch::Link;
use super::phases::Phases;
use super::unsized_forms::{self, Fresh};
use crate::backend::{Backend, Named, Summary};
use crate::{CpuDevice, Result};

fn deserialize_each<T: Serialize + DeserializeOwned>(all: Vec<Vec<u8>>) -> Result<Vec<T>> {
    all.into_iter().map(|bytes| deserialize(&bytes)).collect()
}

/// Returns `bytes` once every rank is known to have its own, for the same type.
fn begin(phases: &mut Phases<'_>, type_name: &str, bytes: Result<Vec<u8>>) -> Result<Vec<u8>> {
    let bytes = phases.all_or_none(bytes)?;
    phases.agree(Summary { element: Some(type_name.into()), ..Summary::default() }, type_name)?;
    Ok(bytes)
}

pub(super) fn broadcast<T: Serialize + DeserializeOwned>(
    phases: Phases<'_>,
    value: Option<&T>,
    root: usize,
) -> Result<T> {
    let phases = &mut phases.with_root(root);
    let bytes = match value {
        _ if phases.rank() != root => Ok(Vec::new()),
        Some(value) => serialize(value),
        None => Err(invalid("the root gave no value".into())),
    };
    let bytes = begin(phases, type_name::<T>(), bytes)?;
    let value = deserialize(&phases.broadcast_vec(&bytes, root)?);
    phases.all_or_none(value)
}

pub(super) fn gather<T: Serialize + DeserializeOwned>(
    phases: Phases<'_>,
    value: &T,
    root: usize,
) -> Result<Option<Vec<T>>> {
    let phases = &mut phases.with_root(root);
    let bytes = begin(phases, type_name::<T>(), serialize(value))?;
    let values = phases.gather_vec(&bytes, root)?.map(deserialize_each).transpose();
    phases.all_or_none(values)
}

pub(super) fn all_gather<T: Serialize + DeserializeOwned>(
    mut phases: Phases<'_>,
    value: &T,
) -> Result<Vec<T>> {
    let bytes = begin(&mut phases, type_name::<T>(), serialize(value))?;
    let values = deserialize_each(phases.all_gather_vec(&bytes)?);
    phases.all_or_none(values)
}

/// A message has no phases in which to compare types. Every back end compares labels, and fails both
/// halves if they differ, so the type goes there.
fn labelled_with_type(backend: &Arc<dyn Backend>, type_name: &str) -> Arc<dyn Backend> {
    let names = backend.without_names().map(|(_, names)| names).unwrap_or_default();
    let label = names.label().map(|label| format!("{label}, ")).unwrap_or_default();
    Named::with_label(backend, &format_args!("{label}a value of type {type_name}"))
}

#[track_caller]
pub(super) fn send<T: Serialize + DeserializeOwned>(
    backend: &Arc<dyn Backend>,
    value: &T,
    peer: usize,
    tag: u32,
) -> Result<()> {
    let (backend, bytes) = (labelled_with_type(backend, type_name::<T>()), Fresh(serialize(value)));
    let link = Link { backend: &*backend, device: &CpuDevice {} };
    link.exchange([link.send(&bytes, peer, tag).map(|it| it.of_method("send_value"))]).map(drop)
}

#[track_caller]
pub(super) fn recv<T: Serialize + DeserializeOwned>(
    backend: &Arc<dyn Backend>,
    peer: usize,
    tag: u32,
) -> Result<T> {
    let (site, rank) = (Location::caller(), backend.members()[backend.rank()]);
    let backend = labelled_with_type(backend, type_name::<T>());
    let link = Link { backend: &*backend, device: &CpuDevice {} };
    let (_, bytes) = unsized_forms::recv(link, Some("recv_value"), Some(peer), tag)?;
    deserialize(&bytes).map_err(|error| {
        let call = format!("rank {rank}, recv_value at {}:{}", site.file(), site.line());
        error.context(call).with_ranks([rank])
    })
}
