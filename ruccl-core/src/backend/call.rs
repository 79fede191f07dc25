//! One rank's collective call, with its types erased.

use std::borrow::Cow;
use std::panic::Location;

use super::{Counts, Entered, Key, Names, Operation, Region, Shares, Site};
use crate::buffer::Shape;
use crate::{Collective, ElementType, Error, ReduceOp};

/// The reduction that a call is a phase of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reduction {
    /// The operator, or `None` for the program's own closure.
    pub(crate) op: Option<ReduceOp>,
    /// Whether this rank is its root.
    pub(crate) is_root: bool,
}

/// The arguments of a call, apart from its buffers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Form<'a> {
    /// The name of the method that the user called.
    pub method: &'static str,
    /// Where the user called the method.
    pub site: Site,
    /// The operation to run.
    pub operation: Operation<'a>,
    /// The operator, if the operation reduces.
    pub op: Option<ReduceOp>,
    /// How the buffers are divided among the ranks.
    pub shares: Shares<'a>,
    /// The call's label, and the name of its group.
    pub names: Names,
    /// The index of this call, from 0, if the method makes several. The call then matches only the
    /// same phase of the same method.
    pub phase: Option<u16>,
    /// In a method of several calls, the user's element type. Reports show it in place of the buffer.
    pub(crate) shown_element: Option<&'static ElementType>,
    /// The operator and root, if this call only moves data for a reduction.
    pub(super) reduction: Option<Reduction>,
}

impl<'a> Form<'a> {
    /// Creates a form with even shares and no operator, whose site is the caller's location.
    #[inline]
    #[track_caller]
    pub fn new(method: &'static str, operation: impl Into<Operation<'a>>) -> Self {
        Self {
            method,
            site: Location::caller(),
            operation: operation.into(),
            op: None,
            shares: Shares::Even,
            names: Names::default(),
            phase: None,
            shown_element: None,
            reduction: None,
        }
    }

    /// Sets the operator.
    #[inline]
    #[must_use]
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op: Some(op), ..self }
    }

    /// Sets the length of each rank's share.
    #[inline]
    #[must_use]
    pub fn counts(self, counts: &'a [usize]) -> Self {
        Self { shares: Shares::Counts(counts.into()), ..self }
    }

    /// Sets this rank's send and receive counts in an all-to-all.
    #[inline]
    #[must_use]
    pub fn pairwise(self, send: &'a [usize], recv: &'a [usize]) -> Self {
        Self { shares: Shares::Pairwise { send: send.into(), recv: recv.into() }, ..self }
    }

    /// Returns the collective, if the operation is a standard one.
    #[inline]
    pub fn collective(&self) -> Option<Collective> {
        match self.operation {
            Operation::Standard(collective) => Some(collective),
            _ => None,
        }
    }

    /// Whether `rank`, whose form this is, is the root of the method that the user called.
    #[inline]
    pub(super) fn is_root(&self, rank: usize) -> bool {
        self.collective().and_then(Collective::root) == Some(rank)
            || self.reduction.is_some_and(|reduction| reduction.is_root)
    }

    /// Whether the method that the user called moves the program's data.
    #[inline]
    pub fn carries_data(&self) -> bool {
        match self.operation {
            Operation::Barrier => self.phase.is_some(),
            Operation::Split => false,
            _ => true,
        }
    }

    /// Returns the call site that must be the same on all ranks, or `None` if `rank` may call from
    /// any line. `rank` is the rank that made this form.
    ///
    /// Labelled calls, roots and splits are exempt. So is every call but the first in a method that
    /// makes several.
    #[inline]
    pub fn shared_line(&self, rank: usize) -> Option<Site> {
        let is_exempt = self.names.label().is_some()
            || matches!(self.operation, Operation::Split)
            || matches!(self.phase, Some(1..))
            || self.names.original().is_some_and(|original| original.is_root())
            || self.is_root(rank);
        (!is_exempt).then_some(self.site)
    }

    /// The operator that the program gave, even if this call only moves data for it.
    #[inline]
    pub(super) fn given_op(&self) -> Option<ReduceOp> {
        self.op.or_else(|| self.reduction?.op)
    }

    /// Whether it has no names, counts or plan, and so nothing to clone or drop.
    #[inline(always)]
    fn is_bare(&self) -> bool {
        !matches!(self.operation, Operation::Custom(_))
            && matches!(self.shares, Shares::Even)
            && self.names.is_empty()
    }

    /// Returns a closure that clones this form. Inlined, that is only a few stores for a known collective.
    #[doc(hidden)]
    #[inline(always)]
    pub fn cloner(&self) -> impl Fn() -> Self {
        let bare = self.collective().filter(|_| self.is_bare());
        let Self { method, site, op, phase, shown_element, reduction, .. } = *self;
        #[inline(always)]
        move || match bare {
            Some(it) => Self { site, op, phase, shown_element, reduction, ..Self::new(method, it) },
            None => self.clone(),
        }
    }

    /// Copies the counts and the name that it borrows.
    #[inline(always)]
    pub(crate) fn into_owned(self) -> Form<'static> {
        let own = |counts: Cow<'_, [usize]>| Cow::Owned(counts.into_owned());
        Form {
            operation: match self.operation {
                Operation::Barrier => Operation::Barrier,
                Operation::Split => Operation::Split,
                Operation::Standard(collective) => Operation::Standard(collective),
                Operation::Custom(name) => Operation::Custom(name.into_owned().into()),
            },
            shares: match self.shares {
                Shares::Even => Shares::Even,
                Shares::Counts(counts) => Shares::Counts(own(counts)),
                Shares::Pairwise { send, recv } => {
                    Shares::Pairwise { send: own(send), recv: own(recv) }
                }
            },
            method: self.method,
            site: self.site,
            op: self.op,
            names: self.names,
            phase: self.phase,
            shown_element: self.shown_element,
            reduction: self.reduction,
        }
    }
}

