//! Sending and receiving tensors.
//!
//! A tensor is one message. Its header has its type and shape, for a receiver that does not know them.

use std::fmt;

use ruccl_core::backend::Description;
use ruccl_core::{Comm, Communicator, Error, ErrorKind, InProcessDevice, Request, Result};

use crate::call::for_requests;
use crate::step::{Flat, Refused};
use crate::tensor_type::check_size;
use crate::{Framework, Runs, Step, TensorCall, TensorType};

fn describe(tensor: &TensorType) -> Description {
    Description::new(tensor.to_string())
        .with("element type", tensor.element_name())
        .with("shape", &tensor.dims)
        .with_header(tensor.to_words())
}

impl<F: Framework, D: InProcessDevice> TensorCall<F, D> {
    /// Sends `tensor`, and waits until `peer` has received it.
    pub fn send(&self, tensor: &F::Tensor, peer: usize, tag: u32) -> Result<()> {
        let comm = &self.attributed().with_description(describe(&F::tensor_type(tensor)));
        Self::lend_input(comm, Step(Flat::Send { peer, tag }), tensor)
            .unwrap_or_else(|error| comm.send(&Refused(error), peer, tag).map(drop))
    }

    /// Returns, on `device`, the next tensor that `peer` sends with this tag, whatever its type and shape.
    pub fn recv(&self, device: &F::Device, peer: usize, tag: u32) -> Result<F::Tensor> {
        let comm = self.attributed();
        let offer = comm.with_description(Description::new("any tensor")).claim(peer, tag)?;
        let header = offer.header.and_then(|words| TensorType::from_words(&words));
        let Some(tensor) = header else {
            // No send has these terms, so the receive gives both ranks the reason.
            let description = Description::new("any tensor").with("header", ());
            comm.with_description(description.with_claim(offer.claim)).recv(
                &mut [0u8; 0],
                peer,
                tag,
            )?;
            return Err(Error::new(ErrorKind::Mismatch, "the message is not a tensor"));
        };
        let comm = &comm.with_description(describe(&tensor).with_claim(offer.claim));
        let [(nothing, _), (mut output, len)] = match Self::buffers(comm, device, &tensor) {
            Ok(buffers) => buffers,
            Err(error) => return comm.recv(&mut Refused(error.clone()), peer, tag).and(Err(error)),
        };
        F::run(comm, Step(Flat::Recv { peer, tag }), (&nothing, 0..0), (&mut output, 0..len))?;
        F::tensor(comm, device, output, &tensor.dims, None)
    }

    /// Sends `tensor` to `to` while it receives one from `from`, on the same device.
    pub fn send_recv(
        &self,
        tensor: &F::Tensor,
        to: usize,
        from: usize,
        tag: u32,
    ) -> Result<F::Tensor> {
        let send = self.start_send(tensor, to, tag);
        let received = self.recv(&F::device(tensor), from, tag);
        send.finish().and(received)
    }

