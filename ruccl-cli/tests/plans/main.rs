//! `ruccl plan`, run as its users run it.

mod commands;
mod manifest;
mod outputs;
mod runtimes;
mod safeguards;
mod synthesis;
mod topologies;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// A folder to run the program in. It is also where plans are installed, under `cache`.
struct Desk(tempfile::TempDir);

/// How a run ended, and all that it printed.
#[derive(Debug)]
struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ruccl"));
        command.current_dir(self.path()).env("RUCCL_CACHE_DIR", "cache");
        command.arg("plan").args(words.split_whitespace());
        command
    }

    /// Runs `ruccl plan WORDS`.
    fn run(&self, words: &str) -> Ran {
        self.run_on(words, None::<&str>)
    }

    fn run_on(&self, words: &str, file: Option<impl AsRef<OsStr>>) -> Ran {
        Ran::of(self.command(words).args(file))
    }

    /// Runs a line of shell, in which `ruccl` is the program.
    #[cfg(unix)]
    fn shell(&self, line: &str) -> Ran {
        let line = format!(r#"ruccl() {{ "$0" "$@"; }}; {line}"#);
        let arguments = ["-c", &line, env!("CARGO_BIN_EXE_ruccl")];
        Ran::of(Command::new("sh").args(arguments).current_dir(self.path()))
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path().join(name), text).unwrap();
    }
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { status: output.status.code().unwrap(), out, err }
    }

    /// Asserts the exit status, and that these words were printed.
    #[track_caller]
    fn ends(self, status: i32, words: &str) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        assert!(self.out.contains(words) || self.err.contains(words), "no {words:?} in {self:#?}");
        self
    }

    /// The object that `verify --json` printed for the first file.
    fn verdict(&self) -> serde_json::Value {
        serde_json::from_str::<serde_json::Value>(&self.out).unwrap()[0].take()
    }
}
