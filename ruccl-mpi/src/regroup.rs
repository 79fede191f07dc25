//! Agreeing on a new group. Each rank proposes a number for it, and its first member's is taken.

use ruccl_core::Result;
use ruccl_core::backend::Call;

use crate::agreement::compare_calls;
use crate::context::{Context, Waiting};
use crate::packet::GroupId;

/// A new group, and its members by their ranks in the old one.
type NewGroup = (GroupId, Vec<usize>);

pub(crate) async fn split(
    context: Context<'_>,
    call: &Call<'_>,
    color: Option<usize>,
    key: usize,
) -> Result<Option<NewGroup>> {
    context.check(&context.group.progress.endpoint())?;
    compare_calls(&context, call).await?;
    let number = context.group.progress.endpoint().unique_id();
    let proposals = context.all_gather((color, (key, number))).await?;
    let Some(color) = color else { return Ok(None) };

    let joins =
        |(rank, (theirs, (key, number)))| (theirs == Some(color)).then_some((key, rank, number));
    let mut joined: Vec<_> = proposals.into_iter().enumerate().filter_map(joins).collect();
    joined.sort_unstable();
    let id = GroupId { number: joined[0].2, ..context.group.id };
    Ok(Some((id, joined.into_iter().map(|(_, rank, _)| rank).collect())))
}

/// A rank writes to all of its peers before it can leave, and its packets arrive in order, so the
/// survivors all count the same ranks in.
pub(crate) async fn shrink(context: Context<'_>) -> Result<NewGroup> {
    let members = &context.group.members;
    let payload = {
        let mut endpoint = context.group.progress.endpoint();
        context.check(&endpoint)?;
        (endpoint.unique_id(), endpoint.generation)
    };
    (0..members.len()).for_each(|rank| context.write(rank, &payload));

    context
        .until(|endpoint| {
            let undecided = |&rank: &usize| {
                endpoint.peek(context.envelope, Some(rank)).is_none()
                    && endpoint.departure(rank).is_none()
            };
            let absent: Vec<usize> = members.iter().copied().filter(undecided).collect();
            if !absent.is_empty() {
                return Err(Waiting::ForAll(absent));
            }
            let (mut id, mut ranks) = (GroupId::default(), Vec::new());
            for (rank, &member) in members.iter().enumerate() {
                let Some(packet) = endpoint.take(context.envelope, member) else { continue };
                let (number, generation): (u64, u64) = match packet.decode() {
                    Ok(proposal) => proposal,
                    Err(error) => return Ok(Err(error)),
                };
                id = GroupId {
                    number: if ranks.is_empty() { number } else { id.number },
                    generation: id.generation.max(generation + 1),
                };
                ranks.push(rank);
            }
            endpoint.generation = endpoint.generation.max(id.generation);
            Ok(Ok((id, ranks)))
        })
        .await?
}