    /// Starts to send a copy of `tensor`. The request gives `tensor` back.
    pub fn start_send(
        &self,
        tensor: &F::Tensor,
        peer: usize,
        tag: u32,
    ) -> Request<'static, F::Tensor> {
        let (tensor, tensor_type) = (tensor.clone(), F::tensor_type(tensor));
        let comm = &self.attributed().with_description(describe(&tensor_type));
        let device = &F::device(&tensor);
        let copied = Self::buffers(comm, device, &tensor_type).and_then(|[nothing, mut copy]| {
            let len = copy.1;
            F::read(comm, device, &tensor, |input, start| {
                let runs = Runs { count: 1, len, starts: [start, 0], strides: [len; 2] };
                if len == 0 { Ok(()) } else { F::copy(input, &mut copy.0, runs) }
            })??;
            Ok((copy, nothing))
        });
        match copied {
            Ok((copy, nothing)) => {
                F::start(comm, Step(Flat::Send { peer, tag }), copy, nothing).map(|_| tensor)
            }
            Err(error) => comm.nonblocking().send(Refused(error), peer, tag).map(|_| tensor),
        }
    }

    /// Starts to receive a tensor with the type, shape and device of `like`. If that fails, the request gives
    /// `like` back.
    pub fn start_recv(
        &self,
        like: &F::Tensor,
        peer: usize,
        tag: u32,
    ) -> Request<'static, F::Tensor> {
        let (like, device, tensor) = (like.clone(), F::device(like), F::tensor_type(like));
        let comm = self.attributed().with_description(describe(&tensor));
        match Self::buffers(&comm, &device, &tensor) {
            Ok([nothing, output]) => {
                let request = F::start(&comm, Step(Flat::Recv { peer, tag }), nothing, output);
                let comm = for_requests(&comm);
                request.try_map(like, move |output| {
                    F::tensor(&comm, &device, output, &tensor.dims, None)
                })
            }
            Err(error) => comm.nonblocking().recv(Refused(error), peer, tag).map(|_| like),
        }
    }

    /// An empty storage, and one for `tensor`, each with its length.
    fn buffers(
        comm: &Comm<D>,
        device: &F::Device,
        tensor: &TensorType,
    ) -> Result<[(F::Storage, usize); 2]> {
        let element = tensor.element()?;
        check_size(element, &tensor.dims)?;
        let zeros = |len| F::zeros(comm, device, element, len).map(|zeros| (zeros, len));
        Ok([zeros(0)?, zeros(tensor.len())?])
    }
}

/// Sends and receives of tensors that complete whatever order they are listed in.
pub struct Batch<'a, F: Framework, D> {
    comm: Comm<D>,
    messages: Vec<Listed<'a, F, D>>,
}

struct Listed<'a, F: Framework, D> {
    call: TensorCall<F, D>,
    tensor: F::Tensor,
    peer: usize,
    tag: u32,
    /// For a receive, what takes the tensor.
    store: Option<Store<'a, F>>,
}

type Store<'a, F> = Box<dyn FnOnce(<F as Framework>::Tensor) + 'a>;

impl<'a, F: Framework, D: InProcessDevice> Batch<'a, F, D> {
    /// An empty batch.
    pub fn new(comm: &impl Communicator<Device = D>) -> Self {
        Self { comm: comm.to_comm(), messages: Vec::new() }
    }

    /// Adds a send to `peer`.
    #[must_use]
    #[track_caller]
    pub fn send(mut self, tensor: F::Tensor, peer: usize, tag: u32) -> Self {
        let call = TensorCall::new(&self.comm, "send");
        self.messages.push(Listed { call, tensor, peer, tag, store: None });
        self
    }

    /// Adds a receive from `peer` of a tensor with the type and shape of `like`. If it succeeds, `store` gets it.
    #[must_use]
    #[track_caller]
    pub fn recv(
        mut self,
        like: F::Tensor,
        peer: usize,
        tag: u32,
        store: impl FnOnce(F::Tensor) + 'a,
    ) -> Self {
        let call = TensorCall::new(&self.comm, "recv");
        self.messages.push(Listed { call, tensor: like, peer, tag, store: Some(Box::new(store)) });
        self
    }

    /// Gives the message that was added last a label of its own.
    #[must_use]
    pub fn labelled(mut self, label: impl fmt::Display) -> Self {
        if let Some(last) = self.messages.last_mut() {
            last.call.comm = self.comm.with_label(label);
        }
        self
    }

    /// Starts them all, and waits for them all. The error is that of the first listed that failed.
    pub fn run(self) -> Result<()> {
        let start = |Listed { call, tensor, peer, tag, store }: Listed<'a, F, D>| match store {
            None => (call.start_send(&tensor, peer, tag), None),
            Some(store) => (call.start_recv(&tensor, peer, tag), Some(store)),
        };
        let started = Vec::from_iter(self.messages.into_iter().map(start));
        let mut result = Ok(());
        for (request, store) in started {
            result =
                result.and(request.finish().map(|tensor| _ = store.map(|store| store(tensor))));
        }
        result
    }
}

impl<F: Framework, D> fmt::Debug for Batch<'_, F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.messages.iter().map(|it| it.call.to_string())).finish()
    }
}
