//! Running the tests of one test executable, which cargo gives to ruccl as its runner.
//!
//! A process can initialize MPI only once, so each test gets its own. If a test initializes MPI, its
//! checker starts the other ranks.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::Instant;
use std::{env, fs, thread};

use super::checker::{Job, Kind, NOTE, Program, STARTED};
use super::commands::{cannot_start, output};
use super::settings::Settings;
use crate::exit::{Failure, Outcome, Status};
use crate::output::stdout_or_nowhere;

/// Only an executable with the standard harness reads this variable. Cargo does not tell a runner which
/// have one.
const HARNESS_MARK: &str = "RUST_TEST_THREADS";

/// rustdoc may merge doctests into one executable. For each doctest that starts the program which this
/// variable names, with its own arguments and with [`DOCTEST_NUMBER`] set.
const DOCTEST_PROGRAM: &str = "RUSTDOC_DOCTEST_BIN_PATH";
const DOCTEST_NUMBER: &str = "RUSTDOC_DOCTEST_RUN_NB_TEST";

struct Harness<'a> {
    ranks: usize,
    executable: &'a OsString,
    arguments: &'a [OsString],
}

/// Runs the tests of `words`, which are an executable and its arguments, on so many `ranks`.
pub(super) fn run(ranks: usize, words: &[OsString]) -> Outcome {
    let harness = Harness { ranks, executable: &words[0], arguments: &words[1..] };
    let code = fs::read(harness.executable)?;
    let reads = |variable: &str| memchr::memmem::find(&code, variable.as_bytes()).is_some();
    if reads(DOCTEST_PROGRAM) {
        if env::var_os(DOCTEST_NUMBER).is_none() {
            // Each doctest then comes back here.
            let mut merged = Command::new(harness.executable);
            let error = merged
                .args(env::args_os().skip(1))
                .env(DOCTEST_PROGRAM, env::current_exe()?)
                .exec();
            return Err(cannot_start(&merged, &error));
        }
    } else if reads(HARNESS_MARK) && !harness.has(&["--list", "--help", "-h"]) && harness.can_list()
    {
        return harness.run();
    }
    drop(code);
    let programs = vec![Program { words: words.to_vec(), ..Program::default() }; ranks];
    Job::new(Kind::WholeTest, programs, Settings::inherited()?, None)?.run()
}

