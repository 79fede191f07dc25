//! One rank's loop over the epochs.

use std::sync::OnceLock;

use burn_optim::{GradientsAccumulator, GradientsParams};
use burn_train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainingComponents,
    TrainingItem, ValidLoader,
};
use ruccl_core::{Communicator, Error, ErrorKind, ReduceOp, Result};
use ruccl_tensor::{Averaging, identify};

use super::DataParallel;
use crate::framework::call;
use crate::host::HostTensor;
use crate::weights::Reader;
use crate::{average_gradients, broadcast_module};

pub(super) struct Strategy<C> {
    pub(super) settings: DataParallel<C>,
    /// The error of a call, for which burn's result has no place.
    pub(super) failure: OnceLock<Error>,
}

/// What a rank wants to do next. The ranks all do the greatest.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Finish,
    Continue,
    Stop,
    Fail,
}

impl<M: LearnerModel, C: Communicator> SupervisedLearningStrategy<M> for Strategy<C> {
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        mut learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let mut run =
            Run { settings: &self.settings, components: &mut components, learner: &mut learner };
        let model =
            run.epochs(first_epoch, train, valid).map_err(|error| _ = self.failure.set(error));
        (model.unwrap_or_else(|()| learner.model()), components.event_processor)
    }
}

struct Run<'a, M: LearnerModel, C> {
    settings: &'a DataParallel<C>,
    components: &'a mut TrainingComponents<M>,
    learner: &'a mut Learner<M>,
}

