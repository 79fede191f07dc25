//! ruccl under the names `mpiexec` and `mpirun`, which are on the path of the programs and tests that it runs.

use std::ffi::OsString;
use std::path::Path;

use ruccl_core::MAX_RANKS;

use super::checker::{Job, Kind, Program};
use super::settings::Settings;
use crate::exit::{Failure, Outcome, Status};

pub(super) const NAMES: [&str; 2] = ["mpiexec", "mpirun"];

/// The options of Open MPI, MPICH and Intel MPI that mean nothing on one machine, by their number of values.
const IGNORED: [&[&str]; 3] = [
    &[
        "allow-run-as-root",
        "oversubscribe",
        "use-hwthread-cpus",
        "report-bindings",
        "display-map",
        "q",
        "quiet",
        "v",
        "verbose",
        "envall",
        "genvall",
    ],
    &[
        "bind-to",
        "map-by",
        "rank-by",
        "H",
        "host",
        "hosts",
        "hostfile",
        "machinefile",
        "f",
        "launcher",
        "iface",
        "timeout",
    ],
    &["mca", "gmca", "prtemca", "pmixmca"],
];

/// Whether a program that was started under this `name` is to act as a launcher.
pub(crate) fn is_launcher(name: &OsString) -> bool {
    Path::new(name).file_name().is_some_and(|name| NAMES.iter().any(|launcher| name == *launcher))
}

pub(crate) fn launch(arguments: &[OsString]) -> Outcome {
    if let [only] = arguments
        && ["--version", "-version", "-V"].iter().any(|option| only == option)
    {
        println!("mpiexec (ruccl) {}", env!("CARGO_PKG_VERSION"));
        return Ok(Status::Good);
    }
    let mut settings = Settings::inherited()?;
    let programs = parse(arguments, &mut settings.checks.tag_output).map_err(Failure::trouble)?;
    Job::new(Kind::Program, programs, settings, None)?.run()
}

/// The program of each rank. A `:` separates the options and the program of one set of ranks from the next.
fn parse(arguments: &[OsString], tags_output: &mut bool) -> Result<Vec<Program>, String> {
    let (mut programs, mut for_all) = (Vec::new(), Vec::new());
    for mut rest in arguments.split(|word| word == ":") {
        let (mut program, mut ranks) = (Program::default(), None);
        while let Some(option) = rest.first().and_then(|word| word.to_str()?.strip_prefix('-')) {
            rest = &rest[1..];
            let option = option.trim_start_matches('-');
            let (option, mut joined) =
                option.split_once('=').map_or((option, None), |it| (it.0, Some(it.1)));
            let mut value = || {
                let value =
                    joined.take().map(OsString::from).or_else(|| rest.split_off_first().cloned());
                value.ok_or_else(|| format!("-{option} needs a value"))
            };
            match option {
                "" => break,
                "n" | "np" | "c" => ranks = Some(count(&value()?)?),
                // There is one node.
                "N" | "npernode" | "ppn" | "perhost" => ranks = ranks.or(Some(count(&value()?)?)),
                "wdir" | "wd" => program.folder = Some(value()?.into()),
                "env" => program.variables.push((value()?, value()?)),
                "genv" => for_all.push((value()?, value()?)),
                // Without a value it passes a variable on, as happens to all.
                "x" => {
                    let setting = value()?.to_string_lossy().into_owned();
                    for_all.extend(
                        setting.split_once('=').map(|(name, value)| (name.into(), value.into())),
                    );
                }
                "tag-output" | "l" | "prepend-rank" => *tags_output = true,
                _ => {
                    let values = IGNORED.iter().position(|options| options.contains(&option));
                    let values =
                        values.ok_or_else(|| format!("ruccl's mpiexec has no option -{option}"))?;
                    (0..values).try_for_each(|_| value().map(drop))?;
                }
            }
        }
        if rest.is_empty() {
            return Err("there is no program to run".to_owned());
        }
        program.words = rest.to_vec();
        programs.extend(vec![program; ranks.unwrap_or(1)]);
    }
    programs.iter_mut().for_each(|program| program.variables.extend(for_all.iter().cloned()));
    count(&programs.len().to_string().into()).map(|_| programs)
}

fn count(text: &OsString) -> Result<usize, String> {
    let ranks =
        text.to_str().and_then(|text| text.parse().ok()).filter(|it| (1..=MAX_RANKS).contains(it));
    ranks.ok_or_else(|| format!("{text:?} is not a number of ranks from 1 to {MAX_RANKS}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's variables and words.
    fn parsed(line: &str) -> Result<Vec<String>, String> {
        let programs = parse(&Vec::from_iter(line.split(' ').map(OsString::from)), &mut false)?;
        let show = |program: Program| {
            let variables =
                program.variables.iter().map(|it| format!("{}={}", it.0.display(), it.1.display()));
            let words = program.words.iter().map(|word| word.display().to_string());
            Vec::from_iter(variables.chain(words)).join(" ")
        };
        Ok(programs.into_iter().map(show).collect())
    }

    #[test]
    fn the_options_of_common_launchers_are_understood() {
        let open_mpi =
            "--oversubscribe --mca btl self,vader --bind-to=none -x A=1 -x B -np 2 solver -n 5";
        assert_eq!(parsed(open_mpi).unwrap(), ["A=1 solver -n 5"; 2]);
        let mpich = "-genv A 1 -n 1 -env B 2 leader : -n 2 -- worker -x";
        assert_eq!(parsed(mpich).unwrap(), ["B=2 A=1 leader", "A=1 worker -x", "A=1 worker -x"]);
        assert_eq!(["-N 3 a", "-n 2 -ppn 4 a"].map(|line| parsed(line).unwrap().len()), [3, 2]);
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        let cases = [
            ("-n 0 a", "\"0\" is not a number of ranks"),
            ("-n 2000 a : -n 2000 b", "\"4000\" is not a number of ranks"),
            ("-n", "-n needs a value"),
            ("-n 2", "no program"),
            ("--frobnicate a", "no option -frobnicate"),
        ];
        cases
            .iter()
            .for_each(|(line, cause)| assert!(parsed(line).unwrap_err().contains(cause), "{line}"));
    }
}
