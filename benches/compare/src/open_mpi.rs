//! Open MPI as a contender, called from C in each configuration that wins some cell.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ruccl_inprocess::Collective;
use tempfile::TempDir;

use crate::Result;
use crate::cell::{Cell, Contender};

const COMMON_FLAGS: &str = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";
const OVERSUBSCRIBED: &str = "--oversubscribe --mca mpi_yield_when_idle 1";
/// Open MPI allocates inside calls, and this keeps the allocator from returning that memory.
const TUNABLES: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8589934592";

/// The compiled timing program.
pub(crate) struct OpenMpi {
    folder: TempDir,
}

/// One running `mpirun`.
pub(crate) struct MpiJob {
    ranks: Vec<BufReader<UnixStream>>,
    mpirun: Child,
}

impl OpenMpi {
    pub(crate) fn build() -> Result<Self> {
        let built = Self { folder: TempDir::new()? };
        let source = built.folder.path().join("open_mpi.c");
        std::fs::write(&source, include_str!("open_mpi.c"))?;
        let status =
            Command::new("mpicc").arg("-O3").arg(source).arg("-o").arg(built.program()).status();
        match status {
            Ok(status) if status.success() => Ok(built),
            _ => Err("cannot compile with mpicc; install openmpi-bin and libopenmpi-dev".into()),
        }
    }

    pub(crate) fn version() -> Result<String> {
        let output = Command::new("mpirun").arg("--version").output()?;
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(text
            .lines()
            .next()
            .and_then(|line| line.split(' ').next_back())
            .unwrap_or("?")
            .to_owned())
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("open_mpi")
    }

    /// Starts every configuration for `ranks`, with buffers of `capacity` elements.
    pub(crate) fn start(&self, ranks: usize, capacity: usize) -> Result<Vec<MpiJob>> {
        let placements = if ranks <= crate::cores() {
            vec!["--bind-to core".to_owned()]
        } else {
            let bindings = ["--bind-to none", "--map-by core --bind-to core:overload-allowed"];
            bindings.map(|binding| format!("{OVERSUBSCRIBED} {binding}")).into()
        };
        let flags = placements.iter().flat_map(|placement| {
            ["cma", "none"].map(|copy| {
                format!("{COMMON_FLAGS} {placement} --mca btl_vader_single_copy_mechanism {copy}")
            })
        });
        flags.map(|flags| self.launch(ranks, capacity, &flags)).collect()
    }

    fn launch(&self, ranks: usize, capacity: usize, flags: &str) -> Result<MpiJob> {
        let socket = self.folder.path().join("socket");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let is_root = self.folder.path().metadata()?.uid() == 0;
        let mpirun = Command::new("mpirun")
            .args(is_root.then_some("--allow-run-as-root"))
            .args(flags.split(' '))
            .args(["-n", &ranks.to_string()])
            .args([&self.program(), &socket])
            .arg(capacity.to_string())
            .env("GLIBC_TUNABLES", TUNABLES)
            .stdin(Stdio::null())
            .spawn()?;
        let mut job = MpiJob { ranks: Vec::new(), mpirun };
        while job.ranks.len() < ranks {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_nonblocking(false)?;
                    job.ranks.push(BufReader::new(stream));
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if job.mpirun.try_wait()?.is_some() => {
                    return Err(format!("mpirun {flags} ended before its ranks started").into());
                }
                Err(_) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        std::fs::remove_file(socket)?;
        Ok(job)
    }
}

impl MpiJob {
    /// This configuration as a contender, if the C program has the operation.
    pub(crate) fn contender(&mut self, cell: Cell) -> Option<Contender<'_>> {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
        let known = [AllReduce, ReduceScatter, AllGather, Broadcast { root: 0 }, AllToAll];
        let operation = known.iter().position(|&collective| collective == cell.collective)?;
        Some(Box::new(move |calls| {
            let request =
                format!("{operation} {} {calls} {}\n", cell.share::<f32>(), u8::from(cell.rewrite));
            for rank in &mut self.ranks {
                rank.get_mut().write_all(request.as_bytes())?;
            }
            let mut slowest = Duration::ZERO;
            for rank in &mut self.ranks {
                let mut answer = String::new();
                rank.read_line(&mut answer)?;
                slowest = slowest.max(Duration::try_from_secs_f64(answer.trim().parse()?)?);
            }
            Ok(slowest)
        }))
    }
}

impl Drop for MpiJob {
    fn drop(&mut self) {
        // The ranks finish when their sockets close.
        self.ranks.clear();
        let _ = self.mpirun.wait();
    }
}
