//! Rank 0 changes each field of a call's key in turn, and every rank must get a mismatch.
//!
//! A back end may compare small, large and non-blocking calls in different ways, so each is tried.

use ruccl_core::backend::{Description, Key};
use ruccl_core::{
    Buffer, BufferMut, Comm, Communicator, Element, ErrorKind, InProcessDevice, Loan, LoanMut,
    ReduceOp, Result,
};

use super::Program;
use super::mismatches::mismatch;

/// The lengths of a share. None is 1, so that two shapes can hold one.
const LENGTHS: [usize; 3] = [2, 1 << 10, 1 << 16];

/// What rank 0 does differently.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    GroupName,
    Label,
    Operation,
    Root,
    Phase,
    Terms,
    Element,
    /// `usize` against the unsigned type of its size, which an engine cannot tell apart.
    PointerSized,
    Op,
    Len,
    Counts,
    Shape,
}

/// The changes for a collective, and those for a message. A new field of the key must be added here.
fn changes() -> [&'static [Change]; 2] {
    use Change::*;
    #[rustfmt::skip]
    let _ = |Key {
        group_name: _, label: _, operation: _, phase: _, terms: _, element: _, op: _, len: _, counts: _,
        shape: _,
        // No method of a communicator sets it.
        is_translation: _,
    }| ();
    [
        &[
            GroupName,
            Label,
            Operation,
            Root,
            Phase,
            Terms,
            Element,
            PointerSized,
            Op,
            Len,
            Counts,
            Shape,
        ],
        &[GroupName, Label, Terms, Element, PointerSized, Len, Shape],
    ]
}

pub(super) fn all<D: InProcessDevice>() -> Vec<Program<D>> {
    vec![
        ("each field of a collective's key", |comm| each_way(comm, changes()[0], false)),
        ("each field of a message's key", |comm| each_way(comm, changes()[1], true)),
    ]
}

fn each_way<D: InProcessDevice>(
    comm: &Comm<D>,
    changes: &[Change],
    is_message: bool,
) -> Result<()> {
    let mut results = Vec::new();
    for (&change, len) in changes.iter().flat_map(|change| LENGTHS.map(|len| (change, len))) {
        for blocks in [true, false] {
            let call = Attempt { change, is_changed: comm.rank() == 0, len, blocks, is_message };
            let result = match (change, call.is_changed) {
                _ if is_message && comm.rank() > 1 => continue,
                (Change::Element, true) => call.make::<i32, D>(comm),
                (Change::PointerSized, true) => call.make::<usize, D>(comm),
                (Change::PointerSized, false) if usize::BITS == 64 => call.make::<u64, D>(comm),
                _ => call.make::<u32, D>(comm),
            };
            match result {
                Err(error) if error.kind().is_fatal() || error.kind() == ErrorKind::Unsupported => {
                    return Err(error);
                }
                result => {
                    results.push(mismatch(result).map_err(|it| it.context(format!("{call:?}"))))
                }
            }
        }
    }
    results.into_iter().collect()
}

#[derive(Debug)]
struct Attempt {
    change: Change,
    is_changed: bool,
    len: usize,
    blocks: bool,
    is_message: bool,
}

impl Attempt {
    fn make<T: Element, D: InProcessDevice>(&self, comm: &Comm<D>) -> Result<()> {
        let odd = usize::from(self.is_changed);
        let has = |change| self.is_changed && self.change == change;
        let comm = &match self.change {
            Change::GroupName => comm.with_name(odd),
            Change::Label => comm.with_label(odd),
            Change::Phase => {
                comm.in_method(["first", "second"][odd], std::panic::Location::caller())
            }
            Change::Terms => comm.with_description(Description::new("").with("term", odd)),
            _ => comm.clone(),
        };
        let len = self.len + usize::from(has(Change::Len));
        let shape =
            [[1, len], [len, 1]][odd][..if self.change == Change::Shape { 2 } else { 0 }].to_vec();
        let buffer = || Shaped(vec![T::default(); len], shape.clone());
        let op = if has(Change::Op) { ReduceOp::Max } else { ReduceOp::Sum };
        // The two orders of these counts have one sum.
        let mut counts = vec![0; comm.world_size()];
        counts[odd] = len;
        let share = || Shaped(vec![T::default(); counts[comm.rank()]], Vec::new());

        // Each call is written once, and so comes from one line on every rank.
        macro_rules! call {
            ($method:ident($($input:expr)?; $output:expr; $($argument:expr),*)) => {
                match self.blocks {
                    true => comm.$method($(&$input,)? &mut $output, $($argument),*).map(drop),
                    false => comm.nonblocking().$method($($input,)? $output, $($argument),*).finish().map(drop),
                }
            };
        }
        match self.change {
            _ if self.is_message && self.is_changed => call!(send(; buffer(); 1, 0)),
            _ if self.is_message => call!(recv(; buffer(); 0, 0)),
            Change::Root => call!(broadcast(; buffer(); odd)),
            Change::Counts => call!(all_gather_v(share(); buffer(); &counts)),
            // A label keeps the two lines from being the mismatch.
            Change::Operation => {
                let comm = &comm.with_label("");
                match (self.is_changed, self.blocks) {
                    (true, true) => comm.scan(&mut buffer(), op).map(drop),
                    (false, true) => comm.all_reduce(&mut buffer(), op).map(drop),
                    (true, false) => comm.nonblocking().scan(buffer(), op).finish().map(drop),
                    (false, false) => {
                        comm.nonblocking().all_reduce(buffer(), op).finish().map(drop)
                    }
                }
            }
            _ => call!(all_reduce(; buffer(); op)),
        }
    }
}

/// Host memory with a shape, which is none if it is empty.
struct Shaped<T>(Vec<T>, Vec<usize>);

impl<T: Element, D: InProcessDevice> Buffer<D> for Shaped<T> {
    type Element = T;

    fn lend<'a>(&'a self, _: &'a D) -> Result<Loan<'a, T>> {
        Ok(Loan::host(&self.0).with_shape(&self.1))
    }
}

impl<T: Element, D: InProcessDevice> BufferMut<D> for Shaped<T> {
    fn lend_mut<'a>(&'a mut self, _: &'a D) -> Result<LoanMut<'a, T>> {
        Ok(LoanMut::host(&mut self.0).with_shape(&self.1))
    }
}
