//! Files as people save them read the same, and broken ones get a line and a column.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use ruccl_plan::formats::FormatErrorKind::{Malformed, RuntimeLimit, Unsupported};
use ruccl_plan::formats::{self, Format, ReadOptions, Runtime, WriteOptions};
use ruccl_plan::{Collective, algorithms};

use crate::{SAMPLES, edited, plan_of, read, refused};

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_encoding_reads_the_same() {
    for (format, text) in SAMPLES {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let mut forms = Vec::new();
        for text in [text, &marked, &format!("\n\t {text}\n\n")] {
            forms.push(text.as_bytes().to_vec());
            forms.push(text.encode_utf16().flat_map(u16::to_le_bytes).collect());
            forms.push(text.encode_utf16().flat_map(u16::to_be_bytes).collect());
        }
        for bytes in forms.iter().flat_map(|bytes| [gzip(bytes), bytes.clone()]) {
            let report = read(bytes).unwrap();
            assert_eq!((report.format, report.plan().unwrap()), (format, &plan_of(text)));
        }
    }
}

#[test]
fn xml_may_be_commented_reordered_and_extended() {
    let text = SAMPLES[0].1;
    let (header, gpus) = text.trim_end().trim_end_matches("</algo>").split_once('\n').unwrap();
    let reversed: String =
        gpus.split_inclusive("</gpu>").collect::<Vec<_>>().into_iter().rev().collect();
    for form in [
        format!(
            "<?xml version=\"1.0\"?>\n<!DOCTYPE algo>\n<!-- <algo> -->\n{text}<!-- the end -->"
        ),
        format!("{header}{reversed}</algo>"),
        text.replace(" hasdep=\"0\"", "")
            .replace("<step", "<step\n\thasdep = \"0\" note=\"a&lt;b\""),
        text.replace('"', "'").replace("/>", "></step>"),
        text.replace("</tb>", "<!-- x --><notes><step/></notes></tb>"),
    ] {
        assert_eq!(plan_of(form), plan_of(text));
    }
}

#[test]
fn json_may_be_commented_reordered_and_extended() {
    for (_, text) in SAMPLES.into_iter().filter(|sample| sample.0 != Format::MscclXml) {
        let sorted = serde_json::from_str::<serde_json::Value>(text).unwrap().to_string();
        let extended = edited(text, "{", "// [ \" né\n{ /* { */ \"note\": [{}, \"// \\\"\"],");
        assert_eq!(plan_of(sorted), plan_of(text));
        assert_eq!(plan_of(extended), plan_of(text));
    }
}

#[test]
fn a_generators_log_is_pointed_out() {
    for (_, text) in SAMPLES {
        let error = read(format!("{text}  Rank 0 chunk 3 is incorrect\n")).unwrap_err();
        assert_eq!(
            (error.kind(), error.position()),
            (Malformed, Some((text.lines().count() + 1, 3)))
        );
        refused(
            format!("\nSolving...\n{text}"),
            Malformed,
            "line 2, column 1: a plan file starts with",
        );
    }
    let xml = SAMPLES[0].1;
    refused(
        format!("{xml}True\n"),
        Malformed,
        "unexpected text \"True\" outside the <algo> element",
    );
    refused(format!("{xml}{xml}"), Malformed, "<algo> follows the end of the plan");
    refused(edited(xml, "</tb>", "</gpu>"), Malformed, "line 9, column 5");
}

#[test]
fn other_files_are_told_apart_from_plans() {
    refused("", Malformed, "the file is empty");
    refused("<svg/>", Unsupported, "its root is <svg>");
    refused("{\"a\": 1}", Unsupported, "this JSON is not a plan");
    refused(b"<algo\n name=\"caf\xe9\"/>", Malformed, "line 2, column 11: byte 0xe9 is not UTF-8");
    refused(b"\xff\xfe<\0a", Malformed, "UTF-16");
    refused(&gzip(SAMPLES[0].1.as_bytes())[..100], Malformed, "the gzip data is damaged");
}

#[test]
fn a_runtime_refuses_a_file_that_only_ruccl_can_decode() {
    let plan = algorithms::ring(Collective::AllGather, 2).unwrap();
    for (runtime, format, addition) in [
        (Runtime::Msccl, Format::MscclXml, "\u{feff}"),
        (Runtime::Mscclpp, Format::MscclppJson, "// A comment.\n"),
    ] {
        let (reading, writing) = (
            ReadOptions::default().with_runtime(runtime),
            WriteOptions::default().with_runtime(runtime),
        );
        let text = formats::write(&plan, format, &writing).unwrap().text;
        for bytes in [
            gzip(text.as_bytes()),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("```\n{text}```").into_bytes(),
            format!("{addition}{text}").into_bytes(),
        ] {
            assert_eq!(formats::read(&bytes, &reading).unwrap_err().kind(), RuntimeLimit);
            let converted = read(bytes).unwrap().convert(format, &writing).unwrap().text;
            assert_eq!(formats::read(converted.as_bytes(), &reading).unwrap().format, format);
        }
    }
}
