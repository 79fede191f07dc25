//! From text to an [`Algo`]. Unknown attributes and elements are passed over.

use super::element::{Document, Element};
use super::model::{Algo, Extras, Gpu, Kind, Slot, Step, ThreadBlock, letter};
use crate::Area;
use crate::formats::{FormatError, Result};
use crate::limits::{MAX_RANKS, within};

pub(super) fn parse(text: &str) -> Result<Algo> {
    let mut document = Document::new(text);
    let root = document.root()?;
    if root.name != "algo" {
        let problem = format!("this XML is not a plan: its root is <{}>, not <algo>", root.name);
        return Err(root.locate(FormatError::unsupported(problem)));
    }
    let mut algo = header(&root)?;
    let mut gpus = Vec::new();
    while let Some(element) = document.child(&root)? {
        if element.name == "gpu" {
            within("ranks", gpus.len() + 1, MAX_RANKS).map_err(|error| element.locate(error))?;
            gpus.push((element.required("id", Element::number)?, gpu(&mut document, &element)?));
        }
    }
    document.finish()?;
    algo.gpus = by_id(gpus, "gpu", &root)?;
    algo.oddities = document.oddities;
    Ok(algo)
}

fn header(algo: &Element) -> Result<Algo> {
    let ranks = algo.number("ngpus")?;
    within("ranks", ranks.unwrap_or(0), MAX_RANKS).map_err(|error| algo.locate(error))?;
    Ok(Algo {
        name: algo.text("name").map(str::to_owned),
        protocol: algo.parsed("proto", "Simple, LL or LL128", |text| text.parse().ok())?,
        channels: algo.number("nchannels")?,
        chunks_per_loop: algo.number("nchunksperloop")?,
        ranks,
        coll: algo.text("coll").map(|coll| coll.trim().to_owned()),
        in_place: algo.flag("inplace")?,
        out_of_place: algo.flag("outofplace")?,
        min_bytes: algo.number("minBytes")?,
        max_bytes: algo.number("maxBytes")?,
        threads: algo.number("nthreads")?,
        extras: Extras {
            collective: algo
                .parsed("ruccl_collective", "a collective", |text| text.parse().ok())?,
            root: algo.number("ruccl_root")?,
            ranks_per_node: algo.number("ruccl_ranks_per_node")?,
            instances: algo.number("ruccl_instances")?,
            max_bytes: algo.number("ruccl_max_bytes")?,
        },
        ..Algo::default()
    })
}

/// Orders the children of `parent`, whose ids must count from 0 without gaps.
fn by_id<T>(mut children: Vec<(usize, T)>, name: &str, parent: &Element) -> Result<Vec<T>> {
    children.sort_by_key(|child| child.0);
    let problem = match children.iter().enumerate().find(|(place, child)| *place != child.0) {
        None => return Ok(children.into_iter().map(|child| child.1).collect()),
        Some((place, &(id, _))) if id < place => format!("has {name} {id} twice"),
        Some((place, &(id, _))) => format!("has {name} {id} but no {name} {place}"),
    };
    Err(parent.locate(FormatError::invalid(format!("<{}> {problem}", parent.name))))
}

fn gpu(document: &mut Document, element: &Element) -> Result<Gpu> {
    let (mut copies, mut blocks) = (Vec::new(), Vec::new());
    while let Some(child) = document.child(element)? {
        match child.name {
            "tb" => blocks.push((child.required("id", Element::number)?, block(document, &child)?)),
            "copy" => copies.push(early_copy(&child)?),
            _ => {}
        }
    }
    Ok(Gpu {
        input_chunks: element.required("i_chunks", Element::number)?,
        output_chunks: element.required("o_chunks", Element::number)?,
        scratch_chunks: element.required("s_chunks", Element::number)?,
        copies,
        blocks: by_id(blocks, "tb", element)?,
    })
}

fn early_copy(copy: &Element) -> Result<Step> {
    Ok(Step {
        kind: Kind::Copy,
        source: Slot { area: Area::Input, offset: copy.required("i_off", Element::number)? },
        destination: Slot { area: Area::Output, offset: copy.required("o_off", Element::number)? },
        count: 1,
        ..Step::NOP
    })
}

fn block(document: &mut Document, element: &Element) -> Result<ThreadBlock> {
    let mut block = ThreadBlock {
        send: element.required("send", Element::id_or_none)?,
        recv: element.required("recv", Element::id_or_none)?,
        channel: element.required("chan", Element::number)?,
        steps: Vec::new(),
    };
    while let Some(child) = document.child(element)? {
        let (attribute, step) = match child.name {
            "step" => ("s", step(&child)?),
            "op" => {
                document.oddities.insert("<op> in place of <step>");
                ("step", compact_step(&child)?)
            }
            _ => continue,
        };
        let (number, place): (usize, _) =
            (child.required(attribute, Element::number)?, block.steps.len());
        if number != place {
            return Err(child.locate(FormatError::invalid(format!(
                "step {place} of this tb is numbered {number}; steps count from 0 without gaps"
            ))));
        }
        block.steps.push(step);
    }
    Ok(block)
}

fn step(step: &Element) -> Result<Step> {
    Ok(Step {
        kind: kind(step)?,
        source: slot(step, "srcbuf", "srcoff")?,
        destination: slot(step, "dstbuf", "dstoff")?,
        count: step.required("cnt", Element::number)?,
        dependency: dependency(step, step.required("depid", Element::id_or_none)?)?,
        announces: step.required("hasdep", Element::flag)?,
    })
}

/// The form of 2021, with one range and no default values.
fn compact_step(op: &Element) -> Result<Step> {
    let kind = kind(op)?;
    if matches!(kind, Kind::Copy | Kind::Reduce) {
        return Err(op.malformed(format!("has one range, but a {} needs two", kind.name())));
    }
    let range = if kind == Kind::Nop { Step::NOP.source } else { slot(op, "buf", "off")? };
    Ok(Step {
        kind,
        source: range,
        destination: range,
        count: op.number("cnt")?.unwrap_or(1),
        dependency: dependency(op, op.id_or_none("depid")?.flatten())?,
        announces: op.flag("hasdep")?.unwrap_or(false),
    })
}

fn kind(step: &Element) -> Result<Kind> {
    if step.text("type") == Some("ra") {
        let problem = "a step has type \"ra\", which the runtimes load but do not carry out";
        return Err(step.locate(FormatError::invalid(problem)));
    }
    step.required("type", |step, name| {
        step.parsed(name, "s, r, rcs, rrc, rrs, rrcs, cpy, re or nop", |text| {
            Kind::ALL.into_iter().find(|kind| kind.name() == text)
        })
    })
}

fn slot(step: &Element, buffer: &str, offset: &str) -> Result<Slot> {
    let areas = [Area::Input, Area::Output, Area::Scratch];
    let area = step.required(buffer, |step, name| {
        step.parsed(name, "i, o or s", |text| areas.into_iter().find(|&it| letter(it) == text))
    })?;
    Ok(Slot { area, offset: step.required(offset, Element::number)? })
}

fn dependency(step: &Element, block: Option<usize>) -> Result<Option<(usize, usize)>> {
    block.map(|block| Ok((block, step.required("deps", Element::number)?))).transpose()
}
