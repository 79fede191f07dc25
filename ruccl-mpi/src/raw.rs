//! The calls into MPI.
//!
//! The `mpi` crate's safe requests borrow their buffers for a lexical scope. A call that several
//! threads poll has no such scope, so this module uses the raw bindings. Every communicator here
//! aborts the job on an error. So only the call that creates the first one has its return code
//! checked.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi;
use mpi::raw::{AsRaw, FromRaw};
use mpi::topology::SimpleCommunicator;
use ruccl_core::{ElementType, Error, ReduceOp, Result};

use crate::span::Span;
use crate::unseen::print_error;

/// Every MPI has at least this many tags.
pub(crate) const TAGS: u64 = 1 << 15;

/// Takes the value that an MPI call writes through its last pointer.
///
/// # Safety
///
/// `call` initialises the value.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> c_int) -> T {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr());
    // SAFETY: `call` has initialised it.
    unsafe { value.assume_init() }
}

/// MPI counts in `int`. Callers cut their buffers into pieces, so nothing is ever truncated.
fn count(len: usize) -> c_int {
    c_int::try_from(len).expect("a piece is shorter than 2^31")
}

/// The tag for something that has this number.
fn tag_of(number: u64) -> c_int {
    (number % TAGS) as c_int
}

/// An MPI communicator of this crate's own.
#[derive(Debug)]
pub(crate) struct RawComm(ffi::MPI_Comm);

/// A send, receive or reduction in progress.
#[must_use]
pub(crate) struct Request(ffi::MPI_Request);

/// A message that has been claimed, but whose bytes are still with its sender.
#[must_use]
pub(crate) struct Probed {
    handle: ffi::MPI_Message,
    pub(crate) len: usize,
}

// SAFETY: under `MPI_THREAD_MULTIPLE`, any thread may use a communicator.
unsafe impl Send for RawComm {}
// SAFETY: under `MPI_THREAD_MULTIPLE`, several threads may use a communicator at once.
unsafe impl Sync for RawComm {}
// SAFETY: under `MPI_THREAD_MULTIPLE`, any one thread at a time may test a request.
unsafe impl Send for Request {}
// SAFETY: under `MPI_THREAD_MULTIPLE`, any thread may receive a message that another has probed.
unsafe impl Send for Probed {}

/// A copy of `original`, whose messages the program's own cannot meet, and which ends the job on an
/// error. Every process of `original` calls it.
///
/// # Safety
///
/// MPI is running.
pub(crate) unsafe fn copy(original: &SimpleCommunicator) -> Result<SimpleCommunicator> {
    let mut comm = MaybeUninit::uninit();
    // SAFETY: MPI is running, and is given room for a handle.
    let code = unsafe { ffi::MPI_Comm_dup(original.as_raw(), comm.as_mut_ptr()) };
    // The program may have told its communicator to return errors.
    if code != ffi::MPI_SUCCESS as c_int {
        return Err(Error::device(format!("MPI_Comm_dup returned error {code}")));
    }
    // SAFETY: MPI has written the handle of a new intra-communicator, which nothing else owns.
    unsafe {
        ffi::MPI_Comm_set_errhandler(comm.assume_init(), ffi::RSMPI_ERRORS_ARE_FATAL);
        Ok(SimpleCommunicator::from_raw(comm.assume_init()))
    }
}

/// A standing receive for the next message from anyone, which is far quicker than probing for it.
pub(crate) struct Listener {
    request: Request,
    is_started: bool,
    /// A raw pointer, since MPI writes to it while the listener is borrowed or moved.
    buffer: *mut [u8; Self::CAPACITY],
}

// SAFETY: the listener owns its buffer, and any one thread at a time may use its request.
unsafe impl Send for Listener {}

impl Listener {
    /// The longest message that it takes.
    pub(crate) const CAPACITY: usize = 32 << 10;

