//! The sizes that become rows.

use std::iter::successors;

use super::pattern::Work;
use crate::exit::Failure;

/// The most memory in the buffers of all ranks together.
const MAX_GIB: u128 = 64;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// The first size, in bytes of a rank's larger buffer. K, M and G are powers of 1,024.
    #[arg(long, value_name = "SIZE", default_value = "8", value_parser = parse)]
    min_bytes: usize,
    /// The last size.
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = parse)]
    max_bytes: usize,
    /// What each size is multiplied by to give the next.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..))]
    factor: u16,
}

impl Args {
    /// `work` at each size, rounded down to whole elements in every share.
    pub(super) fn rows(&self, work: Work) -> Result<Vec<Work>, Failure> {
        let Self { min_bytes, max_bytes, factor } = *self;
        if min_bytes > max_bytes {
            let problem = format!("--min-bytes {min_bytes} is above --max-bytes {max_bytes}");
            return Err(Failure::trouble(problem));
        }
        let unit = Work { len: 1, ..work }.bytes();
        let rows: Vec<Work> = successors(Some(min_bytes), |size| size.checked_mul(factor.into()))
            .take_while(|&size| size <= max_bytes)
            .filter(|&size| size >= unit)
            .map(|size| Work { len: size / unit, ..work })
            .collect();
        let gib = rows.last().map(|last| last.total_bytes().div_ceil(1 << 30));
        match gib {
            Some(..=MAX_GIB) => Ok(rows),
            Some(gib) => Err(Failure::trouble(format!(
                "the buffers would take {gib} GiB, and the limit is {MAX_GIB}; lower --max-bytes"
            ))),
            None => Err(Failure::trouble(format!(
                "{} of {} on {} ranks needs at least {unit} bytes; raise --max-bytes",
                work.collective, work.element, work.ranks
            ))),
        }
    }
}

pub(crate) fn parse(text: &str) -> Result<usize, String> {
    let (digits, suffix) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit = match suffix.to_ascii_uppercase().as_str() {
        "" | "B" => Some(1),
        "K" | "KIB" => Some(1 << 10),
        "M" | "MIB" => Some(1 << 20),
        "G" | "GIB" => Some(1 << 30),
        _ => None,
    };
    let bytes = unit.and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit));
    bytes.filter(|&bytes| bytes > 0).ok_or_else(|| "expected a size such as 8, 4K or 64M".into())
}
