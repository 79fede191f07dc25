//! Agreeing on a new group. Each rank proposes a name for it, and its first member's is taken.

use ruccl_core::Result;
use ruccl_core::backend::Call;

use crate::codec::{Reader, Writer};
use crate::line::{Line, Waiting};
use crate::meeting::meet;
use crate::post::GroupId;

/// A new group, and its members by their ranks in the old one.
type Roster = (GroupId, Vec<usize>);

pub(crate) async fn split(
    line: Line<'_>,
    call: &Call<'_>,
    color: Option<usize>,
    key: usize,
) -> Result<Option<Roster>> {
    line.check(&line.group.hub.post())?;
    meet(&line, call).await?;
    let name = line.group.hub.post().fresh_name();
    let notes = line.share(Writer::default().sizes(color.as_slice()).word(key as u64).word(name).0);
    let notes = notes.await?;
    let Some(color) = color else { return Ok(None) };

    let joins = |(rank, note): (usize, &Vec<u8>)| {
        let mut reader = Reader(note);
        (reader.sizes() == [color]).then(|| (reader.word(), rank, reader.word()))
    };
    let mut joined: Vec<_> = notes.iter().enumerate().filter_map(joins).collect();
    joined.sort_unstable();
    let id = GroupId { name: joined[0].2, ..line.group.id };
    Ok(Some((id, joined.into_iter().map(|(_, rank, _)| rank).collect())))
}

/// A rank writes to all of its peers before it can leave, and its letters arrive in order, so the
/// survivors all count the same ranks in.
pub(crate) async fn shrink(line: Line<'_>) -> Result<Roster> {
    let members = &line.group.members;
    let note = {
        let mut post = line.group.hub.post();
        line.check(&post)?;
        Writer::default().word(post.fresh_name()).word(post.era).0
    };
    (0..members.len()).for_each(|rank| line.write(rank, &note));

    line.until(|post| {
        let undecided = |&rank: &usize| {
            post.peek(line.address, Some(rank)).is_none() && post.departure(rank).is_none()
        };
        let absent: Vec<usize> = members.iter().copied().filter(undecided).collect();
        if !absent.is_empty() {
            return Err(Waiting::ForAll(absent));
        }
        let (mut id, mut ranks) = (GroupId::default(), Vec::new());
        for (rank, &member) in members.iter().enumerate() {
            let Some(letter) = post.take(line.address, member) else { continue };
            let mut reader = Reader(letter.note());
            let (name, era) = (reader.word(), reader.word());
            id = GroupId {
                name: if ranks.is_empty() { name } else { id.name },
                era: id.era.max(era + 1),
            };
            ranks.push(rank);
        }
        post.era = post.era.max(id.era);
        Ok((id, ranks))
    })
    .await
}
