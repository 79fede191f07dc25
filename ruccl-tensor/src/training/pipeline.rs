//! The one-forward-one-backward schedule of a pipeline.

use std::collections::VecDeque;

use ruccl_core::{Communicator, Error, ErrorKind, InProcessDevice, Request, Result};

use super::Groups;
use crate::{Framework, TensorCall};

const ACTIVATIONS: u32 = 0;
const GRADIENTS: u32 = 1;

/// Runs this stage's forward and backward passes over a micro-batch for each of `weights`, which
/// every stage gives alike.
///
/// `forward` gets the number of a micro-batch and, except on the first stage, the output of the stage before. It
/// returns its own output and what its backward pass needs. `backward` gets that and, except on the last stage, the
/// gradient of the output. Except on the first stage, it returns the gradient of the input.
///
/// A stage holds the activations of no more micro-batches than there are stages from it on.
pub fn run_pipeline<F: Framework, D: InProcessDevice, S>(
    (groups, call): (&Groups<D>, &TensorCall<F, D>),
    (device, weights): (&F::Device, &[usize]),
    mut forward: impl FnMut(usize, Option<F::Tensor>) -> Result<(F::Tensor, S)>,
    mut backward: impl FnMut(usize, S, Option<F::Tensor>) -> Result<Option<F::Tensor>>,
) -> Result<()> {
    let (stage, stages) = (groups.pipeline.rank(), groups.pipeline.world_size());
    let (previous, next) = (stage.checked_sub(1), Some(stage + 1).filter(|&next| next < stages));
    let count = weights.len();
    check_count(&call.on(groups.shard.with_label("micro-batches")), count)?;
    let named = |what: &str, index: usize| {
        call.on(groups.pipeline.with_label(format_args!(
            "{what} {} of {count}, weight {}",
            index + 1,
            weights[index]
        )))
    };
    let mut sends = Sends([VecDeque::new(), VecDeque::new()]);
    let (mut saved, mut forwards) = (VecDeque::new(), 0);
    for index in 0..count {
        while forwards < count.min(index + stages - stage) {
            let call = named("activation", forwards);
            let input = previous.map(|peer| call.recv(device, peer, ACTIVATIONS)).transpose()?;
            let (output, state) = forward(forwards, input)?;
            sends.0[0].extend(next.map(|peer| call.start_send(&output, peer, ACTIVATIONS)));
            saved.push_back(state);
            forwards += 1;
        }
        let call = named("gradient", index);
        let of_output = next.map(|peer| call.recv(device, peer, GRADIENTS)).transpose()?;
        // The gradient shows that the activation has been received.
        sends.finish_oldest(0)?;
        let of_input =
            backward(index, saved.pop_front().expect("its forward pass has run"), of_output)?;
        sends.finish_oldest(1)?;
        sends.0[1]
            .extend(previous.zip(of_input).map(|(peer, it)| call.start_send(&it, peer, GRADIENTS)));
    }
    sends.finish_oldest(1)
}

/// The sends of activations and of gradients that are under way. After a failure they are withdrawn.
struct Sends<T>([VecDeque<Request<'static, T>>; 2]);

impl<T> Sends<T> {
    fn finish_oldest(&mut self, which: usize) -> Result<()> {
        self.0[which].pop_front().map_or(Ok(()), |send| send.finish().map(drop))
    }
}

impl<T> Drop for Sends<T> {
    fn drop(&mut self) {
        self.0
            .iter_mut()
            .flat_map(|sends| sends.drain(..))
            .for_each(|send| drop(send.into_future()));
    }
}

/// Fails unless all ranks of the shard axis have `count` micro-batches, since they run each pass together.
fn check_count<F: Framework, D: InProcessDevice>(
    call: &TensorCall<F, D>,
    count: usize,
) -> Result<()> {
    let shard = call.attributed();
    let mut counts = vec![count; shard.world_size()];
    if counts.len() > 1 {
        shard.all_gather_in_place(&mut counts)?;
    }
    if counts.iter().all(|&other| other == count) {
        return Ok(());
    }
    let problem = format!(
        "the ranks of the `shard` axis have {counts:?} micro-batches, but must run the same number; \
         add micro-batches of weight 0"
    );
    Err(Error::new(ErrorKind::Mismatch, problem))
}
