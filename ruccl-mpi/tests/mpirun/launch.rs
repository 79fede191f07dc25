//! Running one test of this program as every rank of a job.

use std::process::{Command, Output};

use mpi::Threading;
use ruccl_mpi::{Comm, MpiWorld, Result};

/// Set for the processes of a job.
pub(crate) const INSIDE: &str = "RUCCL_TEST_RANK";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Transport {
    SharedMemory,
    Tcp,
}

pub(crate) fn is_rank() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// The name of the test in which `closure` was written.
pub(crate) fn test_name<F>(_closure: &F) -> &'static str {
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    path.split_once("::").unwrap().1
}

/// Runs the test in which `closure` was written under Open MPI, on this machine alone.
pub(crate) fn launch<F>(closure: &F, ranks: usize, transport: Transport) -> Output {
    // A job that ends removes Open MPI's session folder, even under one that is starting.
    let folder = tempfile::tempdir().unwrap();
    let job = mpirun(closure, ranks, transport).env("TMPDIR", folder.path()).output();
    job.expect("these tests need Open MPI's mpirun")
}

/// The command that [`launch`] runs.
pub(crate) fn mpirun<F>(closure: &F, ranks: usize, transport: Transport) -> Command {
    let test = test_name(closure);
    let btl = match transport {
        Transport::SharedMemory => "self,vader",
        Transport::Tcp => "self,tcp",
    };
    let mut mpirun = Command::new("mpirun");
    if is_root() {
        mpirun.arg("--allow-run-as-root");
    }
    mpirun.args(["--oversubscribe", "--bind-to", "none", "--timeout", "300"]);
    mpirun.args(["--mca", "pml", "ob1", "--mca", "btl", btl, "--mca", "mpi_yield_when_idle", "1"]);
    mpirun.args(["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]);
    mpirun.args(["-n", &ranks.to_string()]).arg(std::env::current_exe().unwrap());
    mpirun.args(["--exact", test, "--include-ignored", "--nocapture"]).env(INSIDE, "1");
    mpirun
}

fn is_root() -> bool {
    Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout.trim_ascii() == b"0")
}

/// Runs `body` in every process of a job of each size, on each transport, with MPI initialised.
pub(crate) fn in_jobs(sizes: &[usize], transports: &[Transport], body: impl Fn()) {
    const DONE: &str = "[rank done]";
    if is_rank() {
        let universe = mpi::initialize_with_threading(Threading::Multiple).unwrap();
        // After a failed assertion outside a run, finalising would wait for the other ranks.
        let universe = std::mem::ManuallyDrop::new(universe);
        body();
        drop(std::mem::ManuallyDrop::into_inner(universe));
        return println!("{DONE}");
    }
    for &ranks in sizes {
        for &transport in transports {
            let Output { status, stdout, stderr } = launch(&body, ranks, transport);
            let said = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
            let passed = status.success() && said.matches(DONE).count() == ranks;
            assert!(passed, "{ranks} ranks on {transport:?} ended with {status}:\n{said}");
        }
    }
}

/// Runs `body` in every process of a job, and returns the job's standard error outside that job.
pub(crate) fn standard_error(ranks: usize, body: impl Fn()) -> Option<String> {
    if is_rank() {
        in_job(ranks, body);
        return None;
    }
    let job = launch(&body, ranks, Transport::SharedMemory);
    let said = String::from_utf8_lossy(&job.stderr).into_owned();
    assert!(job.status.success(), "{said}");
    Some(said)
}

pub(crate) const BOTH: &[Transport] = &[Transport::SharedMemory, Transport::Tcp];

/// Like [`in_jobs`], for one size, on shared memory.
pub(crate) fn in_job(ranks: usize, body: impl Fn()) {
    in_jobs(&[ranks], &[Transport::SharedMemory], body);
}

/// Runs `body` in a world with the default settings, which must fail on the ranks that it gives a fatal
/// error, since no shrink follows.
pub(crate) fn run_to_fatal_error(body: impl FnOnce(Comm) -> Result<()>) {
    let mut own = None;
    let result = MpiWorld::cpu().run(|comm| {
        own = Some(body(comm));
        Ok(())
    });
    own.unwrap().unwrap();
    assert!(result.as_ref().err().is_none_or(|error| error.kind().is_fatal()), "{result:?}");
}

/// Runs `body` in a world with the default settings.
pub(crate) fn run<R>(body: impl FnOnce(Comm) -> Result<R>) -> R {
    MpiWorld::cpu().run(body).unwrap()
}
