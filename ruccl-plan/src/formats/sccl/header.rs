//! The header of an algorithm object: its instance, and its input and output maps.

use super::json::{self, Map};
use crate::lockstep::{Algorithm, Conditions};
use crate::{Collective, Goal};

/// The addresses of each rank's buffer, once each is cut into `chunks`.
pub(super) fn map(buffers: Vec<Vec<usize>>, chunks: usize) -> Map {
    let used = buffers.into_iter().enumerate().filter(|(_, buffer)| !buffer.is_empty());
    used.map(|(rank, buffer)| (rank, divided(&buffer, chunks).collect())).collect()
}

fn divided(buffer: &[usize], chunks: usize) -> impl Iterator<Item = usize> {
    let parts = move |&whole: &usize| {
        (0..chunks).map(move |part| whole.saturating_mul(chunks).saturating_add(part))
    };
    buffer.iter().flat_map(parts)
}

/// The first way in which the header contradicts the collective or the steps.
pub(super) fn contradiction(file: &json::Algorithm, conditions: &Conditions) -> Option<String> {
    let chunks = file.instance.chunks;
    unknown_addresses(file, conditions)
        .or_else(|| wrong_map("input_map", &file.input_map, &conditions.inputs(), chunks))
        .or_else(|| wrong_map("output_map", &file.output_map, &conditions.outputs(), chunks))
        .or_else(|| wrong_lengths(file))
}

fn addresses_sent(file: &json::Algorithm) -> impl Iterator<Item = usize> + Clone {
    file.steps.iter().flat_map(|step| &step.sends).map(|send| send[0])
}

/// One more than the highest undivided address.
fn address_span(conditions: &Conditions) -> usize {
    conditions.addresses().keys().last().map_or(1, |last| last.saturating_add(1))
}

/// The `instance.chunks` under which the highest address that is sent is the highest there is.
pub(super) fn implied_chunks(file: &json::Algorithm, conditions: &Conditions) -> usize {
    let (stated, span) = (file.instance.chunks, address_span(conditions));
    let highest = addresses_sent(file).max().filter(|highest| highest / stated >= span);
    highest.map_or(stated, |highest| (highest / span).saturating_add(1))
}

fn unknown_addresses(file: &json::Algorithm, conditions: &Conditions) -> Option<String> {
    let (sent, chunks) = (addresses_sent(file), file.instance.chunks);
    let unknown = sent.clone().filter(|it| !conditions.addresses().contains_key(&(it / chunks)));
    let highest = unknown.clone().max()?;
    Some(format!(
        "{} of {} sends use addresses that the collective does not have \
         (it has 0..{}, and the sends reach {highest})",
        unknown.count(),
        sent.count(),
        address_span(conditions).saturating_mul(chunks) - 1,
    ))
}

fn wrong_map(key: &str, map: &Map, buffers: &[Vec<usize>], chunks: usize) -> Option<String> {
    if let Some(rank) = map.keys().find(|&&rank| rank >= buffers.len()) {
        return Some(format!("{key} names rank {rank}, but there are {}", buffers.len()));
    }
    buffers.iter().enumerate().find_map(|(rank, buffer)| {
        let mut listed = map.get(&rank).cloned().unwrap_or_default();
        listed.sort_unstable();
        (!divided(buffer, chunks).eq(listed.iter().copied())).then(|| {
            let (listed, due) = (abridge(listed.into_iter()), abridge(divided(buffer, chunks)));
            format!(
                "{key} gives rank {rank} the addresses {listed}, but the collective gives it {due}"
            )
        })
    })
}

fn abridge(mut addresses: impl Iterator<Item = usize>) -> String {
    let shown: Vec<String> = addresses.by_ref().take(16).map(|it| it.to_string()).collect();
    format!("[{}{}]", shown.join(", "), addresses.next().map_or("", |_| ", ..."))
}

fn wrong_lengths(file: &json::Algorithm) -> Option<String> {
    let json::Instance { steps, extra_rounds, .. } = file.instance;
    let rounds = file.steps.iter().fold(0, |sum: usize, step| sum.saturating_add(step.rounds));
    if steps != file.steps.len() {
        return Some(format!("instance.steps is {steps}, but the file has {}", file.steps.len()));
    }
    (rounds > steps.saturating_add(extra_rounds)).then(|| {
        format!(
            "the steps have {rounds} rounds, above instance.steps + instance.extra_rounds = {}",
            steps + extra_rounds
        )
    })
}

/// Says why `mended` is what a file that states `chunks` really holds.
pub(super) fn explanation(mended: &Algorithm, chunks: usize) -> String {
    let (size, goal, ranks) = (mended.size(), mended.conditions.goal(), mended.conditions.ranks());
    let mut text = format!(
        "The schedule is right and the header is wrong: the sends are a correct {goal} \
         with instance.chunks = {}, {} steps and {} rounds",
        size.chunks, size.steps, size.rounds
    );
    if *goal == Goal::Standard(Collective::AllReduce) && size.chunks == chunks.saturating_mul(ranks)
    {
        text += &format!(
            ", and both maps should list 0..{}. msccl-tools and TACCL write such a header when they compose \
             a reduce-scatter with an all-gather. Those cut the buffer into {ranks} shares of \
             {chunks} chunks (address a is in the share that rank a / {chunks} sums), and the \
             header counts the chunks of one share only",
            size.chunks - 1
        );
    }
    text
}
