//! A first pass over JSON: limits that serde_json does not set, and forms that it does not read.

use std::borrow::Cow;

use super::{FormatError, Result};
use crate::limits::{MAX_ELEMENTS, MAX_NESTING, MAX_VALUES, within};

/// Whether `text` starts as JSON does, with an object or a comment.
pub(super) fn is_json(text: &str) -> bool {
    ["{", "//", "/*"].iter().any(|start| text.trim_start().starts_with(start))
}

/// Checks the nesting and the number of objects, arrays and values. `//` and `/* */` comments become
/// spaces, and a whole number such as `2.0` becomes `2` and spaces, so that lines and columns stay as
/// they were. Text that is not JSON is passed through.
pub(super) fn prepare(mut text: Cow<'_, str>) -> Result<Cow<'_, str>> {
    if !is_json(&text) {
        return Ok(text);
    }
    let (mut offset, mut depth, mut elements, mut commas) = (0, 0usize, 0, 0);
    while let Some(rest) = text.as_bytes().get(offset..).filter(|rest| !rest.is_empty()) {
        let too_large = |error| FormatError::from(error).at(&text, offset);
        let (mut len, mut replacement) = (1, None);
        match rest {
            [b'"', inside @ ..] => len += string_len(inside),
            [b'{' | b'[', ..] => {
                depth = within("levels of nesting", depth + 1, MAX_NESTING).map_err(too_large)?;
                elements =
                    within("objects and arrays", elements + 1, MAX_ELEMENTS).map_err(too_large)?;
            }
            [b',', ..] => commas = within("values", commas + 1, MAX_VALUES).map_err(too_large)?,
            [b'}' | b']', ..] => depth = depth.saturating_sub(1),
            [b'/', kind @ (b'/' | b'*'), ..] => {
                let inside = &text[offset + 2..];
                len = match kind {
                    b'/' => 2 + inside.find('\n').unwrap_or(inside.len()),
                    _ => {
                        4 + inside.find("*/").ok_or_else(|| {
                            FormatError::malformed("this comment never ends").at(&text, offset)
                        })?
                    }
                };
                let blank = |&byte| if byte == b'\n' { '\n' } else { ' ' };
                replacement = Some(rest[..len].iter().map(blank).collect());
            }
            [b'0'..=b'9' | b'-', ..] => {
                let is_in_number = |byte: &&u8| b"0123456789.eE+-".contains(byte);
                len = rest.iter().take_while(is_in_number).count();
                replacement = as_integer(&text[offset..offset + len]);
            }
            _ => {}
        }
        if let Some(replacement) = replacement {
            text.to_mut().replace_range(offset..offset + len, &replacement);
        }
        offset += len;
    }
    Ok(text)
}

/// A float that is a whole number, spelt as an integer of the same width, if that fits.
fn as_integer(number: &str) -> Option<String> {
    /// Up to here a float holds every whole number exactly.
    const MAX_EXACT: f64 = (1u64 << 53) as f64;
    let value: f64 =
        serde_json::from_str(number.contains(['.', 'e', 'E']).then_some(number)?).ok()?;
    let is_whole = value.fract() == 0.0 && (0.0..MAX_EXACT).contains(&value);
    let digits = is_whole.then(|| (value as u64).to_string())?;
    let padding = " ".repeat(number.len().checked_sub(digits.len())?);
    Some(digits + &padding)
}

/// The length of a string that has been opened, with its closing quote.
fn string_len(inside: &[u8]) -> usize {
    let mut len = 0;
    while let Some(&byte) = inside.get(len) {
        len += if byte == b'\\' { 2 } else { 1 };
        if byte == b'"' {
            break;
        }
    }
    len
}
