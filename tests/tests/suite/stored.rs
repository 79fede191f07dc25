//! The files in `tests/stored`, which a release wrote, still open and run.

use std::path::{Path, PathBuf};

use ruccl_inprocess::{CollectiveAlgorithm, Communicator, ReduceOp, World};
use ruccl_plan::PlanStore;
use ruccl_plan::formats::{self, Format, ReadOptions};

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("stored").join(name)
}

/// Checks an all-reduce in `world`, and returns the algorithm that ran.
fn all_reduce(world: World) -> CollectiveAlgorithm {
    let run = world.run(|comm| {
        let mut values = [1u32; 10];
        let stats = comm.all_reduce(&mut values, ReduceOp::Sum)?;
        assert_eq!(values, [2; 10]);
        Ok(stats.algorithm)
    });
    run.unwrap().remove(0)
}

#[test]
fn a_plan_in_each_format_opens_and_runs() {
    for (name, format) in [
        ("ring.xml", Format::MscclXml),
        ("ring.msccl.json", Format::MscclJson),
        ("ring.ruccl.json", Format::RucclJson),
    ] {
        let report = formats::read_file(stored(name), &ReadOptions::default()).unwrap();
        assert_eq!(report.format, format);
        all_reduce(World::cpu(2).with_plan(report.plan().unwrap().clone()));
    }
}

#[test]
fn an_installed_plan_is_still_chosen() {
    let installed = PlanStore::new(stored("installed")).registry().unwrap();
    assert_eq!(all_reduce(World::cpu(2).with_registry(installed)).to_string(), "kept");
}
