//! A user's call on tensors, and the collectives that it can run.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::panic::Location;

use ruccl_core::backend::{Description, Site};
use ruccl_core::{
    Comm, Communicator, Error, ErrorKind, InProcessDevice, ReduceOp, Request, Result,
};

use crate::exchange::{Exchange, Kind};
use crate::operation::describe;
use crate::step::{Flat, Refused};
use crate::{Backward, Framework, Operation, Step, TensorType};

/// A call that a user has made on tensors of the framework `F`.
///
/// A framework runs collectives deep inside its own code, where `#[track_caller]` does not reach. So this
/// keeps the user's method and line for reports.
pub struct TensorCall<F, D> {
    pub(crate) comm: Comm<D>,
    pub(crate) method: &'static str,
    pub(crate) site: Site,
    framework: PhantomData<fn() -> F>,
}

/// A tensor, and what a call does with it.
pub type Operand<'a, F> = (Operation, &'a <F as Framework>::Tensor);

/// The device of an output, and its place in the graph if its input is tracked.
type Destination<F> = (
    <F as Framework>::Device,
    Option<(<F as Framework>::Tensor, Backward<<F as Framework>::Tensor>)>,
);

impl<F: Framework, D: InProcessDevice> TensorCall<F, D> {
    /// A call of `method`, from the line that called it.
    #[track_caller]
    pub fn new(comm: &impl Communicator<Device = D>, method: &'static str) -> Self {
        Self { comm: comm.to_comm(), method, site: Location::caller(), framework: PhantomData }
    }

    /// The same method and line, on another handle.
    pub(crate) fn on(&self, comm: Comm<D>) -> Self {
        Self { comm, ..*self }
    }

    /// A handle for one use of the method.
    pub(crate) fn attributed(&self) -> Comm<D> {
        self.comm.in_method(self.method, self.site)
    }

    /// Runs `operation` on `tensor`. If any rank has bad arguments or other ones, it fails on all.
    pub fn run(&self, operation: Operation, tensor: &F::Tensor) -> Result<F::Tensor> {
        Ok(self.run_together(&[(operation, tensor)])?.remove(0))
    }

    /// Runs one collective on all of `operands`, whose operations differ only in dimensions and counts.
    pub fn run_together(&self, operands: &[Operand<'_, F>]) -> Result<Vec<F::Tensor>> {
        self.run_described(operands, describe::<F>(operands))
    }

    /// Checks that `tensor` holds the same bits on every rank.
    pub fn check_replicated(&self, tensor: &F::Tensor) -> Result<()> {
        let description = describe::<F>(&[(Operation::FanOut, tensor)]);
        Self::check_bits(&self.attributed().with_description(description), tensor, "")
    }

    /// Starts what [`run`](Self::run) does, on a copy of the elements. If it fails, the request gives
    /// `tensor` back. [`Operation::FanOut`] and [`Operation::Shard`] are refused, since they send nothing.
    pub fn start(&self, operation: Operation, tensor: &F::Tensor) -> Request<'static, F::Tensor> {
        let request = self.start_together(&[(operation, tensor)]);
        request.try_map(tensor.clone(), |mut outputs| Ok(outputs.remove(0)))
    }

