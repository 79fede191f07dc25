//! The limits and the finite buffers of the runtimes that load XML.

use ruccl_plan::formats::{
    self, Export, Format, FormatError, FormatErrorKind, ReadOptions, Runtime, WriteOptions,
};
use ruccl_plan::{Area, Chunk, Collective, Goal, Plan, Protocol, Transfer, algorithms};

use crate::round_trip::{arbitrary_plan, built_ins, traffic};
use crate::xml::{all_reduce, pair};
use crate::{SAMPLES, edited, oracle, plan_of, read, with_spec, write};

const RUNTIMES: [Runtime; 3] = [Runtime::Msccl, Runtime::Rccl, Runtime::MscclExecutor];

/// Why `runtime` cannot run a right plan.
pub(crate) fn objection(xml: &str, runtime: Runtime) -> Option<String> {
    let error =
        formats::read(xml.as_bytes(), &ReadOptions::default().with_runtime(runtime)).err()?;
    assert_eq!(error.kind(), FormatErrorKind::RuntimeLimit, "{error}");
    Some(error.to_string())
}

fn write_for(plan: &Plan, runtime: Runtime) -> Result<Export, FormatError> {
    formats::write(plan, Format::MscclXml, &WriteOptions::default().with_runtime(runtime))
}

fn exchange(chunks: usize) -> String {
    pair("allreduce", chunks, true, &[&format!("s i 0 i 0 {chunks}; rrc i 0 i 0 {chunks}")])
}