impl Harness<'_> {
    fn has(&self, options: &[&str]) -> bool {
        self.arguments.iter().any(|argument| options.iter().any(|option| argument == option))
    }

    /// Whether it answers `--list` as the standard harness does. A test's own `main` may read the variable too.
    fn can_list(&self) -> bool {
        let listed = Command::new(self.executable).arg("--list").stdin(Stdio::null()).output();
        let is_list = |line: &str| line.ends_with(": test") || line.starts_with("0 tests, ");
        listed.is_ok_and(|listed| String::from_utf8_lossy(&listed.stdout).lines().any(is_list))
    }

    /// The names of the tests that pass the filters, and these `options`.
    fn list(&self, options: &[&str]) -> Result<BTreeSet<String>, Failure> {
        let mut command = Command::new(self.executable);
        let list = output(
            command.arg("--list").args(options).args(self.arguments),
            "cannot list the tests",
        )?;
        let list = String::from_utf8_lossy(&list);
        let names = list
            .lines()
            .filter_map(|it| it.strip_suffix(": test").or(it.strip_suffix(": benchmark")));
        Ok(names.map(str::to_owned).collect())
    }

    /// How many tests run at once.
    fn threads(&self) -> usize {
        let words =
            self.arguments.iter().filter_map(|word| word.to_str()).flat_map(|word| word.split('='));
        let given = words.skip_while(|&word| word != "--test-threads").nth(1).map(str::to_owned);
        let threads =
            given.or_else(|| env::var("RUST_TEST_THREADS").ok()).and_then(|it| it.parse().ok());
        threads.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from)
    }

    fn run(&self) -> Outcome {
        let (start, tests) = (Instant::now(), self.list(&[])?);
        let runs_ignored = self.has(&["--ignored", "--include-ignored"]);
        let ignored = if runs_ignored { BTreeSet::new() } else { self.list(&["--ignored"])? };
        let mut out = stdout_or_nowhere();
        writeln!(out, "\nrunning {} test{}", tests.len(), if tests.len() == 1 { "" } else { "s" })?;
        if !self.has(&["-q", "--quiet"]) {
            ignored.iter().try_for_each(|test| writeln!(out, "test {test} ... ignored"))?;
        }

        let (queue, failures) = (Mutex::new(tests.difference(&ignored)), Mutex::new(Vec::new()));
        let work = || -> Result<(), Failure> {
            while let Some(test) = queue.lock().ok().and_then(|mut queue| queue.next()) {
                let failure = self.show(test, &self.run_test(test)?)?;
                failures
                    .lock()
                    .iter_mut()
                    .for_each(|all| all.extend(failure.clone().map(|it| (test, it))));
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers =
                Vec::from_iter((0..self.threads().min(tests.len())).map(|_| scope.spawn(work)));
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("a worker does not panic"))
        })?;

        let mut failures = failures.into_inner().unwrap_or_default();
        failures.sort();
        if !failures.is_empty() {
            writeln!(out, "\nfailures:")?;
            for (test, text) in &failures {
                // The test's own text goes out as it was printed.
                write!(io::stdout(), "\n---- {test} ----\n{text}")?;
            }
            writeln!(out, "\nfailures:")?;
            failures.iter().try_for_each(|(test, _)| writeln!(out, "    {test}"))?;
        }
        let (failed, ignored, seconds) =
            (failures.len(), ignored.len(), start.elapsed().as_secs_f64());
        let (verdict, passed) =
            (if failed == 0 { "ok" } else { "FAILED" }, tests.len() - failed - ignored);
        writeln!(
            out,
            "\ntest result: {verdict}. {passed} passed; {failed} failed; {ignored} ignored; finished in {seconds:.2}s\n"
        )?;
        Ok(if failed == 0 { Status::Good } else { Status::Wrong })
    }

    /// The ranks' output is on standard output, and the checker's on standard error.
    fn run_test(&self, test: &str) -> Result<Output, Failure> {
        let mut checker = Command::new(env::current_exe()?);
        checker.args([
            "mpi",
            "test-ranks",
            "--if-initialized",
            "-n",
            &self.ranks.to_string(),
            "--",
        ]);
        checker.arg(self.executable).args([
            test,
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--quiet",
        ]);
        if self.has(&["--nocapture", "--no-capture"]) {
            checker.stdout(Stdio::inherit());
        }
        checker.output().map_err(|error| cannot_start(&checker, &error))
    }

    /// Prints the line of a test that has ended, and its notes. If it failed, it returns what it printed.
    fn show(&self, test: &str, ended: &Output) -> io::Result<Option<String>> {
        let [printed, report] =
            [&ended.stdout, &ended.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let (ranks, report) = match (report.strip_prefix(STARTED), self.ranks) {
            (Some(report), 1) => (" on 1 rank".to_owned(), report),
            (Some(report), ranks) => (format!(" on {ranks} ranks"), report),
            (None, _) => (String::new(), &*report),
        };
        let (text, has_passed) = (printed.into_owned() + report, ended.status.success());
        let shown = match (has_passed, self.has(&["--show-output"])) {
            (true, true) => text.clone(),
            (true, false) => notes_in(&text),
            (false, _) => String::new(),
        };
        if !(has_passed && shown.is_empty() && self.has(&["-q", "--quiet"])) {
            let verdict = if has_passed { "ok" } else { "FAILED" };
            let lines = format!("test {test} ... {verdict}{ranks}\n{shown}");
            crate::output::unless_closed(io::stdout().write_all(lines.as_bytes()), ())?;
        }
        Ok((!has_passed).then_some(text))
    }
}

/// The checkers' notes among what a test has printed. A test may have started checkers of its own.
fn notes_in(text: &str) -> String {
    let mut is_note = false;
    let notes = text.split_inclusive('\n').filter(|line| {
        is_note = line.starts_with(NOTE) || is_note && line.starts_with("  ");
        is_note
    });
    notes.collect()
}
