//! Reading enums from the names that they print.

use std::fmt::Display;

use crate::{Error, ErrorKind, Result};

/// Finds the candidate that prints as `text`, or lists them all.
pub(crate) fn parse<T: Copy + Display>(what: &str, text: &str, candidates: &[T]) -> Result<T> {
    let names: Vec<String> = candidates.iter().map(T::to_string).collect();
    match names.iter().position(|name| name == text) {
        Some(index) => Ok(candidates[index]),
        None => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("unknown {what} {text:?}; choose from {}", names.join(", ")),
        )),
    }
}