/// A file with the attributes that RCCL needs.
fn up_to(max_bytes: u64, xml: &str) -> String {
    edited(xml, "<algo", &format!(r#"<algo outofplace="0" minBytes="0" maxBytes="{max_bytes}""#))
}

fn convert(xml: &str, runtime: Option<Runtime>) -> String {
    let mut options = WriteOptions::default();
    options.runtime = runtime;
    read(xml).unwrap().convert(Format::MscclXml, &options).unwrap().text
}

#[test]
fn a_stall_counts_only_at_sizes_that_select_the_file() {
    // 18 chunks fit the FIFO's pieces while 9 go into each of 2, or 3 into each of 8.
    let steps = "s i 0 i 0 18; r i 0 s 0 18; re s 0 i 0 18";
    for (protocol, runtime, largest) in [
        ("Simple", Runtime::Rccl, (2 << 20) / 9 * 18),
        ("LL", Runtime::Rccl, (16 << 10) / 3 * 18),
        ("LL128", Runtime::Rccl, 50_176 / 3 * 18),
        ("LL", Runtime::MscclExecutor, (32 << 10) / 3 * 18),
        ("LL", Runtime::Msccl, (32 << 10) / 3 * 18 + 1),
    ] {
        let xml = edited(&pair("allreduce", 18, true, &[steps]), "Simple", protocol);
        assert_eq!(objection(&up_to(largest, &xml), runtime), None);
        assert!(objection(&up_to(largest + 1, &xml), runtime).unwrap().contains("can stall"));
        assert!(objection(&up_to(0, &xml), Runtime::Rccl).unwrap().contains("can stall"));
    }
}

#[test]
fn rccl_has_no_fused_steps() {
    let fused = SAMPLES[0].1;
    assert!(objection(fused, Runtime::Rccl).unwrap().contains("(rrs) makes every call fail"));
    assert_eq!(objection(fused, Runtime::Msccl), None);
    assert_eq!(objection(fused, Runtime::MscclExecutor), None);
}

#[test]
fn arbitrary_plans_survive_without_fused_steps() {
    for seed in 0..100 {
        let plan = arbitrary_plan(&mut fastrand::Rng::with_seed(seed));
        let Goal::Custom(goal) = &plan.spec().goal else { panic!("its goal is custom") };
        // RCCL has no custom collective, so a reduce is added, which changes only rank 0's output.
        let mut schedule = plan.schedule().clone();
        let (ranks, chunks, end) =
            (0..plan.spec().ranks, goal.input_shares, schedule.scratch_chunks);
        let kept = |rank| Chunk::new(rank, Area::Scratch, end);
        let keep = |rank| {
            Transfer::new(rank, chunks, vec![Chunk::new(rank, Area::Input, 0)], vec![kept(rank)])
        };
        schedule.steps.insert(0, ranks.clone().map(keep).collect());
        let sum = Transfer::new(
            0,
            chunks,
            ranks.map(kept).collect(),
            vec![Chunk::new(0, Area::Output, 0)],
        );
        schedule.steps.push(vec![sum]);
        schedule.spec.goal = Collective::Reduce { root: 0 }.into();
        (schedule.chunks_per_share, schedule.scratch_chunks) = (chunks, end + chunks);
        let xml = write_for(&schedule.verify().unwrap(), Runtime::Rccl).unwrap().text;

        let (mut again, mut goal) = (plan_of(xml).into_schedule(), (**goal).clone());
        goal.results.retain(|&(rank, _), _| rank != 0);
        (again.spec.goal, again.chunks_per_share) = (goal.into(), 1);
        again.verify().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn rccl_counts_a_gather_or_scatter_in_shares() {
    for collective in [Collective::Gather { root: 1 }, Collective::Scatter { root: 1 }] {
        let plan = algorithms::direct(collective, 4).unwrap().replicate(2).unwrap();
        let plan = with_spec(&plan, |spec| spec.bytes = 1024..=4096);
        let xml = write_for(&plan, Runtime::Rccl).unwrap().text;
        assert!(
            xml.contains(r#"nchunksperloop="2""#)
                && xml.contains(r#"minBytes="256" maxBytes="1024""#)
        );
        assert_eq!((objection(&xml, Runtime::Rccl), plan_of(&xml).spec()), (None, plan.spec()));
    }
}

#[test]
fn copy_elements_matter_only_where_they_do_something() {
    let with_copy = |in_place, steps: &str| {
        let xml = pair("allreduce", 1, in_place, &[steps]);
        xml.replace("<tb ", "<copy i_off=\"0\" o_off=\"0\"/><tb ")
    };
    let adds_to_output = "s i 0 i 0 1; rrc o 0 o 0 1";
    for needless in
        [with_copy(true, adds_to_output), with_copy(false, "s i 0 i 0 1; rrc i 0 o 0 1")]
    {
        assert_eq!(read(&needless).unwrap().warnings, [""; 0]);
        assert_eq!(objection(&needless, Runtime::Msccl), None);
    }
    let needed = with_copy(false, adds_to_output);
    let words = "gpu 0 needs its <copy> elements, which today's runtimes skip";
    assert_eq!(read(&needed).unwrap().warnings, [words]);
    assert!(objection(&needed, Runtime::Msccl).unwrap().ends_with(words));
    let mended = convert(&needed, None);
    assert_eq!(objection(&mended, Runtime::Msccl), None);
    oracle::check_xml(&mended, &plan_of(needed));
}

#[test]
fn merged_re_steps_must_fit_the_runtimes_array() {
    // A block's first 16 end a pass, so the run that follows them is merged whole.
    let with_run = |before: usize, run: usize, protocol| {
        let others = "re i 0 s 0 1; cpy i 0 s 0 1;".repeat(before);
        let steps = format!("cpy i 0 s 0 1; {others}{}", vec!["re i 0 s 0 1"; run].join(";"));
        let xml = pair(
            "allreduce",
            1,
            true,
            &[&format!("{steps}; s i 0 i 0 1; r i 0 s 0 1; re s 0 i 0 1")],
        );
        up_to(1024, &edited(&xml, "Simple", protocol))
    };
    for (before, run, protocol, fits) in [
        (0, 15, "Simple", true),
        (0, 16, "Simple", false),
        (0, 33, "LL", true),
        (0, 34, "LL", false),
        (16, 17, "LL", true),
        (16, 18, "LL", false),
    ] {
        let xml = with_run(before, run, protocol);
        assert_eq!(objection(&xml, Runtime::Rccl), None);
        for runtime in [Runtime::Msccl, Runtime::MscclExecutor] {
            assert_eq!(objection(&xml, runtime).is_none(), fits, "{before} {run} {protocol}");
            assert_eq!(objection(&convert(&xml, Some(runtime)), runtime), None);
        }
    }
}

#[test]
fn msccl_gets_a_size_range_whose_scratch_it_can_allocate() {
    let plan = algorithms::ring(Collective::AllToAll, 3).unwrap();
    let Export { text, warnings, .. } = write_for(&plan, Runtime::Msccl).unwrap();
    assert!(!text.contains(" maxBytes") && warnings[0].contains("only below 128 MiB"));
    let widened = edited(&text, "<algo", "<algo maxBytes=\"1000000000\"");
    assert_eq!(plan_of(widened).spec().bytes, 0..=999_999_999);
}

#[test]
fn converting_keeps_the_blocks_of_a_file_that_fits() {
    // ruccl would leave out the second block's empty wait.
    let blocks = ["s i 0 i 0 1; r i 0 s 0 1 -1 -1 1", "nop i -1 o -1 0 0 1 0; re s 0 i 0 1 0 1 0"];
    let xml = pair("allreduce", 1, true, &blocks);
    let steps = |xml: &str| {
        let lines = xml.lines().map(|line| line.trim().to_owned());
        lines.filter(|line| line.starts_with("<step")).collect::<Vec<_>>()
    };
    for runtime in RUNTIMES {
        let converted = convert(&xml, Some(runtime));
        assert_eq!((objection(&converted, runtime), steps(&converted)), (None, steps(&xml)));
        assert_eq!(convert(&converted, None), converted);
    }
}

#[test]
fn a_plan_that_stalls_in_finite_buffers_is_a_warning_or_under_a_runtime_an_error() {
    for (protocol, capacity) in [("Simple", 2), ("LL", 8)] {
        let xml = |chunks| edited(&exchange(chunks), "Simple", protocol);
        assert_eq!(read(xml(capacity)).unwrap().warnings, [""; 0]);
        assert_eq!(objection(&xml(capacity), Runtime::Msccl), None);

        let stall =
            "gpu 0 tb 0 step 0 (s) waits for ever for room on channel 0 from gpu 0 to gpu 1";
        assert!(read(xml(capacity + 1)).unwrap().warnings[0].ends_with(stall));
        assert!(objection(&xml(capacity + 1), Runtime::Msccl).unwrap().ends_with(stall));
    }
}

#[test]
fn exporting_a_plan_that_stalls_mends_it() {
    let again = write_for(&plan_of(exchange(100)), Runtime::Msccl).unwrap().text;
    assert_eq!(objection(&again, Runtime::Msccl), None);
}

#[test]
fn what_a_runtime_cannot_load_is_named() {
    let with = |more: &str| all_reduce(&[&format!("s i 0 i 0 1; rrc i 0 i 0 1{more}")]);
    let right = with("");
    let merged = "cpy i 0 s 0 2; re i 0 s 0 2; re i 0 s 0 1";
    for (xml, words) in [
        (edited(&right, " proto=\"Simple\"", ""), "<algo> lacks proto"),
        (
            edited(&right, "nchannels=\"1\"", "nchannels=\"33\""),
            "has 33 channels, and the limit is 32",
        ),
        (edited(&right, "<algo", "<algo nthreads=\"100\""), "nthreads 100"),
        (edited(&right, "\"pair\"", "'pair'"), "cannot read single quotes"),
        (format!("<?xml version=\"1.0\"?>{right}"), "cannot read an XML declaration"),
        (
            edited(&right, "o_chunks=\"1\"", "o_chunks=\"2\""),
            "o_chunks 2, and the loader requires 1",
        ),
        (edited(&right, "i_chunks=\"1\"", "i_chunks=\"0\""), "uses i[0], but i_chunks is 0"),
        (with(&"; cpy i 0 s 0 1".repeat(255)), "gpu 0 tb 0 has 257 steps, and the limit is 256"),
        (edited(&right, "\n<step", "\n\t<step"), "cannot read tabs between elements"),
        (edited(&right, " cnt", "\n cnt"), "cannot read tabs or line breaks in a tag"),
        (edited(&right, "cnt=", "cnt ="), "cannot read spaces around ="),
        (edited(&right, "<algo", "<algo maxBytes=\"010\""), "leading zeros"),
        (edited(&right, "<algo", "<algo maxBytes=\"0\""), "no size between minBytes and maxBytes"),
        (edited(&right, " name=\"pair\"", ""), "<algo> lacks name"),
        (pair("custom", 1, true, &[]), "gpu 0 has no block to launch"),
        (
            with("; cpy i 0 s 0 1; re i 0 i 0 1; re i 0 i 0 1").replace("allreduce", "custom"),
            "miss that step's result",
        ),
        (with("; nop i -1 o -1 0"), "step 2 (nop) has no dependency"),
        (pair("custom", 72, true, &["cpy i 0 s 0 72"]), "has 72 chunks, and the limit is 71"),
        (pair("custom", 40000, true, &["cpy i 32768 s 0 1"]), "16 signed bits"),
        (pair("custom", 2, true, &[merged]), "step 2 (re) would be merged with the step before"),
    ] {
        plan_of(&xml);
        let objection = objection(&xml, Runtime::Msccl).unwrap_or_default();
        assert!(objection.contains(words), "{words}: {objection}");
    }
    assert!(
        objection(&right, Runtime::Rccl).unwrap().contains("lacks outofplace, minBytes, maxBytes")
    );
}

#[test]
fn every_built_in_algorithm_is_written_for_each_runtime_or_refused_with_the_reason() {
    use Collective::{Gather, Scan, Scatter};
    use Runtime::{Msccl, MscclExecutor, Rccl};
    let plans = [built_ins(1, 1), built_ins(3, 2)].concat();
    for (plan, runtime) in plans.iter().flat_map(|plan| RUNTIMES.map(|runtime| (plan, runtime))) {
        let (spec, is) = (plan.spec(), |it: Collective| plan.spec().goal == it.into());
        let root = spec.ranks / 2;
        let is_uneven = is(Gather { root }) || is(Scatter { root });
        let reason = match runtime {
            Rccl | MscclExecutor if is(Scan) => "which no call of",
            MscclExecutor if is_uneven => "which no call of",
            Msccl if is_uneven && spec.in_place && spec.ranks > 1 => "the loader requires",
            _ => {
                let xml = write_for(plan, runtime).unwrap().text;
                assert_eq!(objection(&xml, runtime), None);
                let again = plan_of(&xml);
                assert_eq!((again.spec(), traffic(&again)), (spec, traffic(plan)));
                if runtime == Rccl && spec.instances == 1 {
                    oracle::check_xml(&xml, plan);
                }
                continue;
            }
        };
        assert!(write_for(plan, runtime).unwrap_err().message().contains(reason), "{spec:?}");
    }
}

#[test]
fn four_nodes_fit_each_runtime() {
    use Collective::{AllGather, AllReduce, AllToAll, ReduceScatter};
    for (collective, protocol) in [
        (AllReduce, Protocol::Ll),
        (AllGather, Protocol::Ll128),
        (ReduceScatter, Protocol::Simple),
        (AllToAll, Protocol::Simple),
    ] {
        let plan = algorithms::hierarchical(collective, 4, 8).unwrap();
        let plan = with_spec(&plan, |spec| spec.protocol = protocol);
        for runtime in RUNTIMES {
            let xml = write_for(&plan, runtime).unwrap().text;
            assert_eq!(objection(&xml, runtime), None);
        }
    }
}

#[test]
fn long_and_crowded_plans_are_spread_over_channels() {
    let long = algorithms::ring(Collective::AllReduce, 40).unwrap();
    let crowded = algorithms::direct(Collective::AllToAll, 40).unwrap();
    for plan in [long, crowded] {
        assert_eq!(objection(&write_for(&plan, Runtime::Rccl).unwrap().text, Runtime::Rccl), None);
    }
}

#[test]
fn passing_a_limit_is_a_warning_or_under_that_runtime_an_error() {
    let plan = algorithms::direct(Collective::AllToAll, 70).unwrap();
    let export = formats::write(&plan, Format::MscclXml, &WriteOptions::default()).unwrap();
    let message = "rccl cannot run this: gpu 0 has 70 thread blocks, and the limit is 64";
    assert_eq!(export.warnings, [message]);
    assert_eq!(write_for(&plan, Runtime::Rccl).unwrap_err().to_string(), message);
    write_for(&plan, Runtime::Msccl).unwrap();
}

#[test]
fn a_ring_is_one_block_of_fused_steps() {
    let xml = write(&algorithms::ring(Collective::AllReduce, 4).unwrap(), Format::MscclXml);
    let first_gpu = xml.split("</gpu>").next().unwrap();
    let kinds: Vec<_> =
        first_gpu.split("type=\"").skip(1).flat_map(|it| it.split('"').next()).collect();
    assert_eq!(kinds, ["s", "rrs", "rrs", "rrcs", "rcs", "rcs", "r"]);
}

#[test]
fn a_runtime_has_a_name_and_applies_only_to_its_format() {
    for runtime in RUNTIMES.into_iter().chain([Runtime::Mscclpp]) {
        assert_eq!(runtime.to_string().parse(), Ok(runtime));
    }
    assert_eq!("MSCCL++".parse(), Ok(Runtime::Mscclpp));
    assert_eq!("msccl-executor-nccl".parse(), Ok(Runtime::MscclExecutor));

    let options = ReadOptions::default().with_runtime(Runtime::Rccl);
    let error = formats::read(SAMPLES[3].1.as_bytes(), &options).unwrap_err();
    assert_eq!(error.kind(), FormatErrorKind::Unsupported);
}
