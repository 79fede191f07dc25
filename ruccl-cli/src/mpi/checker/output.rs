//! Passing on what the ranks print, in whole lines.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::process::Child;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use super::{Job, lock};
use crate::mpi::system;

/// The most bytes of an unfinished line that are held back.
const LONGEST_LINE: usize = 1 << 20;

/// On a terminal, an unfinished line may be a prompt. It is shown once its rank has been silent this long.
const PROMPT_DELAY: Duration = Duration::from_millis(200);

/// How the test harness begins its last line. `on_ranks` prints it too, once its body has returned.
const TEST_RESULT: &str = "test result: ";

/// For standard output and standard error, the rank whose line is unfinished there.
static OPEN_LINES: Mutex<[Option<usize>; 2]> = Mutex::new([None; 2]);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sink {
    Stdout,
    Stderr,
}

/// A rank's standard output and standard error.
pub(super) struct Output(Arc<Mutex<[Stream; 2]>>);

struct Stream {
    /// None once it has ended.
    pipe: Option<File>,
    unfinished: Vec<u8>,
    sink: Sink,
    rank: usize,
    prefix: String,
    /// The name of the test, if the lines of the test harness are to be left out.
    test: Option<String>,
    test_result: Option<Vec<u8>>,
}

impl Output {
    /// Takes the pipes of `child`, and starts a thread that passes on what comes.
    pub(super) fn start(job: &Job, rank: usize, child: &mut Child) -> io::Result<Self> {
        let is_test = job.kind.is_captured();
        let test = job.programs[rank].words.get(1).cloned().unwrap_or_default();
        let stream = |pipe: Option<OwnedFd>, sink| Stream {
            pipe: pipe.map(File::from),
            unfinished: Vec::new(),
            sink: if is_test { Sink::Stdout } else { sink },
            rank,
            prefix: if job.settings.checks.tag_output {
                format!("[{rank}] ")
            } else {
                String::new()
            },
            test: (is_test && sink == Sink::Stdout).then(|| test.to_string_lossy().into_owned()),
            test_result: None,
        };
        let streams = Arc::new(Mutex::new([
            stream(child.stdout.take().map(Into::into), Sink::Stdout),
            stream(child.stderr.take().map(Into::into), Sink::Stderr),
        ]));
        let pumped = Self(Arc::clone(&streams));
        thread::Builder::new().spawn(move || pumped.pump())?;
        Ok(Self(streams))
    }

    fn pump(&self) {
        let limit = io::stdout().is_terminal().then_some(PROMPT_DELAY);
        loop {
            let pipes = lock(&self.0).each_ref().map(Stream::descriptor);
            if pipes == [-1; 2] {
                return;
            } else if system::readable(pipes, limit) == [false; 2] && limit.is_some() {
                lock(&self.0).iter_mut().for_each(Stream::flush);
            }
            self.read(true);
        }
    }

    /// Passes on the whole lines that have come.
    pub(super) fn pass_on(&self) {
        self.read(false);
    }

    /// Passes on all that has come, once the process has ended.
    pub(super) fn finish(&self) {
        self.read(false);
        lock(&self.0).iter_mut().for_each(Stream::flush);
    }

    /// Whether the rank has printed a test's result that starts with `verdict`.
    pub(super) fn has_test_result(&self, verdict: &str) -> bool {
        lock(&self.0)[0].test_result.as_ref().is_some_and(|it| it.starts_with(verdict.as_bytes()))
    }

    /// Only the thread that waits for the pipes `may_close` them, or it could wait for a number that has
    /// been used again.
    fn read(&self, may_close: bool) {
        let streams = &mut *lock(&self.0);
        let ready =
            system::readable(streams.each_ref().map(Stream::descriptor), Some(Duration::ZERO));
        for (stream, _) in streams.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            if !stream.read() && may_close {
                stream.pipe = None;
                stream.flush();
            }
        }
    }
}

impl Stream {
    fn descriptor(&self) -> i32 {
        self.pipe.as_ref().map_or(-1, File::as_raw_fd)
    }

    /// Reads what the pipe holds, and returns whether that was anything.
    fn read(&mut self) -> bool {
        let mut buffer = vec![0; 1 << 16];
        let Some(Ok(len @ 1..)) = self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) else {
            return false;
        };
        let end = memchr::memrchr(b'\n', &buffer[..len]).map_or(0, |newline| newline + 1);
        self.unfinished.extend(&buffer[..end]);
        if end > 0 || self.unfinished.len() > LONGEST_LINE {
            self.flush();
        }
        self.unfinished.extend(&buffer[end..len]);
        true
    }

    /// Writes what it holds. If another rank's line is unfinished there, it ends that first.
    fn flush(&mut self) {
        let bytes = std::mem::take(&mut self.unfinished);
        let (open_lines, mut text) = (&mut *lock(&OPEN_LINES), Vec::new());
        let open = &mut open_lines[self.sink.index()];
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if let Some(result) = line.strip_prefix(TEST_RESULT.as_bytes()) {
                self.test_result = Some(result.to_vec());
            }
            if self.is_harness(line) {
                continue;
            }
            if *open != Some(self.rank) {
                text.extend(open.map(|_| b'\n').into_iter().chain(self.prefix.bytes()));
            }
            text.extend(line);
            *open = (!line.ends_with(b"\n")).then_some(self.rank);
        }
        self.sink.write(&text);
    }

    /// Whether `line` is one that the test harness prints around a single test.
    fn is_harness(&self, line: &[u8]) -> bool {
        let (Some(test), Ok(line)) = (&self.test, str::from_utf8(line)) else { return false };
        let line = line.trim();
        ["", ".", "running 1 test", "failures:", test].contains(&line)
            || line.starts_with(TEST_RESULT)
            || line.strip_suffix(" --- FAILED") == Some(test)
    }
}

impl Sink {
    /// Its place in [`OPEN_LINES`]. The two share one if they lead to the same file.
    fn index(self) -> usize {
        static ARE_ONE: LazyLock<bool> = LazyLock::new(|| {
            let [output, error] = [io::stdout().as_fd(), io::stderr().as_fd()].map(|descriptor| {
                let metadata = File::from(descriptor.try_clone_to_owned().ok()?).metadata().ok()?;
                Some((metadata.dev(), metadata.ino()))
            });
            output == error
        });
        usize::from(self == Self::Stderr && !*ARE_ONE)
    }

    /// A reader that has gone does not change the verdict.
    fn write(self, bytes: &[u8]) {
        let _ = match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Self::Stderr => io::stderr().write_all(bytes),
        };
    }
}

/// Ends any unfinished line on standard error, and holds back the ranks' output while the result lives.
pub(super) fn silence() -> impl Sized {
    let mut open_lines = lock(&OPEN_LINES);
    if open_lines[Sink::Stderr.index()].take().is_some() {
        Sink::Stderr.write(b"\n");
    }
    open_lines
}
