//! The MPIs as contenders, called from C in each configuration that wins some cell.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use tempfile::TempDir;

use crate::Result;
use crate::cell::{Cell, Work};
use crate::timing::Contender;

/// MPIs allocate inside calls, and this keeps the allocator from returning that memory.
const TUNABLES: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=8589934592";

/// Arguments of `unshare` that run a command with no network but loopback. Launchers listen on every
/// interface, and that of Open MPI 5 refuses loopback while it sees another.
const ON_LOOPBACK: [&str; 6] =
    ["--net", "--map-root-user", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    OpenMpi4,
    OpenMpi5,
    Mpich5,
    IntelMpi,
}

impl Peer {
    pub(crate) const ALL: [Self; 4] =
        [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich5, Self::IntelMpi];

    /// The folder that `install-peers` gives it, and its column in the data file.
    pub(crate) fn name(self) -> &'static str {
        ["open-mpi-4", "open-mpi-5", "mpich-5", "intel-mpi"][self as usize]
    }

    /// For each configuration, the flags of `mpiexec` and `NAME=value` for its environment. All move
    /// data through shared memory. None binds the ranks, which do that themselves.
    fn configurations(self, is_crowded: bool) -> Vec<String> {
        let only_if = |condition, text| if condition { text } else { "" };
        let open_mpi = |flags: &str, copies: [&str; 2]| {
            let crowded = only_if(is_crowded, "--oversubscribe --mca mpi_yield_when_idle 1");
            let common =
                format!("--allow-run-as-root --bind-to none --mca pml ob1 {flags} {crowded}");
            copies.map(|copy| format!("{common} --mca {copy}")).into()
        };
        match self {
            Self::OpenMpi4 => open_mpi(
                "--mca btl self,vader",
                ["btl_vader_single_copy_mechanism cma", "btl_vader_single_copy_mechanism none"],
            ),
            Self::OpenMpi5 => open_mpi("--mca btl self,sm", ["smsc cma", "smsc ^cma"]),
            // Its collectives spin, so a rank without a core would cost it a time slice for each call.
            Self::Mpich5 if is_crowded => Vec::new(),
            Self::Mpich5 => vec!["UCX_TLS=self,sm -launcher fork -localhost 127.0.0.1".into()],
            Self::IntelMpi => vec![format!(
                "I_MPI_FABRICS=shm I_MPI_PIN=0 {} -bootstrap fork -localhost 127.0.0.1",
                only_if(is_crowded, "I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1")
            )],
        }
    }
}

/// A peer that is on this machine, with the timing program compiled against it.
pub(crate) struct Installed {
    peer: Peer,
    prefix: PathBuf,
    folder: TempDir,
}

/// One running `mpiexec`.
pub(crate) struct MpiJob {
    pub(crate) peer: Peer,
    ranks: Mutex<Vec<BufReader<UnixStream>>>,
    mpiexec: Child,
}

impl Installed {
    /// None if `peers` has no folder for it.
    pub(crate) fn find(peer: Peer, peers: &Path) -> Result<Option<Self>> {
        let prefix = peers.join(peer.name());
        if !prefix.join("bin/mpiexec").exists() {
            return Ok(None);
        }
        let found = Self { peer, prefix: prefix.canonicalize()?, folder: TempDir::new()? };
        let (source, lib) = (found.folder.path().join("peer.c"), found.prefix.join("lib"));
        std::fs::write(&source, include_str!("peer.c"))?;
        let mut cc = Command::new("cc");
        cc.arg("-O3").arg(source).arg("-o").arg(found.program());
        cc.arg("-I").arg(found.prefix.join("include")).arg("-L").arg(&lib);
        cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&lib).arg("-lmpi");
        match cc.status() {
            Ok(status) if status.success() => Ok(Some(found)),
            _ => Err(format!("cannot compile against {}", prefix.display()).into()),
        }
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("peer")
    }

    /// Starts every configuration for `ranks`, with buffers of `capacity` elements.
    pub(crate) fn start(&self, ranks: usize, capacity: usize) -> Result<Vec<MpiJob>> {
        let configurations = self.peer.configurations(ranks > crate::cores());
        configurations.iter().map(|words| self.launch(ranks, capacity, words)).collect()
    }

    fn launch(&self, ranks: usize, capacity: usize, configuration: &str) -> Result<MpiJob> {
        let socket = self.folder.path().join("socket");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let words = configuration.split_whitespace();
        let path = format!("{}/bin:{}:/usr/sbin", self.prefix.display(), std::env::var("PATH")?);
        let mpiexec = Command::new("unshare")
            .args(ON_LOOPBACK)
            .arg(self.prefix.join("bin/mpiexec"))
            .args(words.clone().filter(|word| !word.contains('=')))
            .args(["-n", &ranks.to_string()])
            .args([&self.program(), &socket])
            .arg(capacity.to_string())
            .envs(words.filter_map(|word| word.split_once('=')))
            .envs([("GLIBC_TUNABLES", TUNABLES), ("PATH", &path)])
            .env("I_MPI_ROOT", &self.prefix)
            .stdin(Stdio::null())
            .spawn()?;
        let mut job = MpiJob { peer: self.peer, ranks: Mutex::default(), mpiexec };
        let connected = job.ranks.get_mut().expect("it has never been locked");
        while connected.len() < ranks {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_nonblocking(false)?;
                    connected.push(BufReader::new(stream));
                }
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if job.mpiexec.try_wait()?.is_some() => {
                    let name = self.peer.name();
                    return Err(format!("{name} ended at its start, with {configuration}").into());
                }
                Err(_) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
        std::fs::remove_file(socket)?;
        Ok(job)
    }
}

impl MpiJob {
    /// This configuration with its ranks bound to cores and, if there are too few of those, unbound.
    pub(crate) fn contenders(&self, cell: Cell) -> Vec<Contender<'_>> {
        let Some(work) = Work::WITH_PEERS.iter().position(|&work| work == cell.work) else {
            return Vec::new();
        };
        let contender = |binds: u8| -> Contender<'_> {
            let share = cell.share::<f32>();
            Box::new(move |calls| self.ask(&format!("{work} {share} {calls} {binds}\n")))
        };
        (u8::from(cell.ranks <= crate::cores())..=1).map(contender).collect()
    }

    /// The time of the slowest rank.
    fn ask(&self, request: &str) -> Result<Duration> {
        let ranks = &mut *self.ranks.lock().expect("no contender has panicked");
        for rank in &mut *ranks {
            rank.get_mut().write_all(request.as_bytes())?;
        }
        let mut slowest = Duration::ZERO;
        for rank in ranks {
            let mut answer = String::new();
            if rank.read_line(&mut answer)? == 0 {
                return Err(format!("{} ended in the middle of a run", self.peer.name()).into());
            }
            slowest = slowest.max(Duration::try_from_secs_f64(answer.trim().parse()?)?);
        }
        Ok(slowest)
    }
}

impl Drop for MpiJob {
    fn drop(&mut self) {
        // The ranks finish when their sockets close.
        self.ranks = Mutex::default();
        let _ = self.mpiexec.wait();
    }
}