    /// Starts what [`run_together`](Self::run_together) does, on a copy of the elements.
    pub fn start_together(&self, operands: &[Operand<'_, F>]) -> Request<'static, Vec<F::Tensor>> {
        let comm = self.attributed().with_description(describe::<F>(operands));
        if operands.is_empty() {
            return comm.nonblocking().barrier().map(|()| Vec::new());
        }
        let prepared = self.exchange(operands).and_then(|exchange| match exchange.kind {
            Kind::Keep(_) => {
                Err(Error::new(ErrorKind::Unsupported, "it sends nothing, so it only blocks"))
            }
            _ => Ok((Self::pack(&comm, &exchange, operands)?, exchange)),
        });
        let ([input, output], exchange) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => {
                let refusal = comm.nonblocking().all_reduce(Refused(error), ReduceOp::Sum);
                return refusal.map(|_| Vec::new());
            }
        };
        let request = F::start(&comm, exchange.step(false), input, output);
        let (destinations, comm) = (self.destinations(&comm, operands), for_requests(&comm));
        request.try_map(Vec::new(), move |flat| Self::unpack(&comm, &exchange, flat, destinations?))
    }

    pub(crate) fn run_described(
        &self,
        operands: &[Operand<'_, F>],
        description: Description,
    ) -> Result<Vec<F::Tensor>> {
        let comm = &self.attributed().with_description(description);
        let Some(&(_, first)) = operands.first() else { return comm.barrier().map(|_| Vec::new()) };
        let met = self.exchange(operands).and_then(|it| Ok((Self::meet(comm, &it, operands)?, it)));
        let (flat, exchange) = met.map_err(|error| Refused(error).meet(comm))?;
        let flat = flat?;
        if matches!(exchange.kind, Kind::Keep(_)) && verifies_replicas(comm) {
            let hint = "\n  hint: this call needs a tensor that is the same on every rank";
            Self::check_bits(comm, first, hint)?;
        }
        Self::unpack(comm, &exchange, flat, self.destinations(comm, operands)?)
    }

    /// Fails unless `tensor` is the same on every rank. A mismatch gets the `hint`.
    pub(crate) fn check_bits(comm: &Comm<D>, tensor: &F::Tensor, hint: &str) -> Result<()> {
        let checked = Self::lend_input(comm, Step(Flat::CheckReplicated), tensor);
        checked.map_err(|error| Refused(error).meet(comm))?.map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error.with_notes(hint),
            _ => error,
        })
    }

    /// Runs a `step` that only reads `tensor`. The outer error is one that the other ranks have yet to hear.
    pub(crate) fn lend_input(
        comm: &Comm<D>,
        step: Step<'_>,
        tensor: &F::Tensor,
    ) -> Result<Result<()>> {
        let (device, tensor_type) = (F::device(tensor), F::tensor_type(tensor));
        let mut nothing = F::zeros(comm, &device, tensor_type.element()?, 0)?;
        F::read(comm, &device, tensor, |input, start| {
            F::run(comm, step, (input, start..start + tensor_type.len()), (&mut nothing, 0..0))
        })
    }

