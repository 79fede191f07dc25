//! What is written reads back as the same algorithm.

use std::collections::{BTreeMap, HashMap};

use ruccl_plan::algorithms::{self, Channels};
use ruccl_plan::formats::{self, Format, FormatErrorKind, WriteOptions};
use ruccl_plan::{
    Area, Chunk, Collective, CustomCollective, Plan, Protocol, Schedule, Spec, Transfer,
};

use crate::{SAMPLES, edited, oracle, plan_of, read, refused, write};

/// Every built-in algorithm for every collective that it has, in place too where that works.
pub(crate) fn built_ins(nodes: usize, size: usize) -> Vec<Plan> {
    let ranks = nodes * size;
    let mut plans = vec![
        algorithms::two_step_all_to_all(nodes, size),
        algorithms::hierarchical_all_reduce(nodes, size, Channels::Manual),
    ];
    for collective in Collective::ALL.iter().map(|it| it.with_root(ranks / 2)) {
        plans.extend([
            algorithms::direct(collective, ranks),
            algorithms::ring(collective, ranks),
            algorithms::hierarchical(collective, nodes, size),
            algorithms::binomial_tree(collective, ranks),
            algorithms::halving_doubling(collective, ranks),
        ]);
    }
    let in_place = |plan: &Plan| {
        let mut schedule = plan.schedule().clone();
        schedule.spec.in_place = true;
        schedule.verify().ok()
    };
    let plans = plans.into_iter().flatten();
    plans.flat_map(|plan| [in_place(&plan), plan.replicate(2).ok(), Some(plan)]).flatten().collect()
}

fn all_built_ins() -> impl Iterator<Item = Plan> {
    [(1, 1), (1, 2), (3, 2), (2, 4)].into_iter().flat_map(|(nodes, size)| built_ins(nodes, size))
}

/// The chunks that cross each link.
pub(crate) fn traffic(plan: &Plan) -> BTreeMap<(usize, usize), usize> {
    let mut links = BTreeMap::new();
    for transfer in plan.schedule().steps.iter().flatten() {
        transfer.crossings().for_each(|link| *links.entry(link).or_default() += transfer.count);
    }
    links
}

#[test]
fn built_in_algorithms_survive_ruccl_json_exactly() {
    all_built_ins().for_each(|plan| assert_eq!(plan_of(write(&plan, Format::RucclJson)), plan));
}

#[test]
fn built_in_algorithms_survive_xml_with_the_same_traffic_and_no_stall() {
    for plan in all_built_ins() {
        let xml = write(&plan, Format::MscclXml);
        let report = read(&xml).unwrap_or_else(|error| panic!("{:?}: {error}", plan.spec()));
        assert_eq!(report.warnings, [""; 0]);
        assert_eq!(report.plan().unwrap().spec(), plan.spec());
        assert_eq!(traffic(report.plan().unwrap()), traffic(&plan), "{:?}", plan.spec());
        if plan.spec().ranks <= 6 && plan.spec().instances == 1 {
            oracle::check_xml(&xml, &plan);
        }
    }
}

#[test]
fn built_in_algorithms_survive_msccl_json_with_the_same_traffic() {
    for plan in all_built_ins() {
        let again = plan_of(write(&plan, Format::MscclJson));
        // On one rank all collectives are alike, and the format knows them only by what they do.
        if plan.spec().ranks > 1 {
            assert_eq!(again.spec().goal, plan.spec().goal);
        }
        assert_eq!(traffic(&again), traffic(&plan), "{:?}", plan.spec());
    }
}

/// Steps of arbitrary transfers, with exchanges and shifts, for the collective that they compute.
pub(crate) fn arbitrary_plan(random: &mut fastrand::Rng) -> Plan {
    const CHUNKS: usize = 4;
    let (ranks, in_place) = (random.usize(1..=4), random.bool());
    let areas = [Area::Scratch, Area::Output, Area::Input];
    let areas = &areas[..if in_place { 2 } else { 3 }];
    let range =
        |first: Chunk, count| (0..count).map(move |by| Chunk { index: first.index + by, ..first });
    let mut held: HashMap<Chunk, Vec<(usize, usize)>> = HashMap::new();
    for (rank, index) in (0..ranks).flat_map(|rank| (0..CHUNKS).map(move |index| (rank, index))) {
        held.insert(Chunk::new(rank, areas[areas.len() - 1], index), vec![(rank, index)]);
    }
    let mut steps = vec![Vec::new(); random.usize(1..=4)];
    for step in &mut steps {
        let mut written: HashMap<Chunk, Vec<(usize, usize)>> = HashMap::new();
        for _ in 0..12 {
            let (count, sources, destinations) =
                (random.usize(1..=CHUNKS), random.usize(1..=3), random.usize(1..=3));
            let mut chunk = || {
                let area = areas[random.usize(..areas.len())];
                Chunk::new(random.usize(..ranks), area, random.usize(..=CHUNKS - count))
            };
            let mut sources: Vec<_> = (0..sources).map(|_| chunk()).collect();
            sources.retain(|&first| range(first, count).all(|it| held.contains_key(&it)));
            let sum = |by| {
                sources
                    .iter()
                    .flat_map(move |&it| range(it, count).nth(by))
                    .flat_map(|it| held[&it].clone())
            };
            let mut destinations: Vec<_> = (0..destinations).map(|_| chunk()).collect();
            destinations.retain(|&first| {
                let is_free =
                    !sources.is_empty() && range(first, count).all(|it| !written.contains_key(&it));
                let values = range(first, count).zip((0..count).map(|by| sum(by).collect()));
                written.extend(values.filter(|_| is_free));
                is_free
            });
            if !destinations.is_empty() {
                let mut transfer =
                    Transfer::new(random.usize(..ranks), count, sources, destinations);
                transfer.channel = random.bool().then(|| random.u32(..2));
                step.push(transfer);
            }
        }
        held.extend(written);
    }
    let mut goal = CustomCollective::new("arbitrary", CHUNKS, CHUNKS);
    let outputs = held.into_iter().filter(|(chunk, _)| chunk.area == Area::Output);
    goal.results = outputs.map(|(chunk, terms)| ((chunk.rank, chunk.index), terms)).collect();
    let mut schedule = Schedule::new(Spec::new("arbitrary", goal, ranks), 1);
    (schedule.spec.in_place, schedule.scratch_chunks, schedule.steps) = (in_place, CHUNKS, steps);
    schedule.verify().unwrap()
}

