//! Calls on any value that serde can write and read.

mod encoding;
mod leaves;

use std::any::type_name;
use std::panic::Location;

use encoding::{deserialize, invalid, serialize};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fresh::Fresh;
use super::phases::Phases;
use super::unsized_forms;
use crate::backend::Summary;
use crate::{Comm, CpuDevice, InProcessDevice, Result};

fn deserialize_each<T: Serialize + DeserializeOwned>(all: Vec<Vec<u8>>) -> Result<Vec<T>> {
    all.into_iter().map(|bytes| deserialize(&bytes)).collect()
}

/// Returns `bytes`, once every rank has confirmed that it serialized its value and has the same
/// type.
fn begin(phases: &Phases<'_>, type_name: &str, bytes: Result<Vec<u8>>) -> Result<Vec<u8>> {
    let bytes = phases.all_or_none(bytes)?;
    phases.agree(Summary::default().with("element type", type_name), type_name)?;
    Ok(bytes)
}

pub(super) fn broadcast<T: Serialize + DeserializeOwned>(
    phases: Phases<'_>,
    value: Option<&T>,
    root: usize,
) -> Result<T> {
    let phases = &phases.with_root(root);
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
    let phases = &phases.with_root(root);
    let bytes = begin(phases, type_name::<T>(), serialize(value))?;
    let values = phases.gather_vec(&bytes, root)?.map(deserialize_each).transpose();
    phases.all_or_none(values)
}

pub(super) fn all_gather<T: Serialize + DeserializeOwned>(
    phases: Phases<'_>,
    value: &T,
) -> Result<Vec<T>> {
    let bytes = begin(&phases, type_name::<T>(), serialize(value))?;
    let values = deserialize_each(phases.all_gather_vec(&bytes)?);
    phases.all_or_none(values)
}

/// Adds the type's name to the label. A message is a single call, with no earlier phase in which to
/// compare types. Every back end compares labels, and fails the send and the receive if they
/// differ.
fn labelled_with_type<D: InProcessDevice>(comm: &Comm<D>, type_name: &str) -> Comm {
    let label = comm.context.names.label().map(|label| format!("{label}, ")).unwrap_or_default();
    let context = comm.context.with_label(&format_args!("{label}a value of type {type_name}"));
    Comm { context, ..comm.on_device(CpuDevice {}) }
}

#[track_caller]
pub(super) fn send<T: Serialize + DeserializeOwned, D: InProcessDevice>(
    comm: &Comm<D>,
    value: &T,
    peer: usize,
    tag: u32,
) -> Result<()> {
    let (comm, bytes) = (labelled_with_type(comm, type_name::<T>()), Fresh(serialize(value)));
    let link = comm.link();
    link.exchange([link.send(&bytes, peer, tag).map(|it| it.of_method("send_value"))]).map(drop)
}

#[track_caller]
pub(super) fn recv<T: Serialize + DeserializeOwned, D: InProcessDevice>(
    comm: &Comm<D>,
    peer: usize,
    tag: u32,
) -> Result<T> {
    let (site, rank) = (Location::caller(), comm.backend.members()[comm.backend.rank()]);
    let comm = labelled_with_type(comm, type_name::<T>());
    let (_, bytes) = unsized_forms::recv(comm.link(), Some("recv_value"), Some(peer), tag)?;
    deserialize(&bytes).map_err(|error| {
        let call = format!("rank {rank}, recv_value at {}:{}", site.file(), site.line());
        error.context(call).with_ranks([rank])
    })
}
