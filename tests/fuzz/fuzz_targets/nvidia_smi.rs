#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};
use ruccl_plan::formats::Format;

fuzz_target!(|bytes: &[u8]| -> Corpus { ruccl_fuzz::read(bytes, Format::NvidiaSmi) });
