//! Algorithm objects.

use std::mem;

use super::{collective, header, json, topology};
use crate::formats::{FormatError, FormatErrorKind, Result};
use crate::limits::within;
use crate::lockstep::{Algorithm, Hop, Sends, SendsError};

/// The most chunks in all inputs of an algorithm whose header is wrong.
const MAX_REPAIRED_CHUNKS: usize = 1 << 20;

/// Proves an algorithm. With `repair`, a wrong header on a right schedule is only a warning.
pub(super) fn read(
    mut file: json::Algorithm,
    repair: bool,
    warnings: &mut Vec<String>,
) -> Result<Algorithm> {
    let json::Instance { chunks: stated, pipeline, .. } = file.instance;
    if stated == 0 || pipeline == Some(0) {
        return Err(FormatError::invalid("instance.chunks and instance.pipeline cannot be 0"));
    }
    let topology = topology::read(mem::take(&mut file.topology))?;
    let conditions = collective::read(mem::take(&mut file.collective))?;
    let contradiction = header::contradiction(&file, &conditions);
    let chunks = header::implied_chunks(&file, &conditions);
    // A right header lists every input chunk. A wrong one can ask for millions in a few bytes.
    let inputs: usize = conditions.inputs().iter().map(Vec::len).sum();
    let limit = if contradiction.is_some() { MAX_REPAIRED_CHUNKS } else { usize::MAX };

    let hops = |step: &json::Step| {
        step.sends.iter().map(|&[address, from, to]| Hop { address, from, to }).collect()
    };
    let sends = Sends { chunks, steps: file.steps.iter().map(hops).collect() };
    let rounds = file.steps.iter().map(|step| step.rounds).collect();
    let proved = within(
        "input chunks over all ranks, and a wrong header",
        inputs.saturating_mul(chunks),
        limit,
    )
    .map_err(SendsError::from)
    .and_then(|_| Algorithm::new(&file.name, conditions, topology, sends))
    .and_then(|algorithm| Ok(algorithm.with_rounds(rounds, pipeline)?))
    .map_err(|error| match error {
        SendsError::WrongResult(problem) => FormatError::new(FormatErrorKind::WrongResult, problem),
        SendsError::Plan(error) => error.into(),
    });

    let Some(contradiction) = contradiction else { return proved };
    let algorithm = proved.map_err(|error| match error.kind() {
        FormatErrorKind::TooLarge if chunks == stated => error,
        _ => FormatError::invalid(format!(
            "{contradiction}. The schedule is wrong too: with instance.chunks = {chunks}, {}",
            error.message()
        )),
    })?;
    let account = format!("{contradiction}. {}", header::explanation(&algorithm, stated));
    if !repair {
        return Err(FormatError::invalid(format!(
            "{account}. `ruccl plan convert --repair` mends it"
        )));
    }
    warnings.push(format!("repaired: {account}"));
    Ok(algorithm)
}

pub(super) fn write(algorithm: &Algorithm) -> json::Algorithm {
    let (size, conditions) = (algorithm.size(), &algorithm.conditions);
    let step = |(hops, &rounds): (&Vec<Hop>, &usize)| json::Step {
        rounds,
        sends: hops.iter().map(|hop| [hop.address, hop.from, hop.to]).collect(),
        ..Default::default()
    };
    json::Algorithm {
        name: algorithm.plan().spec().name.clone(),
        instance: json::Instance {
            steps: size.steps,
            extra_rounds: size.rounds.saturating_sub(size.steps),
            chunks: size.chunks,
            pipeline: algorithm.pipeline,
            ..Default::default()
        },
        input_map: header::map(conditions.inputs(), size.chunks),
        output_map: header::map(conditions.outputs(), size.chunks),
        steps: algorithm.sends.steps.iter().zip(&algorithm.rounds).map(step).collect(),
        collective: collective::write(conditions),
        topology: topology::write(algorithm.topology()),
        ..Default::default()
    }
}
