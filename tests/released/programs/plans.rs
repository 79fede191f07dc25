//! Programs that write, read, price and synthesize plans.

use std::path::Path;
use std::time::Duration;

use ruccl_inprocess::{CollectiveAlgorithm, Communicator, ReduceOp, World};
use ruccl_plan::algorithms::{self, Channels};
use ruccl_plan::formats::{self, Content, Format, FormatErrorKind, ReadOptions, WriteOptions};
use ruccl_plan::lockstep::Size;
use ruccl_plan::synthesis::{Optimality, SynthesisError, Synthesizer};
use ruccl_plan::{
    Area, Chunk, Collective, Cost, CustomCollective, Goal, Link, Plan, PlanBuilder, PlanError,
    PlanStore, Protocol, Query, Registry, Schedule, Spec, Switch, Topology, Transfer,
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Checks an all-reduce in `world`, and returns the algorithm that ran.
fn all_reduce(world: World) -> CollectiveAlgorithm {
    let run = world.run(|comm| {
        let mut values = [1u32; 10];
        let stats = comm.all_reduce(&mut values, ReduceOp::Sum)?;
        assert_eq!(values, [comm.world_size() as u32; 10]);
        Ok(stats.algorithm)
    });
    run.unwrap().remove(0)
}

#[test]
fn a_custom_collective_is_built_and_run() -> Outcome {
    let goal = CustomCollective::new("swap", 1, 1);
    let goal = goal.with_result(0, 0, [(1, 0)]).with_result(1, 0, vec![(0, 0)]);
    let mut plan = PlanBuilder::new("exchange", goal, 2, 1);
    let (input, output, spare) = (plan.input(), plan.output(), plan.scratch("spare", 1));
    plan.set_channel(Some(0));
    plan.simultaneously(|plan| {
        plan.copy(input.chunk(0, 0), spare.chunk(1, 0));
        plan.transfer(0, [input.chunks(1, 0..1)], vec![output.chunk(0, 0)]);
    });
    plan.end_phase();
    plan.copy(spare.chunk(1, 0), output.chunk(1, 0));
    let plan = plan.build()?;
    assert!(matches!(&plan.spec().goal, Goal::Custom(custom) if custom.name == "swap"));

    let swapped = World::cpu(2).with_plan(plan).run(|comm| {
        let mut output = [0];
        comm.custom(&[comm.rank() as u8], &mut output, "exchange", ReduceOp::Sum).map(|_| output)
    })?;
    assert_eq!(swapped, [[1], [0]]);
    Ok(())
}

#[test]
fn a_schedule_is_edited_and_verified() -> Outcome {
    let mut spec = Spec::new(String::from("by hand"), Collective::AllReduce, 2);
    (spec.protocol, spec.bytes) = (Protocol::Ll128, 0..=1024);
    let chunks = |area| (0..2).map(|rank| Chunk { rank, area, index: 0 }).collect();
    let mut schedule = Schedule::new(spec, 1);
    schedule.steps.push(vec![Transfer::new(0, 1, chunks(Area::Input), chunks(Area::Output))]);
    let mut registry = Registry::new();
    assert!(registry.insert(schedule.clone().verify()?).is_none());
    assert!(registry.best(&Query::new(Collective::AllReduce, 2, 2048)).is_none());
    let algorithm = all_reduce(World::cpu(2).with_registry(registry));
    assert_eq!(algorithm, CollectiveAlgorithm::Plan("by hand".into()));

    schedule.steps[0][0].sources.pop();
    let wrong = schedule.clone().verify();
    assert!(matches!(wrong, Err(PlanError::WrongResult { wrong_chunks: 2, .. })));
    schedule.steps[0][0].sources[0].index = 5;
    let outside = schedule.verify();
    assert!(matches!(outside, Err(PlanError::OutOfBounds { chunk: Chunk { index: 5, .. }, .. })));
    Ok(())
}

#[test]
fn built_in_algorithms_run() -> Outcome {
    let flat: [fn(Collective, usize) -> Result<Plan, PlanError>; 4] = [
        algorithms::direct,
        algorithms::ring,
        algorithms::binomial_tree,
        algorithms::halving_doubling,
    ];
    let mut plans = vec![algorithms::hierarchical_all_reduce(2, 2, Channels::Manual)?];
    plans.extend(flat.map(|algorithm| algorithm(Collective::AllReduce, 4).unwrap()));
    for plan in plans {
        let name = plan.spec().name.clone();
        let world = World::cpu(4).with_ranks_per_node(2).with_plan(plan.replicate(2)?);
        assert_eq!(all_reduce(world).to_string(), name);
    }
    Ok(())
}

#[test]
fn plans_are_written_and_read() -> Outcome {
    let plan = algorithms::ring(Collective::AllReduce, 4)?;
    let xml = formats::write(&plan, Format::MscclXml, &WriteOptions::default())?.text;
    let report = formats::read(xml.as_bytes(), &ReadOptions::default())?;
    assert!(matches!(report.content, Content::Plan(read) if read.spec() == plan.spec()));
    let options = ReadOptions::default().with_collective(Collective::Scan);
    assert!(formats::read(xml.as_bytes(), &options).is_err());
    let cut = formats::read(&xml.as_bytes()[..200], &ReadOptions::default());
    assert_eq!(cut.unwrap_err().kind(), FormatErrorKind::Malformed);

    let folder = tempfile::tempdir()?;
    let store = PlanStore::new(folder.path());
    assert_eq!(store.install(&[plan.clone()])?, store.files()?);
    assert_eq!(store.registry()?.get(&plan.spec().name)?.spec(), plan.spec());
    Ok(())
}

#[test]
fn the_files_that_the_release_wrote_still_open() -> Outcome {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("files");
    for (name, format) in [
        ("ring.xml", Format::MscclXml),
        ("ring.msccl.json", Format::MscclJson),
        ("ring.ruccl.json", Format::RucclJson),
    ] {
        let report = formats::read_file(files.join(name), &ReadOptions::default())?;
        assert_eq!(report.format, format);
        all_reduce(World::cpu(2).with_plan(report.plan()?.clone()));
    }
    let installed = PlanStore::new(files.join("installed")).registry()?;
    assert_eq!(all_reduce(World::cpu(2).with_registry(installed)).to_string(), "kept");
    Ok(())
}

#[test]
fn topologies_price_plans_and_lead_to_new_ones() -> Outcome {
    let mut topology = Topology::new("pair", 2)?;
    topology.add_link(Link::new(0, 1, 2).with_latency(Duration::from_micros(3)))?;
    topology.add_switch(Switch::new("up", [0], 1..2, 1))?;
    assert_eq!(Cost::of_message(&topology, 0, 1)?.latency(), Duration::from_micros(3));

    let ring: Topology = "ring:4".parse()?;
    let synthesizer = Synthesizer::new(&ring, Collective::AllGather)?.with_progress(|_| {});
    let synthesizer = synthesizer.with_budget(Duration::from_secs(3600));
    let solution = synthesizer.least_steps(1)?;
    let Size { chunks, steps, rounds: _ } = solution.algorithm.size();
    assert_eq!((chunks, steps), (1, 2));
    assert!(matches!(solution.optimality, Optimality::FewestSteps { chunks: 1 }));
    assert_eq!(Cost::of(solution.algorithm.plan(), &ring)?.steps(), 2);
    let too_fast = synthesizer.exact(Size { chunks: 1, steps: 1, rounds: 1 });
    assert!(matches!(too_fast, Err(SynthesisError::Impossible { .. })));
    Ok(())
}