    pub(crate) fn new(comm: &RawComm) -> Self {
        let buffer = Box::into_raw(Box::new([0; Self::CAPACITY]));
        // SAFETY: the buffer has this length, and is freed only once the request has been.
        let request = Request(unsafe {
            let (from, tag) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG);
            let (to, len) = (buffer.cast(), count(Self::CAPACITY));
            output(|out| ffi::MPI_Recv_init(to, len, ffi::RSMPI_UINT8_T, from, tag, comm.0, out))
        });
        Self { request, is_started: false, buffer }
    }

    /// The sender and bytes of the next message, if it has come.
    #[inline]
    pub(crate) fn poll(&mut self) -> Option<(usize, &[u8])> {
        let (request, mut status) = (&raw mut self.request.0, MaybeUninit::zeroed());
        // SAFETY: the request is started only when it is inactive. MPI writes the flag, and zeros are
        // a valid status. It leaves the buffer alone until the next start, which needs `self` again.
        unsafe {
            if !self.is_started {
                ffi::MPI_Start(request);
            }
            self.is_started = output(|done| ffi::MPI_Test(request, done, status.as_mut_ptr())) == 0;
            (!self.is_started).then(|| {
                let status: ffi::MPI_Status = status.assume_init();
                let len = output(|len| ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, len));
                (status.MPI_SOURCE as usize, &(&*self.buffer)[..len as usize])
            })
        }
    }

    pub(crate) fn close(mut self) {
        let request = &raw mut self.request.0;
        // SAFETY: the handle is live. Once a cancelled receive has been waited for, MPI has finished
        // with its buffer, which came from a box.
        unsafe {
            if self.is_started {
                ffi::MPI_Cancel(request);
                ffi::MPI_Wait(request, ffi::RSMPI_STATUS_IGNORE);
            }
            ffi::MPI_Request_free(request);
            drop(Box::from_raw(self.buffer));
        }
    }
}

impl RawComm {
    /// A copy of `world`. Every process calls it.
    ///
    /// # Safety
    ///
    /// `world` ends the job on an error. MPI runs with `MPI_THREAD_MULTIPLE` whenever the copy, or
    /// anything made from it, is used.
    pub(crate) unsafe fn copy_of(world: &SimpleCommunicator) -> Self {
        // SAFETY: MPI writes the new handle, or ends the job. The copy inherits that handler.
        Self(unsafe { output(|comm| ffi::MPI_Comm_dup(world.as_raw(), comm)) })
    }

    /// A communicator of these distinct ranks, each of which calls it with the same `number`,
    /// which tells it from others that threads are making at the same time.
    pub(crate) fn subgroup(&self, ranks: &[usize], number: u64) -> Self {
        let tag = tag_of(number);
        let ranks: Vec<c_int> = ranks.iter().map(|&rank| count(rank)).collect();
        // SAFETY: the handles are live, the list is as long as stated, and MPI writes each output.
        unsafe {
            let mut all = output(|all| ffi::MPI_Comm_group(self.0, all));
            let mut some =
                output(|some| ffi::MPI_Group_incl(all, count(ranks.len()), ranks.as_ptr(), some));
            let comm = output(|comm| ffi::MPI_Comm_create_group(self.0, some, tag, comm));
            ffi::MPI_Group_free(&raw mut all);
            ffi::MPI_Group_free(&raw mut some);
            ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_ARE_FATAL);
            Self(comm)
        }
    }

    pub(crate) fn free(mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { ffi::MPI_Comm_free(&raw mut self.0) };
    }

    pub(crate) fn send(&self, bytes: Span, to: usize, number: u64) -> Request {
        let tag = tag_of(number);
        let (address, len, to) = (bytes.address().cast(), count(bytes.len()), count(to));
        // SAFETY: a span outlives the requests made on it.
        Request(unsafe {
            output(|out| ffi::MPI_Isend(address, len, ffi::RSMPI_UINT8_T, to, tag, self.0, out))
        })
    }

    /// Claims the message that `from` has sent with this number, if it has come. Numbers share tags,
    /// so those with a lower one must have been claimed.
    pub(crate) fn probe(&self, from: usize, number: u64) -> Option<Probed> {
        let (mut handle, mut status) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: MPI writes the flag, and if it is set the handle. Zeros are a valid status.
        unsafe {
            let (from, tag) = (count(from), tag_of(number));
            let found = output(|found| {
                ffi::MPI_Improbe(from, tag, self.0, found, handle.as_mut_ptr(), status.as_mut_ptr())
            });
            (found != 0).then(|| {
                let status: ffi::MPI_Status = status.assume_init();
                let len = output(|len| ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, len));
                Probed { handle: handle.assume_init(), len: len as usize }
            })
        }
    }

    /// Starts one of MPI's own reductions, on an input and an output that do not overlap.
    ///
    /// # Safety
    ///
    /// Every rank starts the same ones in the same order, on inputs of one length. An output that
    /// gets a result has that length too.
    pub(crate) unsafe fn reduce(
        &self,
        reduction: Reduction,
        operator: Operator,
        (input, result): (Span, Span),
    ) -> Request {
        let ((datatype, op), comm) = (operator.handles(), self.0);
        let len = count(input.len() / operator.element.size());
        let (from, to) = (input.address().cast(), result.address().cast());
        // SAFETY: spans outlive the requests made on them, and the ranks agree on the length.
        Request(unsafe {
            output(|out| match reduction {
                Reduction::All => ffi::MPI_Iallreduce(from, to, len, datatype, op, comm, out),
                Reduction::Scan => ffi::MPI_Iscan(from, to, len, datatype, op, comm, out),
                Reduction::To(root) => {
                    ffi::MPI_Ireduce(from, to, len, datatype, op, count(root), comm, out)
                }
            })
        })
    }
}

