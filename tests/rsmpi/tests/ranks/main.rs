//! Programs on the stock `mpi` crate: right ones pass, and wrong ones get their reports.

mod arguments;
mod correct;
mod mistakes;
mod raw;

use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

/// Runs `body` on `ranks` ranks, with the world and the rank's number.
fn on_world(ranks: usize, body: impl Fn(&mut SimpleCommunicator, i32) + Sync) {
    ruccl_rsmpi::on_ranks(ranks, || {
        let universe = mpi::initialize().unwrap();
        body(&mut universe.world(), universe.world().rank());
    });
}

/// Checks that `test` fails with a report that has `parts`, in order. In them `@` and a word stand for
/// the place of the nearest line above the call that ends with that word as a comment.
#[track_caller]
fn assert_reports(test: impl FnOnce(), parts: &[&str]) {
    let panic =
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(test)).expect_err("it passed");
    let (report, caller) = (panic.downcast::<String>().unwrap(), std::panic::Location::caller());
    let source = std::fs::read_to_string(caller.file()).unwrap();
    let place = |mark: &str| {
        let lines = (1..caller.line()).zip(source.lines());
        let (line, _) =
            lines.filter(|(_, text)| text.ends_with(&format!("// {mark}"))).last().unwrap();
        format!("at {}:{line}", caller.file())
    };
    parts.iter().fold(&report[..], |rest, part| {
        let part = part
            .split_once('@')
            .map_or(part.to_string(), |(text, mark)| text.to_owned() + &place(mark));
        rest.split_once(&part).unwrap_or_else(|| panic!("no {part:?} in its place in:\n{report}")).1
    });
}
