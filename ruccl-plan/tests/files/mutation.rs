//! Damaged files cause no panic, and those that are still accepted are still right.

use std::ops::Range;

use ruccl_plan::formats::Format;

use crate::{SAMPLES, oracle, read};

/// The runs of letters, digits and minus signs.
fn words(text: &str) -> Vec<Range<usize>> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let words = text.split(|c| !is_in_word(c)).filter(|word| !word.is_empty());
    words
        .map(|word| word.as_ptr().addr() - text.as_ptr().addr()..)
        .map(|from| {
            from.start
                ..text[from.clone()]
                    .find(|c| !is_in_word(c))
                    .map_or(text.len(), |len| from.start + len)
        })
        .collect()
}

fn replacements(word: &str) -> Vec<String> {
    let families: [&[&str]; 4] = [
        &["i", "o", "s", "r", "rcs", "rrc", "rrs", "rrcs", "cpy", "re", "nop"],
        &["input", "output", "scratch"],
        &[
            "signal",
            "wait",
            "rlxsignal",
            "rlxwait",
            "put",
            "get",
            "rres",
            "rre",
            "ppkt",
            "upkt",
            "barrier",
            "flush",
        ],
        &["true", "false", "null"],
    ];
    match word.parse::<i128>() {
        Ok(number) => [number - 1, number + 1, 1 << 31, i64::MAX.into(), u64::MAX.into()]
            .map(|it| it.to_string())
            .into(),
        Err(_) => families
            .iter()
            .filter(|it| it.contains(&word))
            .flat_map(|it| it.iter())
            .map(|it| it.to_string())
            .collect(),
    }
}

#[test]
fn changing_any_value_gives_an_error_or_a_right_plan() {
    for (format, text) in SAMPLES {
        let (mut accepted, mut wrong) = (0, 0);
        for word in words(text) {
            for replacement in replacements(&text[word.clone()]) {
                let mut mutant = text.to_owned();
                mutant.replace_range(word.clone(), &replacement);
                match read(&mutant) {
                    Err(error) => wrong += usize::from(error.kind().is_wrong_plan()),
                    Ok(report) => {
                        accepted += 1;
                        oracle::check_plan(report.plan().unwrap());
                        if format == Format::MscclXml {
                            oracle::check_xml(&mutant, report.plan().unwrap());
                        }
                    }
                }
            }
        }
        assert!(accepted > 5 && wrong > 50, "{format}: {accepted} accepted, {wrong} wrong");
    }
}

#[test]
fn a_file_cut_short_anywhere_is_refused() {
    for (format, text) in SAMPLES {
        for len in 0..text.trim_end().len() {
            assert!(
                read(&text[..len]).is_err_and(|error| !error.kind().is_wrong_plan()),
                "{format}, {len}"
            );
        }
    }
}

#[test]
fn random_damage_gives_an_error_or_a_right_plan() {
    let mut random = fastrand::Rng::with_seed(1);
    for (_, text) in SAMPLES {
        for _ in 0..1500 {
            let mut bytes = text.as_bytes().to_vec();
            let (at, from) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            let piece = bytes[from..].iter().copied().take(random.usize(..200)).collect::<Vec<_>>();
            match random.u8(..3) {
                0 => bytes[at] = random.u8(..),
                1 => _ = bytes.splice(at..at, piece),
                _ => _ = bytes.drain(from..from + piece.len()),
            }
            read(bytes).iter().flat_map(|report| report.plan()).for_each(oracle::check_plan);
        }
    }
}
