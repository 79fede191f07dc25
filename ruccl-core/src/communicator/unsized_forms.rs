//! Calls for receivers who do not know how much is coming: the sizes go first, then the data.

use super::dispatch::Link;
use crate::backend::Form;
use crate::element::zeroed_vec;
use crate::{
    Buffer, BufferMut, Collective, Communicator, Element, Error, ErrorKind, InProcessDevice, Loan,
    LoanMut, Result,
};

/// A new buffer. If it could not be made, the call still meets its peers, and fails on all.
struct Fresh<T>(Result<Vec<T>>);

impl<D: InProcessDevice, T: Element> Buffer<D> for Fresh<T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        Ok(Loan::host(self.0.as_ref().map_err(Clone::clone)?))
    }
}

impl<D: InProcessDevice, T: Element> BufferMut<D> for Fresh<T> {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut::host(self.0.as_mut().map_err(|error| error.clone())?))
    }
}

fn to_usize(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

#[track_caller]
pub(super) fn broadcast<T: Element>(
    comm: &impl Communicator,
    input: &[T],
    root: usize,
) -> Result<Vec<T>> {
    let form = Form::new("broadcast_vec", Collective::Broadcast { root });
    let mut len = [input.len() as u64];
    Link::of(comm).in_place(form.clone().phase(0, Some(T::TYPE)), &mut len)?;
    let mut output = Fresh(zeroed_vec(to_usize(len[0])));
    Link::of(comm).out_of_place(form.phase(1, Some(T::TYPE)), input, &mut output)?;
    output.0
}

#[track_caller]
pub(super) fn all_gather<T: Element>(comm: &impl Communicator, input: &[T]) -> Result<Vec<Vec<T>>> {
    let form = Form::new("all_gather_vec", Collective::AllGather);
    let mut lens = vec![0; comm.world_size()];
    let phase = |phase| form.clone().phase(phase, Some(T::TYPE));
    Link::of(comm).out_of_place(phase(0), &[input.len() as u64], &mut lens)?;
    let counts: Vec<usize> = lens.into_iter().map(to_usize).collect();
    // Everything is allocated first, so that a rank without the memory refuses the call for all.
    let parts: Result<Vec<Vec<T>>> = counts.iter().map(|&count| zeroed_vec(count)).collect();
    let total = counts.iter().copied().fold(0, usize::saturating_add);
    let mut joined = Fresh(parts.as_ref().map_err(Error::clone).and_then(|_| zeroed_vec(total)));
    Link::of(comm).out_of_place(phase(1).counts(&counts), input, &mut joined)?;
    let (mut parts, mut rest) = (parts?, &joined.0?[..]);
    for part in &mut parts {
        let own;
        (own, rest) = rest.split_at(part.len());
        part.copy_from_slice(own);
    }
    Ok(parts)
}

#[track_caller]
pub(super) fn exchange_counts(comm: &impl Communicator, counts: &[usize]) -> Result<Vec<usize>> {
    let ranks = comm.world_size();
    let sent = Fresh(if counts.len() == ranks {
        Ok(counts.iter().map(|&count| count as u64).collect())
    } else {
        let problem = format!("there are {} counts for {ranks} ranks", counts.len());
        Err(Error::new(ErrorKind::InvalidLength, problem))
    });
    let mut received = vec![0; ranks];
    let form = Form::new("exchange_counts", Collective::AllToAll).phase(0, None);
    Link::of(comm).out_of_place(form, &sent, &mut received)?;
    Ok(received.into_iter().map(to_usize).collect())
}

#[track_caller]
pub(super) fn recv<T: Element>(
    comm: &impl Communicator,
    peer: Option<usize>,
    tag: u32,
) -> Result<(usize, Vec<T>)> {
    let link = Link::of(comm);
    let offer = link.exchange([link.probe::<T>(peer, tag)])?;
    let mut output = Fresh(zeroed_vec(offer.declared_len()));
    let link = Link::of(comm);
    link.exchange([link
        .recv(&mut output, Some(offer.sender), tag)
        .map(|it| it.of_method("recv_vec"))])?;
    Ok((offer.sender, output.0?))
}