    pub(crate) fn exchange(&self, operands: &[Operand<'_, F>]) -> Result<Exchange> {
        let (rank, ranks) = (self.comm.rank(), self.comm.world_size());
        let parts =
            operands.iter().map(|(it, tensor)| it.part(&F::tensor_type(tensor), rank, ranks));
        Exchange::new(parts.collect::<Result<_>>()?)
    }

    /// Makes the blocking call. The outer error is one that the other ranks have yet to hear.
    fn meet(
        comm: &Comm<D>,
        exchange: &Exchange,
        operands: &[Operand<'_, F>],
    ) -> Result<Result<F::Storage>> {
        let (tensor, device) = (operands[0].1, F::device(operands[0].1));
        match exchange.kind {
            Kind::Keep(share) => {
                let kept = Self::keep(comm, exchange, tensor, share)?;
                Ok(comm.barrier().map(|_| kept))
            }
            kind if exchange.input.is_direct() && !matches!(kind, Kind::Broadcast(_)) => {
                let len = exchange.output.len();
                let mut output = F::zeros(comm, &device, exchange.element, len)?;
                let result = F::read(comm, &device, tensor, |input, start| {
                    let input = (input, start..start + exchange.input.len());
                    F::run(comm, exchange.step(true), input, (&mut output, 0..len))
                })?;
                Ok(result.map(|()| output))
            }
            _ => {
                let [(input, sent), (mut output, len)] = Self::pack(comm, exchange, operands)?;
                let step = exchange.step(false);
                Ok(F::run(comm, step, (&input, 0..sent), (&mut output, 0..len)).map(|()| output))
            }
        }
    }

    /// A copy of one `share` of `tensor`.
    pub(crate) fn keep(
        comm: &Comm<D>,
        exchange: &Exchange,
        tensor: &F::Tensor,
        share: usize,
    ) -> Result<F::Storage> {
        let device = F::device(tensor);
        let mut kept = F::zeros(comm, &device, exchange.element, exchange.output.len())?;
        F::read(comm, &device, tensor, |input, start| {
            exchange.input.keep(share, start).map_or(Ok(()), |runs| F::copy(input, &mut kept, runs))
        })??;
        Ok(kept)
    }

    /// The call's own input and output, each with its length.
    fn pack(
        comm: &Comm<D>,
        exchange: &Exchange,
        operands: &[Operand<'_, F>],
    ) -> Result<[(F::Storage, usize); 2]> {
        let device = &F::device(operands[0].1);
        let zeros = |len| Ok::<_, Error>((F::zeros(comm, device, exchange.element, len)?, len));
        let mut packed = zeros(exchange.input.len())?;
        if !matches!(exchange.kind, Kind::Broadcast(root) if root != comm.rank()) {
            for (index, (_, tensor)) in operands.iter().enumerate() {
                F::read(comm, device, tensor, |input, start| {
                    let mut copies = exchange.input.pack(index, start);
                    copies.try_for_each(|runs| F::copy(input, &mut packed.0, runs))
                })??;
            }
        }
        match exchange.is_in_place() {
            true => Ok([zeros(0)?, packed]),
            false => Ok([packed, zeros(exchange.output.len())?]),
        }
    }

    fn unpack(
        comm: &Comm<D>,
        exchange: &Exchange,
        flat: F::Storage,
        mut destinations: Vec<Destination<F>>,
    ) -> Result<Vec<F::Tensor>> {
        if exchange.output.is_direct() {
            let (device, parent) = destinations.remove(0);
            return Ok(vec![F::tensor(comm, &device, flat, &exchange.output_dims[0], parent)?]);
        }
        let flat_device = destinations[0].0.clone();
        let outputs = destinations.into_iter().zip(&exchange.output_dims).enumerate();
        let unpack = |(index, ((device, parent), dims)): (usize, (Destination<F>, &Vec<usize>))| {
            let mut own = F::zeros(comm, &flat_device, exchange.element, dims.iter().product())?;
            exchange.output.unpack(index).try_for_each(|runs| F::copy(&flat, &mut own, runs))?;
            F::tensor(comm, &device, own, dims, parent)
        };
        outputs.map(unpack).collect()
    }

    /// Where the outputs go of the call that has just been started on `comm`.
    fn destinations(
        &self,
        comm: &Comm<D>,
        operands: &[Operand<'_, F>],
    ) -> Result<Vec<Destination<F>>> {
        let is_tracked = operands.iter().any(|(_, tensor)| F::is_tracked(tensor));
        let number = if is_tracked { number_of_last_call(comm)? } else { 0 };
        let destination = |(index, operand @ &(_, tensor)): (usize, &Operand<'_, F>)| {
            let parent = || (tensor.clone(), self.backward(operand, (number, index)));
            (F::device(tensor), F::is_tracked(tensor).then(parent))
        };
        Ok(operands.iter().enumerate().map(destination).collect())
    }

    /// A tensor of zeros.
    pub(crate) fn zeros(&self, device: &F::Device, tensor: &TensorType) -> Result<F::Tensor> {
        let element = tensor.element()?;
        let storage = F::zeros(&self.comm, device, element, tensor.len())?;
        F::tensor(&self.comm, device, storage, &tensor.dims, None)
    }
}

/// A handle for a request to keep, which does not count as a running thread.
pub(crate) fn for_requests<D: InProcessDevice>(comm: &Comm<D>) -> Comm<D> {
    comm.backend().for_requests().map_or_else(|| comm.clone(), |backend| comm.with_backend(backend))
}

/// Whether calls on `comm` verify what they assume about replicas.
pub(crate) fn verifies_replicas(comm: &impl Communicator) -> bool {
    comm.world_size() > 1 && comm.backend().verifies_replicas()
}

/// A number that is the same on all ranks, and that tells the call from every other.
fn number_of_last_call(comm: &impl Communicator) -> Result<u64> {
    if let Some(number) = comm.backend().last_collective() {
        return Ok(number);
    }
    let mut random = RandomState::new().hash_one(());
    comm.broadcast(&mut random, 0).map(|_| random)
}

impl<F, D> fmt::Display for TensorCall<F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.method, self.site.file(), self.site.line())
    }
}

impl<F, D> fmt::Debug for TensorCall<F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorCall({self})")
    }
}