impl<M: LearnerModel, C: Communicator> Run<'_, M, C> {
    fn epochs(
        &mut self,
        first: usize,
        mut train: TrainLoader<M>,
        valid: ValidLoader<M>,
    ) -> Result<M> {
        let DataParallel { comm, splits_data, .. } = self.settings;
        self.check_replicas()?;
        let no_weights = || Error::new(ErrorKind::InvalidArgument, "the model has no parameters");
        let device = self.learner.model().devices().into_iter().next().ok_or_else(no_weights)?;
        let device = if device.is_autodiff() { device } else { device.autodiff() };
        self.learner.fork(&device);
        if *splits_data {
            let (items, ranks) = (train.num_items(), comm.world_size());
            let start = |rank: usize| (rank * items).div_ceil(ranks);
            train = train.slice(start(comm.rank()), start(comm.rank() + 1));
        }
        let (train, valid) = (train.to_device(&device), valid.to_device(&device.inner()));

        for epoch in first..=self.components.num_epochs {
            self.tell(LearnerEvent::StartSplit {
                epoch_number: epoch,
                total_items: train.num_items(),
            });
            let is_whole = self.train(&train)?;
            self.tell(LearnerEvent::EndSplit(epoch));
            let mut has_converged = is_whole && comm.rank() == 0 && self.validate(epoch, &valid);
            comm.broadcast(&mut has_converged, 0)?;
            if self.agree(Next::Finish)? == Next::Stop || has_converged {
                break;
            }
        }
        // Each rank has kept running statistics of its own.
        broadcast_module(comm, self.learner.model(), 0)
    }

    /// Checks that the ranks begin with equal weights, each in memory of its own.
    fn check_replicas(&self) -> Result<()> {
        let mut parameters = Reader::of(&self.learner.model()).parameters;
        for parameter in &mut parameters {
            if let HostTensor::Constant(values) = &parameter.values {
                let bytes = values.bytes();
                parameter.identity = (!bytes.is_empty()).then(|| identify(bytes.as_ptr()));
            }
        }
        let hint = "\n  hint: give each rank's `Learner` a model from `broadcast_module`";
        let checked =
            call(&self.settings.comm, "DataParallel::launch").check_parameters(&parameters);
        checked
            .map_err(|error| if error.kind().is_fatal() { error } else { error.with_notes(hint) })
    }

    /// Returns what the ranks do next. It is an error if burn has reported one on any.
    fn agree(&self, wish: Next) -> Result<Next> {
        let interrupter = &self.components.interrupter;
        let own = match (interrupter.error(), interrupter.should_stop()) {
            (Some(_), _) => Next::Fail,
            (None, true) => Next::Stop,
            (None, false) => wish,
        };
        let comm = &self.settings.comm;
        // The rank comes second, so that the greatest names one that has failed.
        let mut greatest = (own as u64) << 32 | comm.members()[comm.rank()] as u64;
        comm.all_reduce(&mut greatest, ReduceOp::Max)?;
        let rank = greatest as u32 as usize;
        match [Next::Finish, Next::Continue, Next::Stop, Next::Fail][(greatest >> 32) as usize] {
            Next::Fail => {
                Err(Error::other(format!("training failed on rank {rank}")).with_ranks([rank]))
            }
            Next::Stop if own != Next::Stop => {
                interrupter.stop(Some(&format!("rank {rank} was interrupted")));
                Ok(Next::Stop)
            }
            next => Ok(next),
        }
    }

    /// Trains until every rank's data has ended, and returns whether it was not interrupted before that.
    fn train(&mut self, loader: &TrainLoader<M>) -> Result<bool> {
        let (mut batches, mut seen, mut accumulated) =
            (loader.iter(), 0, GradientsAccumulator::new());
        let (per_step, mut iteration) = (self.components.grad_accumulation.unwrap_or(1), 0);
        let next = loop {
            let batch = batches
                .next()
                .and_then(|it| it.map_err(|it| self.components.interrupter.fail(it)).ok());
            let next = self.agree(if batch.is_some() { Next::Continue } else { Next::Finish })?;
            if next != Next::Continue {
                break next;
            }
            let (mut gradients, item) = match batch.map(|batch| self.learner.train_step(batch)) {
                Some(output) => (output.grads, Some(output.item)),
                None => (GradientsParams::new(), None),
            };
            let (progress, model) = (batches.progress(), self.learner.model());
            let items =
                progress.items_processed - std::mem::replace(&mut seen, progress.items_processed);
            let averaging = Averaging::new(self.settings.bucket_bytes).with_weight(items as f64);
            average_gradients(&self.settings.comm, &model, &mut gradients, averaging)?;
            accumulated.accumulate(&model, gradients);
            iteration += 1;
            if iteration % per_step == 0 {
                self.step(accumulated.grads());
            }
            if let Some(item) = item {
                let rate = Some(self.learner.lr_current());
                self.tell(LearnerEvent::ProcessedItem(TrainingItem::new(
                    item,
                    progress,
                    Some(iteration),
                    rate,
                )));
            }
        };
        if next == Next::Finish && iteration % per_step != 0 {
            self.step(accumulated.grads());
        }
        Ok(next == Next::Finish)
    }

    fn step(&mut self, gradients: GradientsParams) {
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
    }

    /// Validates, ends the epoch and saves a checkpoint. Returns whether to stop early.
    fn validate(&mut self, epoch: usize, loader: &ValidLoader<M>) -> bool {
        let TrainingComponents { event_processor: events, interrupter, .. } = self.components;
        let (model, mut batches, mut iteration) = (self.learner.model().valid(), loader.iter(), 0);
        let start =
            LearnerEvent::StartSplit { epoch_number: epoch, total_items: loader.num_items() };
        interrupter.fail_on_error(events.process_valid(start));
        while !interrupter.should_stop()
            && let Some(batch) =
                batches.next().and_then(|it| it.map_err(|it| interrupter.fail(it)).ok())
        {
            iteration += 1;
            let item = TrainingItem::new(
                InferenceStep::step(&model, batch),
                batches.progress(),
                Some(iteration),
                None,
            );
            interrupter.fail_on_error(events.process_valid(LearnerEvent::ProcessedItem(item)));
        }
        interrupter.fail_on_error(events.process_valid(LearnerEvent::EndSplit(epoch)));
        interrupter.fail_on_error(events.process_train(LearnerEvent::EndEpoch(epoch)));
        interrupter.fail_on_error(events.flush());
        if interrupter.should_stop() {
            return false;
        }
        let TrainingComponents { checkpointer, early_stopping, event_store, .. } = self.components;
        if let Some(checkpointer) = checkpointer {
            checkpointer.checkpoint(self.learner, epoch, event_store);
        }
        early_stopping.as_mut().is_some_and(|rule| rule.should_stop(epoch, event_store))
    }

    /// Gives an event of training to the metrics, which only rank 0 keeps.
    fn tell(&mut self, event: LearnerEvent<<M as burn_train::TrainStep>::Output>) {
        if self.settings.comm.rank() == 0 {
            self.components
                .interrupter
                .fail_on_error(self.components.event_processor.process_train(event));
        }
    }
}
