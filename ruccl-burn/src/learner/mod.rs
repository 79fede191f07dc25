//! A data-parallel strategy for burn's `Learner`.

mod epochs;
mod silent;

use std::sync::{Arc, OnceLock};

use burn_train::logger::InMemoryMetricLogger;
use burn_train::{Learner, LearnerModel, LearningResult, SupervisedTraining, TrainingStrategy};
use ruccl_core::{Communicator, Error, Result};

use self::epochs::Strategy;
use self::silent::Silent;

/// Trains burn's `Learner` on every rank of a communicator, on any back end of burn's.
///
/// Each rank makes the same `SupervisedTraining`, and a `Learner` of a model from
/// [`broadcast_module`](crate::broadcast_module). It trains on its share of the data, and the gradients are
/// averaged with each batch's size as its weight. A rank whose share has ended joins in with none.
///
/// Rank 0 validates, shows and logs the metrics, saves the checkpoints and decides on early stopping. Its training
/// metrics are those of its own share. To resume, every rank reads the checkpoint.
///
/// ```no_run
/// # use burn_optim::ModuleOptimizer;
/// # use burn_train::{Learner, LearnerModel, SupervisedTraining};
/// # use ruccl_core::{Communicator, Result};
/// use ruccl_burn::{DataParallel, broadcast_module};
///
/// fn train<M: LearnerModel>(
///     comm: &impl Communicator,
///     training: SupervisedTraining<M>,
///     (model, optimizer): (M, ModuleOptimizer),
/// ) -> Result<M> {
///     let learner = Learner::new(broadcast_module(comm, model, 0)?, optimizer, 1e-3);
///     Ok(DataParallel::new(comm).launch(training, learner)?.model)
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use = "it does nothing until it is launched"]
pub struct DataParallel<C> {
    comm: C,
    bucket_bytes: usize,
    splits_data: bool,
}

impl<C: Communicator> DataParallel<C> {
    /// Gives each rank of `comm` a run of the training loader's items, as burn's own DDP does.
    pub fn new(comm: &C) -> Self {
        Self { comm: comm.clone(), bucket_bytes: 25 << 20, splits_data: true }
    }

    /// Says that each rank's training loader has only that rank's items.
    ///
    /// If rank `r` of `n` has every `n`-th item from `r` on, each step is that of one rank with batches `n` times as
    /// large. A comparison with one rank can then check every gradient.
    pub fn with_own_data(self) -> Self {
        Self { splits_data: false, ..self }
    }

    /// Sets the size of the buckets in which gradients travel, which is 25 MiB by default.
    pub fn with_bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// `training.launch(learner)`, with this strategy. Every rank gets the same trained model.
    ///
    /// # Errors
    ///
    /// If the ranks' models differ or share memory, if a call fails, or if burn reports an error on any rank.
    pub fn launch<M: LearnerModel>(
        self,
        mut training: SupervisedTraining<M>,
        learner: Learner<M>,
    ) -> Result<LearningResult<M>> {
        if self.comm.rank() > 0 {
            let quiet = training.renderer(Box::new(Silent)).with_application_logger(None);
            training = quiet.with_metric_logger(InMemoryMetricLogger::new());
        }
        let strategy = Arc::new(Strategy { settings: self, failure: OnceLock::new() });
        let result = training
            .with_training_strategy(TrainingStrategy::Custom(strategy.clone()))
            .launch(learner);
        if let Some(failure) = strategy.failure.get() {
            return Err(result.error.map_or_else(|| failure.clone(), Error::other));
        }
        // burn writes checkpoints on other threads, so the last one is complete, or has failed, only now.
        let mut has_failed = result.error.is_some();
        strategy.settings.comm.broadcast(&mut has_failed, 0)?;
        match result.error.clone() {
            Some(error) => Err(Error::other(error)),
            None if has_failed => Err(Error::other("training failed on rank 0")),
            None => Ok(result),
        }
    }
}
