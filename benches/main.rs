//! `cargo bench -p ruccl-benches`, followed by a filter such as `kernel` or `all-reduce`.

mod kernel;
mod operations;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    kernel::fold(&mut criterion);
    operations::collectives(&mut criterion);
    operations::send_recv(&mut criterion);
    criterion.final_summary();
}
