//! `ruccl plan verify`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ruccl_plan::formats::{self, Content, FormatError, Report, Runtime};
use ruccl_plan::{Goal, Quoted};
use serde_json::{Value, json};

use super::shared::{Expectation, Unchecked, counted, summary};
use crate::exit::{Outcome, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Plan files in any format.
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print a JSON array, with an object for each file.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    expectation: Expectation,
    #[command(flatten)]
    unchecked: Unchecked,
    /// Also check that this runtime can load and finish it: msccl, rccl, msccl-executor or mscclpp.
    #[arg(long)]
    runtime: Option<Runtime>,
}

type Verdict = Result<Report, FormatError>;

impl Args {
    pub(super) fn run(self, out: &mut dyn Write) -> Outcome {
        let mut options = self.expectation.options()?;
        options.runtime = self.runtime;
        let (mut status, mut objects) = (Status::Good, Vec::new());
        for file in &self.files {
            let verdict = formats::read_file(file, &options);
            status = status.max(self.status(&verdict));
            if self.json {
                objects.push(to_json(file, &verdict));
            } else {
                print(file, &verdict, out)?;
            }
        }
        if self.json {
            writeln!(out, "{:#}", Value::Array(objects))?;
        }
        Ok(status)
    }

    fn status(&self, verdict: &Verdict) -> Status {
        match verdict.as_ref().map(Report::plan) {
            Ok(Ok(plan)) if !self.unchecked.admits(plan) => Status::Trouble,
            Ok(_) => Status::Good,
            Err(error) => error.into(),
        }
    }
}

fn is_unchecked(report: &Report) -> bool {
    report.plan().is_ok_and(|plan| !plan.spec().goal.has_result())
}

fn word(verdict: &Verdict) -> &'static str {
    match verdict {
        Ok(report) if is_unchecked(report) => "unchecked",
        Ok(_) => "valid",
        Err(error) if error.kind().is_wrong_plan() => "invalid",
        Err(error) if error.kind() == formats::FormatErrorKind::Unsupported => "unsupported",
        Err(_) => "unreadable",
    }
}

fn print(file: &Path, verdict: &Verdict, out: &mut dyn Write) -> io::Result<()> {
    write!(out, "{}: {}: ", file.display(), word(verdict))?;
    let report = match verdict {
        Ok(report) => report,
        Err(error) => {
            if let Some((line, column)) = error.position() {
                write!(out, "line {line}, column {column}: ")?;
            }
            return writeln!(out, "{}", error.message());
        }
    };
    writeln!(out, "{}, {}", report.format, describe(&report.content))?;
    for warning in &report.warnings {
        writeln!(out, "  warning: {warning}")?;
    }
    if is_unchecked(report) {
        writeln!(out, "  {}", Unchecked::ADVICE)?;
    }
    Ok(())
}

fn describe(content: &Content) -> String {
    match content {
        Content::Plan(plan) => summary(plan),
        Content::Topology(topology) => {
            format!(
                "the topology {} of {}",
                Quoted(topology.name()),
                counted(topology.ranks(), "rank")
            )
        }
        _ => "a collective, without an algorithm".to_owned(),
    }
}

fn to_json(file: &Path, verdict: &Verdict) -> Value {
    let mut object = json!({ "file": file.to_string_lossy(), "verdict": word(verdict) });
    match verdict {
        Ok(report) => {
            object["format"] = report.format.to_string().into();
            object["warnings"] = report.warnings.clone().into();
            object["plan"] = report.plan().map_or(Value::Null, plan_json);
        }
        Err(error) => {
            let (line, column) = error.position().unzip();
            let kind = error.kind().to_string();
            object["error"] =
                json!({ "kind": kind, "message": error.message(), "line": line, "column": column });
        }
    }
    object
}

fn plan_json(plan: &ruccl_plan::Plan) -> Value {
    let (spec, schedule) = (plan.spec(), plan.schedule());
    let (collective, root) = match spec.goal {
        Goal::Standard(collective) => (collective.to_string(), collective.root()),
        _ => ("custom".to_owned(), None),
    };
    json!({
        "name": spec.name,
        "collective": collective,
        "root": root,
        "result_checked": spec.goal.has_result(),
        "ranks": spec.ranks,
        "in_place": spec.in_place,
        "chunks_per_share": schedule.chunks_per_share,
        "steps": schedule.steps.len(),
    })
}
