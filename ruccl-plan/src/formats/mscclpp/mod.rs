//! The JSON of MSCCL++ 0.8 and later: thread blocks that use one-sided access and signals.

mod coarsen;
mod export;
mod model;
mod operations;
mod quirks;
mod scope;
mod subdivision;
mod translate;

use model::File;
use subdivision::Subdivision;

use super::{Export, FormatError, FormatErrorKind, ReadOptions, Result, Runtime, purpose};
use crate::layout::Layout;
use crate::{Area, Collective, Plan, Schedule};

pub(super) fn read(text: &str, options: &ReadOptions) -> Result<(Plan, Vec<String>)> {
    let file = File::parse(text)?;
    let frame = frame(&file, options)?;
    let plan = prove(&file, &frame, Subdivision::one_pass(&file)?)?;
    if let Some(subdivision) = Subdivision::several_passes(&file)? {
        prove(&file, &frame, subdivision).map_err(|error| {
            error.noting("on messages so large that its pipelines make several passes")
        })?;
    }
    let mut warnings = quirks::warnings(&file);
    let thread_race = thread_race(&file, &frame)?;
    warnings.extend(thread_race.clone());
    if let Some(runtime) = options.runtime {
        runtime
            .require(&Vec::from_iter(quirks::objections(&file).into_iter().chain(thread_race)))?;
        warnings.extend(purpose::only_for_root(&plan));
    }
    warnings.extend(purpose::overwrites_input(&plan));
    warnings.extend(purpose::misspelt(&file.collective));
    Ok((plan, warnings))
}

/// Whether `text` has the objects of a plan. Other programs' files have a key `gpus` too.
pub(super) fn is_plan(text: &str) -> bool {
    File::parse(text).is_ok()
}

/// `original` is the JSON that `plan` was read from. It is kept if the runtime can run it.
pub(super) fn write(plan: &Plan, original: Option<&str>) -> Result<Export> {
    let can_stay = |text: &&str| {
        let again = read(text, &ReadOptions::default().with_runtime(Runtime::Mscclpp));
        again.is_ok_and(|(again, _)| again.spec().goal == plan.spec().goal)
    };
    if let Some(text) = original.filter(can_stay) {
        return Ok(Export { text: text.to_owned(), warnings: Vec::new() });
    }
    let (file, mut warnings) = export::export(plan)?;
    Runtime::Mscclpp.require(&quirks::objections(&file))?;
    warnings.extend(purpose::losses(plan, "MSCCL++ JSON").chain(purpose::overwrites_input(plan)));
    Ok(Export { text: file.print()?, warnings })
}

/// The collective, unless the file leaves it or its root open.
fn stated_collective(file: &File) -> Option<Collective> {
    let extra = || file.ruccl_collective.as_deref()?.parse().ok();
    purpose::with_stated_root(
        purpose::collective_called(&file.collective).or_else(extra)?,
        file.ruccl_root,
    )
}

/// How many times the size that the runtime measures goes into the larger buffer. It measures the
/// input of everything but an all-gather.
fn size_scale(layout: &Layout) -> u64 {
    match layout.goal.standard() {
        Some(Collective::Gather { .. }) => layout.ranks as u64,
        _ => 1,
    }
}

fn prove(file: &File, frame: &Schedule, subdivision: Subdivision) -> Result<Plan> {
    translate::translate(file, frame, subdivision)?.prove(|steps| {
        let (steps, cuts) = coarsen::coarsen(steps, subdivision.cuts);
        steps.verify().map_err(|error| match cuts {
            1 => error.into(),
            _ => FormatError::from(error)
                .noting(format!("counting {cuts} to each chunk of the file")),
        })
    })
}

/// A race that a right plan has in the runtime, whose threads keep in step only at a `nop`.
fn thread_race(file: &File, frame: &Schedule) -> Result<Option<String>> {
    let subdivisions = [Some(Subdivision::one_pass(file)?), Subdivision::several_passes(file)?];
    let check = |subdivision| translate::translate(file, frame, subdivision)?.check_threads();
    Ok(subdivisions.into_iter().flatten().try_for_each(check).err().map(|error| {
        match error.kind() {
            FormatErrorKind::TooLarge => format!("its nops were not checked: {error}"),
            _ => {
                format!("a nop is missing, so the threads of a block do not keep in step: {error}")
            }
        }
    }))
}

fn frame(file: &File, options: &ReadOptions) -> Result<Schedule> {
    let stated = stated_collective(file);
    let most = |area| file.gpus.iter().map(|gpu| gpu.chunks(area)).max().unwrap_or(0);
    let chunks = [most(Area::Input), most(Area::Output)];
    let mut frame =
        purpose::frame(&file.name, options.collective.or(stated), file.gpus.len(), chunks)?;
    frame.scratch_chunks = most(Area::Scratch);
    frame.spec.in_place = file.inplace;
    frame.spec.protocol = file.protocol.parse()?;
    frame.spec.ranks_per_node = file.ruccl_ranks_per_node;
    frame.spec.instances = file.ruccl_instances.unwrap_or(1);

    let layout = Layout::of(&frame)?;
    let scaled = |bytes: u64| bytes.saturating_mul(size_scale(&layout));
    frame.spec.bytes =
        scaled(file.min_message_size)..=file.max_message_size.map_or(u64::MAX, scaled);
    for (area, found) in [Area::Input, Area::Output].into_iter().zip(chunks) {
        let (goal, expected) = (&frame.spec.goal, layout.len(area));
        if found != 0 && found != expected {
            return Err(FormatError::invalid(format!(
                "{area}_chunks is {found}, but {goal} needs {expected}"
            )));
        }
    }
    Ok(frame)
}
