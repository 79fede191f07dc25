//! The tests that run both on the simulated driver and on real GPUs, however many there are.

pub(crate) mod numbers;
pub(crate) mod shapes;
pub(crate) mod streams;
pub(crate) mod training;

use ruccl_cuda::CudaDevice;
use ruccl_inprocess::{InProcessCollective, Result};

/// Calls `$define!(module::test)` for each of them.
macro_rules! for_each_test {
    ($define:ident) => {
        $define! {
            numbers::every_type_and_operator_has_the_cpus_bits,
            numbers::eight_ranks_on_one_gpu_have_the_cpus_bits,
            numbers::results_that_other_libraries_get_wrong_are_right,
            numbers::the_partial_sums_of_a_mean_stay_finite,
            shapes::views_work_at_every_alignment_and_leave_their_surroundings_alone,
            shapes::the_buckets_of_one_buffer_may_be_in_flight_together,
            shapes::ranks_may_mix_host_and_device_memory,
            shapes::host_memory_may_be_both_input_and_output,
            shapes::tables_too_large_for_a_launchs_parameters_work,
            shapes::elements_beyond_four_gibibytes_are_reached,
            streams::calls_are_ordered_on_every_kind_of_stream,
            streams::slices_of_other_streams_are_handed_over_and_back,
            streams::buffers_move_between_threads_with_per_thread_streams,
            streams::slices_of_per_thread_streams_enter_and_leave_a_world,
            streams::work_on_per_thread_streams_is_ordered_where_threads_start_and_end,
            streams::non_blocking_calls_overlap_other_work,
            streams::disjoint_groups_and_messages_run_at_the_same_time,
            streams::a_dropped_future_gives_its_message_back_to_a_receive_on_the_device,
            training::a_comparison_with_one_rank_reads_buffers_on_the_device,
            training::one_training_step_gives_equal_results_on_cpu_and_cuda
        }
    };
}
pub(crate) use for_each_test;

/// `ranks` ranks, spread over the GPUs.
pub(crate) fn group(ranks: usize) -> Result<InProcessCollective<CudaDevice>> {
    InProcessCollective::new(CudaDevice::for_ranks(ranks)?)
}

/// Whole numbers that differ from rank to rank and from place to place.
pub(crate) fn ramp(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (1000 * rank + index) as i32).collect()
}

/// The sum of the first `ranks` ramps.
pub(crate) fn ramp_sum(ranks: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (0..ranks).map(|rank| (1000 * rank + index) as i32).sum()).collect()
}

pub(crate) type TestResult = Result<(), Box<dyn std::error::Error>>;