/// One rank's collective call, with its types erased.
///
/// Unless the call has a `refusal`, the regions of a standard collective are exactly as long as its
/// shares say, and its root is in the group.
///
/// It prints as in `all_reduce(8 x f32, sum) at src/train.rs:12`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The arguments apart from the buffers.
    pub form: Form<'a>,
    /// The type of the program's elements. All lengths count elements of this type.
    pub element: ElementType,
    /// The length of a share when shares are even, or of the input of a custom collective.
    pub len: usize,
    /// Whether the input and output are parts of one buffer.
    pub in_place: bool,
    /// The memory that the collective reads on this rank.
    pub input: Region,
    /// The memory that the collective writes on this rank.
    pub output: Region,
    /// The error, if this rank's arguments are invalid.
    pub refusal: Option<Error>,
    /// The engine of this rank's device, if it has one.
    pub entered: Option<Entered>,
    pub(crate) shape: Shape,
}

impl<'a> Call<'a> {
    /// Creates a call with no buffers.
    #[inline(always)]
    pub fn new(form: Form<'a>) -> Self {
        Self {
            form,
            element: ElementType::U8,
            len: 0,
            in_place: false,
            input: Region::EMPTY,
            output: Region::EMPTY,
            refusal: None,
            entered: None,
            shape: Shape::new(),
        }
    }

    /// Returns the values that must be equal in the other ranks' calls.
    #[inline(always)]
    pub fn key(&self) -> Key<'_> {
        // Every field is named, so that a new one has to be put in the key or left out on purpose.
        #[rustfmt::skip]
        let Self {
            form: form @ Form {
                method, operation, shares, names, phase, op: _, reduction: _, site: _, shown_element: _,
            },
            element, len, shape, in_place: _, input: _, output: _, refusal: _, entered: _,
        } = self;
        Key {
            group_name: names.group(),
            label: names.label(),
            operation: Some(operation),
            phase: phase.map(|phase| (*method, phase)),
            terms: names.terms(),
            is_translation: names.original().is_some(),
            element: *element,
            op: form.given_op(),
            len: Some(*len),
            counts: match shares {
                Shares::Even => Counts::Even,
                Shares::Counts(counts) => Counts::Listed(counts),
                Shares::Pairwise { .. } => Counts::Pairwise,
            },
            shape,
        }
    }

    /// The dimensions that other ranks' buffers must have. If empty, any shape matches.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Whether the call has no names, counts, plan, shape, engine or refusal, and so needs no destructor.
    /// Asking before the call is passed on often lets the compiler remove the drop code.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_bare(&self) -> bool {
        self.form.is_bare()
            && self.refusal.is_none()
            && self.entered.is_none()
            && self.shape.is_empty()
            && !self.shape.spilled()
    }

    /// Whether it lends any memory.
    #[inline]
    pub(crate) fn lends(&self) -> bool {
        !(self.input.is_empty() && self.output.is_empty())
    }

    /// Returns a call that owns its counts and plan name. The regions are unchanged.
    pub fn into_owned(self) -> Call<'static> {
        let Self { form, element, len, in_place, input, output, refusal, entered, shape } = self;
        let form = form.into_owned();
        Call { form, element, len, in_place, input, output, refusal, entered, shape }
    }
}
