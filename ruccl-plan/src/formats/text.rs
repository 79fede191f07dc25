//! From the bytes of a file to its text.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::read::MultiGzDecoder;

use super::{FormatError, Result};
use crate::limits::{MAX_FILE_BYTES, MAX_GZIP_RATIO, MAX_SMALL_GZIP_BYTES, within};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
pub(super) const UTF8_MARK: &[u8] = &[0xef, 0xbb, 0xbf];

/// How some files start that are not text.
const OTHER_KINDS: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a zip archive; unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (b"\xfd7zXZ", "compressed with xz; unpack it first"),
    (b"\x93NUMPY", "a NumPy array, not a plan; TACCL writes the algorithm itself as .sccl.json"),
    (b"\x89PNG", "a PNG picture, not a plan or a topology"),
    (b"%PDF-", "a PDF document, not a plan or a topology"),
];

/// Undoes gzip and UTF-16, and drops a byte-order mark.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    within("bytes in its file", bytes.len(), MAX_FILE_BYTES)?;
    if let Some((_, kind)) = OTHER_KINDS.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        return Err(FormatError::unsupported(format!("this is {kind}")));
    }
    if !bytes.starts_with(GZIP_MAGIC) {
        return decode_characters(bytes);
    }
    let inflated = inflate(bytes)?;
    if let Cow::Owned(text) = decode_characters(&inflated)? {
        return Ok(text.into());
    }
    // It is UTF-8 already, so the buffer can be kept.
    let mut text = String::from_utf8(inflated).unwrap_or_default();
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text.into())
}

/// Drops a Markdown code fence around the whole text. The lines keep their numbers.
pub(super) fn unfence(text: Cow<'_, str>) -> Cow<'_, str> {
    let fenced = text.trim_end().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    let inside = fenced.and_then(|rest| rest.get(rest.find('\n')?..)).map(str::to_owned);
    inside.map_or(text, Cow::Owned)
}

fn inflate(bytes: &[u8]) -> Result<Vec<u8>> {
    let damaged = |error| FormatError::malformed(format!("the gzip data is damaged: {error}"));
    // Measured first, so that a small file cannot cause a large allocation and then be refused.
    let limit =
        bytes.len().saturating_mul(MAX_GZIP_RATIO).clamp(MAX_SMALL_GZIP_BYTES, MAX_FILE_BYTES);
    let mut measured = MultiGzDecoder::new(bytes).take(limit as u64 + 1);
    let len = io::copy(&mut measured, &mut io::sink()).map_err(damaged)? as usize;
    let mut inflated =
        Vec::with_capacity(within("or more bytes in its file, once inflated", len, limit)?);
    MultiGzDecoder::new(bytes).read_to_end(&mut inflated).map_err(damaged)?;
    Ok(inflated)
}

fn decode_characters(bytes: &[u8]) -> Result<Cow<'_, str>> {
    // Every format starts with an ASCII character, so a zero byte shows UTF-16 without a mark.
    match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes),
        [1..=127, 0, ..] => from_utf16(bytes, u16::from_le_bytes),
        [0, 1..=127, ..] => from_utf16(bytes, u16::from_be_bytes),
        _ => from_utf8(bytes.strip_prefix(UTF8_MARK).unwrap_or(bytes)),
    }
}

fn from_utf8(bytes: &[u8]) -> Result<Cow<'_, str>> {
    str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
        let (good, bad) = bytes.split_at(error.valid_up_to());
        FormatError::malformed(format!(
            "byte {:#04x} is not UTF-8; save the file as UTF-8 or UTF-16",
            bad[0]
        ))
        .at(&String::from_utf8_lossy(good), good.len())
    })
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>> {
    let (pairs, odd_byte) = bytes.as_chunks::<2>();
    let mut text = String::with_capacity(pairs.len());
    let broken = |text: &str| {
        FormatError::malformed("the UTF-16 text breaks off within a character").at(text, text.len())
    };
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| broken(&text))?);
    }
    if odd_byte.is_empty() { Ok(text.into()) } else { Err(broken(&text)) }
}
