//! Reading JSON whose unknown keys are allowed, but may be misspellings.

use serde::Deserialize;
use serde_ignored::Path;

use super::{FormatError, Result};

/// The most misspelt keys that are pointed out.
const MAX_WARNINGS: usize = 8;
/// No known key is nearly this long, and comparing takes time.
const MAX_KEY_BYTES: usize = 64;

/// Parses `text`, and warns of each key that is passed over but resembles one of `known`.
pub(super) fn parse<'a, T: Deserialize<'a>>(
    text: &'a str,
    known: &[&str],
    warnings: &mut Vec<String>,
) -> Result<T> {
    let (mut last_seen, mut found) = (String::new(), Vec::new());
    let note = |path: Path<'_>| {
        let Path::Map { key, .. } = path else { return };
        // An extension's key is often repeated in every element of a long list.
        if key == last_seen || found.len() == MAX_WARNINGS {
            return;
        }
        let warning = resembled(&key, known)
            .map(|meant| format!("the key {key:?} is ignored; did you mean {meant:?}?"));
        found.extend(warning.filter(|warning| !found.contains(warning)));
        last_seen = key;
    };
    let mut reader = serde_json::Deserializer::from_str(text);
    let parsed = serde_ignored::deserialize(&mut reader, note);
    match parsed.and_then(|value| reader.end().map(|()| value)) {
        Ok(value) => {
            warnings.append(&mut found);
            Ok(value)
        }
        // A key that is missing may be one of these.
        Err(error) => Err(found.iter().fold(error.into(), FormatError::noting)),
    }
}

/// The known key that `key` is nearly, but not quite.
pub(super) fn resembled<'k>(key: &str, known: &[&'k str]) -> Option<&'k str> {
    if key.len() > MAX_KEY_BYTES || known.contains(&key) {
        return None;
    }
    let letters = |key: &str| key.replace(['_', '-', ' '], "").to_lowercase();
    let key = letters(key);
    let scored = known.iter().filter_map(|&candidate| {
        let other = letters(candidate);
        // The first measure forgives a few slips anywhere, and the second a different ending.
        let edits = strsim::normalized_damerau_levenshtein(&key, &other);
        (edits >= 0.65 || strsim::jaro_winkler(&key, &other) >= 0.85).then_some((edits, candidate))
    });
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}
