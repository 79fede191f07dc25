//! Synthesized plans give the same results on real buffers as the direct ones, before and after
//! a trip through a file.

use std::time::Duration;

use ruccl_inprocess::{CpuDevice, InProcessCollective, ReduceOp};
use ruccl_plan::formats::{self, Export, Format, ReadOptions, WriteOptions};
use ruccl_plan::lockstep::Algorithm;
use ruccl_plan::synthesis::Synthesizer;
use ruccl_plan::{Collective, Goal, Plan};

fn frontier(topology: &str, collective: Collective) -> Vec<Algorithm> {
    let synthesizer = Synthesizer::new(&topology.parse().unwrap(), collective).unwrap();
    let max_chunks = 6 * synthesizer.least_chunks();
    let frontier = synthesizer.with_budget(Duration::MAX).pareto(max_chunks).unwrap();
    frontier.solutions.into_iter().map(|solution| solution.algorithm).collect()
}

/// The algorithm's plan, and what comes back from MSCCL JSON and from XML.
fn with_round_trips(algorithm: &Algorithm) -> [Plan; 3] {
    let plan = algorithm.plan();
    let Goal::Standard(collective) = plan.spec().goal else { panic!("{}", plan.spec().goal) };
    let read = |export: Export| {
        let options = ReadOptions::default().with_collective(collective);
        formats::read(export.text.as_bytes(), &options).unwrap().plan().unwrap().clone()
    };
    let xml = formats::write(plan, Format::MscclXml, &WriteOptions::default()).unwrap();
    [plan.clone(), read(algorithm.into()), read(xml)]
}

/// Each rank's output, and the name of the plan that ran.
fn run(
    group: &InProcessCollective<CpuDevice>,
    ranks: usize,
    collective: Collective,
    share: usize,
) -> (Vec<Vec<u64>>, String) {
    let len = share * collective.input_shares(0, ranks);
    let input = |rank: usize| (0..len).map(|i| ((i as u64 + 1) << (8 * rank)) + 1).collect();
    let mut inputs = group.upload(&(0..ranks).map(input).collect::<Vec<Vec<u64>>>()).unwrap();
    let (outputs, stats) = match collective {
        Collective::AllReduce => {
            let stats = group.all_reduce(&mut inputs, ReduceOp::Sum).unwrap();
            (inputs, stats)
        }
        Collective::Broadcast { root } => {
            let stats = group.broadcast(&mut inputs, root).unwrap();
            (inputs, stats)
        }
        Collective::AllGather => group.all_gather(&inputs).unwrap(),
        Collective::ReduceScatter => group.reduce_scatter(&inputs, ReduceOp::Sum).unwrap(),
        Collective::AllToAll => group.all_to_all(&inputs).unwrap(),
        _ => panic!("{collective}"),
    };
    let outputs = (0..ranks).map(|rank| group.download_rank(&outputs, rank).unwrap());
    (outputs.collect(), stats.algorithm.to_string())
}

fn check(algorithm: &Algorithm, collective: Collective) {
    let ranks = algorithm.topology().ranks();
    let group = || InProcessCollective::new(vec![CpuDevice::default(); ranks]).unwrap();
    for plan in with_round_trips(algorithm) {
        for share in [1, 3, 97] {
            let (found, ran) = run(&group().with_plan(plan.clone()), ranks, collective, share);
            assert_eq!(ran, plan.spec().name);
            assert_eq!(found, run(&group(), ranks, collective, share).0, "{ran}");
        }
    }
}

#[test]
fn all_reduce_for_rings_runs_and_its_maps_list_the_addresses_that_it_sends() {
    for ranks in [4, 5, 8] {
        let algorithm = frontier(&format!("ring:{ranks}"), Collective::AllReduce).remove(0);
        check(&algorithm, Collective::AllReduce);

        let file: serde_json::Value = serde_json::from_str(&Export::from(&algorithm).text).unwrap();
        let sends = file["steps"].as_array().unwrap().iter().map(|step| &step["sends"]);
        let mut sent: Vec<_> =
            sends.flat_map(|it| it.as_array().unwrap()).map(|it| it[0].as_u64()).collect();
        sent.sort_unstable();
        sent.dedup();
        for rank in (0..ranks).map(|rank: usize| rank.to_string()) {
            assert_eq!(file["input_map"][&rank], serde_json::json!(sent));
            assert_eq!(file["output_map"][&rank], serde_json::json!(sent));
        }
    }
}

#[test]
fn a_reduce_scatter_composed_with_an_all_gather_runs_as_an_all_reduce() {
    for ring in ["ring:4", "ring:8"] {
        let [scatter, gather] = [Collective::ReduceScatter, Collective::AllGather]
            .map(|it| frontier(ring, it).remove(0));
        let both = Algorithm::compose(scatter.plan(), gather.plan(), Some(scatter.topology()));
        check(&both.unwrap(), Collective::AllReduce);
    }
}

#[test]
fn every_point_of_the_dgx1_frontiers_runs() {
    let collectives = [
        Collective::Broadcast { root: 5 },
        Collective::AllGather,
        Collective::ReduceScatter,
        Collective::AllToAll,
        Collective::AllReduce,
    ];
    for collective in collectives {
        frontier("dgx1", collective).iter().for_each(|algorithm| check(algorithm, collective));
    }
}
