//! Files beyond the limits are refused before much is allocated.

use ruccl_plan::formats::FormatErrorKind::{Malformed, TooLarge};
use ruccl_plan::formats::{self, ReadOptions};
use ruccl_plan::limits::MAX_FILE_BYTES;

use crate::saved::gzip;
use crate::xml::pair;
use crate::{SAMPLES, edited, refused};

#[test]
fn deep_nesting_is_refused() {
    refused(
        format!("{{\"gpus\": {}", "[".repeat(100_000)),
        TooLarge,
        "65 levels of nesting; the limit is 64",
    );
    refused(format!("<algo>{}", "<a>".repeat(100_000)), TooLarge, "65 levels of nesting");
}

#[test]
fn entities_are_never_expanded() {
    let declared = "<!DOCTYPE algo [<!ENTITY a \"aaaa\"><!ENTITY b \"&a;&a;&a;\">]>";
    refused(format!("{declared}<algo name=\"&b;\"/>"), Malformed, "entity");
}

#[test]
fn a_long_file_is_refused_unread_and_a_gzip_bomb_uninflated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_FILE_BYTES as u64 + 1).unwrap();
    assert_eq!(
        formats::read_file(file.path(), &ReadOptions::default()).unwrap_err().kind(),
        TooLarge
    );
    refused(
        gzip(&[b' '; 1 << 20]).repeat((MAX_FILE_BYTES >> 20) + 1),
        TooLarge,
        "bytes in its file",
    );
}

#[test]
fn absurd_counts_are_refused() {
    let [xml, _, mscclpp, ruccl] = SAMPLES.map(|sample| sample.1);
    let huge = "1000000000000";
    for (text, old, what) in [
        (xml, "ngpus=\"", "ranks"),
        (xml, "nchunksperloop=\"", "chunks"),
        (xml, "s_chunks=\"", "chunks"),
        (mscclpp, "\"scratch_chunks\": ", "chunks"),
        (mscclpp, "\"tbg_size\": ", "slices"),
        (ruccl, "\"ranks\": ", "ranks"),
        (ruccl, "\"scratch_chunks\": ", "chunks"),
        (mscclpp, "\"num_chunks\": ", "operations"),
        (ruccl, "\"count\":", "accesses"),
    ] {
        refused(edited(text, old, &format!("{old}{huge}")), TooLarge, what);
    }
    let copies = vec!["cpy i 0 s 0 1000000"; 20].join(";");
    refused(pair("custom", 1_000_000, true, &[&copies]), TooLarge, "chunk accesses");
}
