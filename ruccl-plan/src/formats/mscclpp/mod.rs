//! The JSON of MSCCL++ 0.8 and later: thread blocks that use one-sided access and signals.

mod coarsen;
mod model;
mod operations;
mod quirks;
mod scope;
mod subdivision;
mod translate;

use model::File;
use subdivision::Subdivision;

use super::{FormatError, ReadOptions, Result, purpose};
use crate::layout::Layout;
use crate::{Area, Plan, Schedule};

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
    warnings.extend(purpose::overwrites_input(&plan));
    Ok((plan, warnings))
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

fn frame(file: &File, options: &ReadOptions) -> Result<Schedule> {
    let stated = purpose::collective_called(&file.collective).filter(|it| it.root().is_none());
    let most = |area| file.gpus.iter().map(|gpu| gpu.chunks(area)).max().unwrap_or(0);
    let chunks = [most(Area::Input), most(Area::Output)];
    let mut frame =
        purpose::frame(&file.name, options.collective.or(stated), file.gpus.len(), chunks)?;
    frame.scratch_chunks = most(Area::Scratch);
    frame.spec.in_place = file.inplace;
    frame.spec.protocol = file.protocol.parse()?;
    frame.spec.bytes = file.min_message_size..=file.max_message_size.unwrap_or(u64::MAX);

    let layout = Layout::of(&frame)?;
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
