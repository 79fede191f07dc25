//! Calls for receivers who do not know how much is coming: the sizes go first, then the data.

use super::dispatch::Link;
use super::fresh::Fresh;
use super::phases::Phases;
use crate::allocation::zeroed_vec;
use crate::backend::Message;
use crate::{Collective, Element, Error, ErrorKind, InProcessDevice, Result};

fn to_usize(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

/// Converts `counts` for sending, or fails unless there is one per rank. The error calls them
/// `what`.
fn one_for_each(
    what: &str,
    counts: impl ExactSizeIterator<Item = usize>,
    ranks: usize,
) -> Result<Vec<u64>> {
    if counts.len() != ranks {
        let problem = format!("there are {} {what} for {ranks} ranks", counts.len());
        return Err(Error::new(ErrorKind::InvalidLength, problem));
    }
    Ok(counts.map(|count| count as u64).collect())
}

/// Like `concat`, but a lack of memory is an error.
fn joined<T: Element>(parts: &[Vec<T>]) -> Result<Vec<T>> {
    let mut whole = zeroed_vec(parts.iter().map(Vec::len).sum())?;
    whole.clear();
    parts.iter().for_each(|part| whole.extend_from_slice(part));
    Ok(whole)
}

/// The buffers into which shares of different lengths are gathered. They are allocated before the
/// call, so that a failed allocation fails the call on every rank.
struct Gathered<T> {
    joined: Fresh<T>,
    parts: Result<Vec<Vec<T>>>,
}

impl<T: Element> Gathered<T> {
    fn new(counts: &[usize]) -> Self {
        let parts: Result<Vec<Vec<T>>> = counts.iter().map(|&count| zeroed_vec(count)).collect();
        let total = counts.iter().copied().fold(0, usize::saturating_add);
        let joined = Fresh(parts.as_ref().map_err(Error::clone).and_then(|_| zeroed_vec(total)));
        Self { joined, parts }
    }

    fn into_parts(self) -> Result<Vec<Vec<T>>> {
        let (mut parts, mut rest) = (self.parts?, &self.joined.0?[..]);
        for part in &mut parts {
            let own;
            (own, rest) = rest.split_at(part.len());
            part.copy_from_slice(own);
        }
        Ok(parts)
    }
}

impl Phases<'_> {
    pub(super) fn broadcast_vec<T: Element>(&self, input: &[T], root: usize) -> Result<Vec<T>> {
        let broadcast = Collective::Broadcast { root };
        let mut len = [input.len() as u64];
        self.on_host().in_place(self.form(broadcast), &mut len)?;
        let mut output = Fresh(zeroed_vec(to_usize(len[0])));
        self.on_host().out_of_place(self.form(broadcast), input, &mut output)?;
        output.0
    }

    pub(super) fn all_gather_vec<T: Element>(&self, input: &[T]) -> Result<Vec<Vec<T>>> {
        let (len, mut lens) = ([input.len() as u64], vec![0; self.ranks()]);
        self.on_host().out_of_place(self.form(Collective::AllGather), &len, &mut lens)?;
        let counts: Vec<usize> = lens.into_iter().map(to_usize).collect();
        let mut output = Gathered::new(&counts);
        let form = self.form(Collective::AllGather).counts(&counts);
        self.on_host().out_of_place(form, input, &mut output.joined)?;
        output.into_parts()
    }

    pub(super) fn gather_vec<T: Element>(
        &self,
        input: &[T],
        root: usize,
    ) -> Result<Option<Vec<Vec<T>>>> {
        let (gather, is_root) = (Collective::Gather { root }, self.rank() == root);
        let (len, mut lens) = ([input.len() as u64], vec![0; self.ranks()]);
        self.on_host().out_of_place(self.form(gather), &len, &mut lens)?;
        // An uneven call has the same counts on every rank.
        self.on_host().in_place(self.form(Collective::Broadcast { root }), &mut lens)?;
        let counts: Vec<usize> = lens.into_iter().map(to_usize).collect();
        let mut output = Gathered::new(if is_root { &counts } else { &[] });
        self.on_host().out_of_place(
            self.form(gather).counts(&counts),
            input,
            &mut output.joined,
        )?;
        is_root.then(|| output.into_parts()).transpose()
    }

    pub(super) fn scatter_vec<T: Element>(&self, parts: &[Vec<T>], root: usize) -> Result<Vec<T>> {
        let (ranks, is_root) = (self.ranks(), self.rank() == root);
        let parts = if is_root { parts } else { &[] };
        let mut lens = Fresh(if is_root {
            one_for_each("parts", parts.iter().map(Vec::len), ranks)
        } else {
            Ok(vec![0; ranks])
        });
        // An uneven call has the same counts on every rank.
        self.on_host().in_place(self.form(Collective::Broadcast { root }), &mut lens)?;
        let counts: Vec<usize> = lens.0?.into_iter().map(to_usize).collect();
        let (input, mut output) = (Fresh(joined(parts)), Fresh(zeroed_vec(counts[self.rank()])));
        let form = self.form(Collective::Scatter { root }).counts(&counts);
        self.on_host().out_of_place(form, &input, &mut output)?;
        output.0
    }

    pub(super) fn exchange_counts(&self, counts: &[usize]) -> Result<Vec<usize>> {
        let ranks = self.ranks();
        let sent = Fresh(one_for_each("counts", counts.iter().copied(), ranks));
        let mut received = vec![0; ranks];
        self.on_host().out_of_place(self.form(Collective::AllToAll), &sent, &mut received)?;
        Ok(received.into_iter().map(to_usize).collect())
    }
}

/// Returns the sender and the elements. Reports show `method`, if it is not `recv_vec`.
#[track_caller]
pub(super) fn recv<T: Element, D: InProcessDevice>(
    link: Link<'_, D>,
    method: Option<&'static str>,
    peer: Option<usize>,
    tag: u32,
) -> Result<(usize, Vec<T>)> {
    let probe = link.probe::<T>(peer, tag).map(Message::claiming);
    let offer = link.exchange([probe.map(|it| method.into_iter().fold(it, Message::of_method))])?;
    let mut output = Fresh(zeroed_vec(offer.len));
    let recv = link.recv(&mut output, Some(offer.sender), tag).map(|it| it.taking(offer.claim));
    link.exchange([recv.map(|it| it.of_method(method.unwrap_or("recv_vec")))])?;
    Ok((offer.sender, output.0?))
}
