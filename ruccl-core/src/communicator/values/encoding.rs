//! A value as bytes: its CBOR, and then a digest of its leaves.
//!
//! Reading can change a value. CBOR has one null, and a type's `Deserialize` need not undo its `Serialize`.
//! So the sender reads its own bytes back, and refuses a value whose leaves differ. The receiver checks
//! the digest too, since its type may share only a name with the sender's.

use std::any::type_name;
use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::leaves::{self, TOO_DEEP, WalkError};
use crate::{Error, ErrorKind, Result};

pub(super) fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, problem)
}

fn cannot<T>(action: &str, cause: impl Display) -> Error {
    invalid(format!("cannot {action} a value of type {}: {cause}", type_name::<T>()))
}

/// Serializes `value`, or fails if deserializing the bytes would give another value.
pub(super) fn serialize<T: Serialize + DeserializeOwned>(value: &T) -> Result<Vec<u8>> {
    // This comes first because it limits the depth, which ciborium does only when it reads.
    let sent = digest(value)?;
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| match error {
        ciborium::ser::Error::Value(cause) => cannot::<T>("serialize", cause),
        ciborium::ser::Error::Io(cause) => cannot::<T>("serialize", cause),
    })?;
    let copy: T = read(&bytes)?;
    if digest(&copy)? != sent {
        let change = describe_change(value, &copy).unwrap_or_else(|error| error.to_string());
        return Err(cannot::<T>("send", change));
    }
    bytes.extend(sent);
    Ok(bytes)
}

/// Reads back the value that [`serialize`] was given.
pub(super) fn deserialize<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let differs = || cannot::<T>("deserialize", "what this rank reads is not what was sent");
    let (cbor, sent) = bytes.split_last_chunk().ok_or_else(differs)?;
    let value = read(cbor)?;
    if digest(&value)? == *sent { Ok(value) } else { Err(differs()) }
}

fn read<T: DeserializeOwned>(cbor: &[u8]) -> Result<T> {
    ciborium::from_reader(cbor).map_err(|error| {
        let cause = match &error {
            ciborium::de::Error::Semantic(_, cause) => cause,
            ciborium::de::Error::RecursionLimitExceeded => TOO_DEEP,
            _ => "it reads something other than what it wrote",
        };
        cannot::<T>("deserialize", cause)
    })
}

/// The sum of the leaves' hashes. Their order must not count, since equal hash maps and sets differ in it.
fn digest<T: Serialize>(value: &T) -> Result<[u8; 8]> {
    let mut sum = 0u64;
    leaves::walk(value, &mut |leaf| sum = sum.wrapping_add(leaf.hash))
        .map_err(|cause| cannot::<T>("serialize", cause))?;
    Ok(sum.to_le_bytes())
}

/// Names the first leaf that only `sent` has, and the first that only `copy` has.
fn describe_change<T: Serialize>(sent: &T, copy: &T) -> Result<String, WalkError> {
    let first_missing = |from: &T, of: &T| {
        let (mut counts, mut missing) = (BTreeMap::<u64, usize>::new(), None);
        leaves::walk(from, &mut |leaf| *counts.entry(leaf.hash).or_default() += 1)?;
        leaves::walk(of, &mut |leaf| match counts.get_mut(&leaf.hash) {
            Some(count @ 1..) => *count -= 1,
            _ => _ = missing.get_or_insert_with(|| leaf.to_string()),
        })?;
        Ok(missing)
    };
    Ok(match (first_missing(copy, sent)?, first_missing(sent, copy)?) {
        (Some(lost), Some(gained)) => format!("`{lost}` would arrive as `{gained}`"),
        (Some(lost), None) => format!("it would arrive without `{lost}`"),
        (None, Some(gained)) => format!("it would arrive with `{gained}` added"),
        (None, None) => "it serializes differently each time".into(),
    })
}
