//! The example's training function, on both back ends.

#[path = "../../examples/train/model.rs"]
mod model;

use ruccl_inprocess::World;
use ruccl_mpi::Communicator;

use crate::launch::{BOTH, in_jobs, run};

#[test]
fn four_processes_end_with_the_weights_of_four_threads() {
    let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
    in_jobs(&[4], BOTH, || {
        let (rank, here) = run(|comm| Ok((comm.rank(), model::train(&comm)?)));
        let there = World::cpu(4).run(|comm| model::train(&comm)).unwrap().swap_remove(rank);
        assert_eq!(bits(&here.weights), bits(&there.weights));
        assert_eq!(bits(&here.losses), bits(&there.losses));
        assert!(here.losses[here.losses.len() - 1] < here.losses[0] / 20.0, "{:?}", here.losses);
    });
}