/// Ends every process of the job, with `reason` on standard error.
pub(crate) fn end_job(reason: &str) -> ! {
    print_error(&reason);
    // SAFETY: it is given no memory, and this crate calls it only while MPI is running.
    unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    std::process::abort()
}

impl Request {
    /// Whether it is complete. It may be asked again after that.
    pub(crate) fn test(&mut self) -> bool {
        // SAFETY: the handle is live or null, and MPI writes the flag.
        unsafe {
            output(|done| ffi::MPI_Test(&raw mut self.0, done, ffi::RSMPI_STATUS_IGNORE)) != 0
        }
    }
}

impl Probed {
    /// Starts to fetch it into a span of exactly its length.
    pub(crate) fn receive(mut self, into: Span) -> Request {
        assert_eq!(self.len, into.len());
        let (address, len, handle) = (into.address().cast(), count(self.len), &raw mut self.handle);
        // SAFETY: the handle is used once, and a span outlives the requests made on it.
        Request(unsafe {
            output(|out| ffi::MPI_Imrecv(address, len, ffi::RSMPI_UINT8_T, handle, out))
        })
    }

    /// Fetches it now.
    pub(crate) fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the vector is left alone until the request is complete.
        let mut request = self.receive(unsafe { Span::new(bytes.as_mut_ptr(), bytes.len()) });
        while !request.test() {}
        bytes
    }
}

/// Who gets the result of one of MPI's reductions.
#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    All,
    Scan,
    To(usize),
}

/// A type and operator that MPI reduces by ruccl's rules, except for the order of the fold.
#[derive(Clone, Copy)]
pub(crate) struct Operator {
    element: ElementType,
    op: ReduceOp,
}

impl Operator {
    /// MPI has no 16-bit floats and no exact integer mean, does not say what the minimum of a NaN
    /// is, and may saturate small integers where they should wrap. A mean is summed here.
    pub(crate) fn new(element: ElementType, op: ReduceOp) -> Option<Self> {
        use ElementType::{F32, F64, I32, I64, U32, U64};
        let offered = match element {
            F32 | F64 => matches!(op, ReduceOp::Sum | ReduceOp::Product | ReduceOp::Mean),
            I32 | I64 | U32 | U64 => op != ReduceOp::Mean,
            _ => false,
        };
        offered.then_some(Self { element, op })
    }

    fn handles(self) -> (ffi::MPI_Datatype, ffi::MPI_Op) {
        // SAFETY: these statics are constants.
        unsafe {
            let datatype = match self.element {
                ElementType::F32 => ffi::RSMPI_FLOAT,
                ElementType::F64 => ffi::RSMPI_DOUBLE,
                ElementType::I32 => ffi::RSMPI_INT32_T,
                ElementType::I64 => ffi::RSMPI_INT64_T,
                ElementType::U32 => ffi::RSMPI_UINT32_T,
                ElementType::U64 => ffi::RSMPI_UINT64_T,
                other => unreachable!("`new` refuses {other}"),
            };
            let op = match self.op {
                ReduceOp::Sum | ReduceOp::Mean => ffi::RSMPI_SUM,
                ReduceOp::Product => ffi::RSMPI_PROD,
                ReduceOp::Min => ffi::RSMPI_MIN,
                ReduceOp::Max => ffi::RSMPI_MAX,
                ReduceOp::BitAnd => ffi::RSMPI_BAND,
                ReduceOp::BitOr => ffi::RSMPI_BOR,
                ReduceOp::BitXor => ffi::RSMPI_BXOR,
                other => unreachable!("{other} is not an operator of MPI's"),
            };
            (datatype, op)
        }
    }
}