#[test]
fn arbitrary_plans_survive_xml_and_ruccl_json() {
    for seed in 0..400 {
        let plan = arbitrary_plan(&mut fastrand::Rng::with_seed(seed));
        assert_eq!(plan_of(write(&plan, Format::RucclJson)), plan);

        let xml = write(&plan, Format::MscclXml);
        let report = read(&xml).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(!report.warnings.concat().contains("stall"), "seed {seed}");
        // XML cannot state the result, so it is put back.
        let mut again = report.plan().unwrap().schedule().clone();
        again.spec.goal = plan.spec().goal.clone();
        again.verify().unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        if seed % 8 == 0 {
            oracle::check_xml(&xml, &plan);
        }
    }
}

#[test]
fn names_stay_text_in_every_format() {
    let mut schedule = algorithms::ring(Collective::AllGather, 2).unwrap().into_schedule();
    schedule.spec.name = "a\"/><gpu id='9'> &amp; \\ // \n\t名 {\"id\":{\"name\": }".to_owned();
    let plan = schedule.verify().unwrap();
    for (format, _) in SAMPLES {
        assert_eq!(plan_of(write(&plan, format)).spec().name, plan.spec().name, "{format}");
    }
}

#[test]
fn version_1_of_ruccl_json_stays_readable_and_is_what_is_written() {
    let (format, text) = SAMPLES[3];
    let plan = plan_of(text);
    let goal = CustomCollective::new("swap and add", 2, 1)
        .with_result(0, 0, [(0, 0), (1, 1)])
        .with_result(1, 0, [(1, 0), (0, 1)]);
    let mut spec = Spec::new("sample", goal, 2);
    (spec.ranks_per_node, spec.instances, spec.protocol) = (Some(1), 2, Protocol::Ll128);
    (spec.bytes, spec.tags) = (1024..=65536, [("fabric".into(), "pcie".into())].into());
    assert_eq!(plan.spec(), &spec);
    let [from, to] = [Chunk::new(1, Area::Input, 2), Chunk::new(0, Area::Scratch, 0)];
    let mut first = Transfer::new(0, 2, vec![from], vec![to]);
    first.channel = Some(3);
    assert_eq!(plan.schedule().steps[0][0], first);
    assert_eq!(write(&plan, format), text.replace("\r\n", "\n"));

    let later = edited(text, "\"ruccl_plan\": 1", "\"ruccl_plan\": 2");
    refused(later, FormatErrorKind::Unsupported, "version 2");
}

#[test]
fn the_name_of_a_file_picks_its_format_and_a_failure_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let plan = algorithms::ring(Collective::AllReduce, 3).unwrap();
    let save =
        |name: &str| formats::write_file(folder.path().join(name), &plan, &WriteOptions::default());
    let names = [
        ("a.XML", Format::MscclXml),
        ("a.msccl.json", Format::MscclJson),
        ("a.mscclpp.json", Format::MscclppJson),
        ("a.ruccl.json", Format::RucclJson),
    ];
    for (name, format) in names {
        assert_eq!(save(name).unwrap().text, write(&plan, format));
        assert_eq!(read(std::fs::read(folder.path().join(name)).unwrap()).unwrap().format, format);
    }
    assert_eq!(save("a.json").unwrap_err().kind(), FormatErrorKind::Unsupported);
    std::fs::create_dir(folder.path().join("folder.xml")).unwrap();
    assert_eq!(save("folder.xml").unwrap_err().kind(), FormatErrorKind::Io);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 5);
}

#[test]
fn saving_replaces_a_file_of_another_kind_only_when_asked() {
    let folder = tempfile::tempdir().unwrap();
    let (path, plan) = (folder.path().join("pom.xml"), algorithms::ring(Collective::AllReduce, 3));
    let plan = plan.unwrap();
    std::fs::write(&path, "<project/>").unwrap();
    let error = formats::write_file(&path, &plan, &WriteOptions::default()).unwrap_err();
    assert_eq!((error.kind(), error.path()), (FormatErrorKind::Occupied, Some(&*path)));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "<project/>");

    let text = write(&plan, Format::MscclXml);
    formats::save(&path, &text, formats::Overwrite::Anything).unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
}
