//! A first pass over JSON: limits that serde_json does not set, and comments that it does not read.

use std::borrow::Cow;

use super::{FormatError, Result};
use crate::limits::{MAX_ELEMENTS, MAX_NESTING, MAX_VALUES, within};

/// Whether `text` starts as JSON does, with an object or a comment.
pub(super) fn is_json(text: &str) -> bool {
    ["{", "//", "/*"].iter().any(|start| text.trim_start().starts_with(start))
}

/// Checks the nesting and the number of objects, arrays and values. `//` and `/* */` comments become
/// spaces, so that lines and columns stay as they were. Text that is not JSON is passed through.
pub(super) fn prepare(mut text: Cow<'_, str>) -> Result<Cow<'_, str>> {
    if !is_json(&text) {
        return Ok(text);
    }
    let (mut offset, mut depth, mut elements, mut commas) = (0, 0usize, 0, 0);
    let mut comments = Vec::new();
    while let Some(rest) = text.as_bytes().get(offset..).filter(|rest| !rest.is_empty()) {
        let too_large = |error| FormatError::from(error).at(&text, offset);
        let mut len = 1;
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
                comments.push(offset..offset + len);
            }
            _ => {}
        }
        offset += len;
    }
    for comment in comments {
        let blank = |byte| if byte == b'\n' { '\n' } else { ' ' };
        let blanks: String = text[comment.clone()].bytes().map(blank).collect();
        text.to_mut().replace_range(comment, &blanks);
    }
    Ok(text)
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
