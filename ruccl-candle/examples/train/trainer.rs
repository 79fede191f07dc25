//! One rank's training loop. It is the same for every layout.

use std::io::IsTerminal;
use std::path::PathBuf;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Optimizer, ParamsAdamW};
use ruccl_candle::{AdamW, Layer, Parameters, share};
use ruccl_inprocess::{Communicator, Grid};

use crate::model::{Block, Config, Embeddings, Head};

/// The tokens in a sequence.
pub(crate) const LENGTH: usize = 16;

/// The sequences in a step. No layout divides them evenly, and in a large one some ranks get none.
const SEQUENCES: usize = 7;

pub(crate) struct Job {
    pub(crate) config: Config,
    pub(crate) tokens: Vec<u32>,
    pub(crate) steps: usize,
    pub(crate) micro_batches: usize,
    pub(crate) learning_rate: f64,
    pub(crate) weights: Option<PathBuf>,
    pub(crate) resume: Option<PathBuf>,
}

/// The layers of one stage.
struct Stage {
    embeddings: Option<Layer<Embeddings>>,
    blocks: Vec<Layer<Block>>,
    head: Option<Layer<Head>>,
}

impl Stage {
    fn new(parameters: &Parameters, config: Config) -> Result<Self> {
        let ((stage, stages), split) = (parameters.stage(), || parameters.tensor_parallel());
        let (first, last) = (split(), split());
        let embeddings = (stage == 0)
            .then(|| parameters.layer("", move |vb| Embeddings::new(&first, config, vb)));
        let head = (stage + 1 == stages)
            .then(|| parameters.layer("", move |vb| Head::new(&last, config, vb)));
        let blocks = share(config.layers, stage, stages).map(|index| {
            let split = split();
            parameters.layer(format!("h.{index}"), move |vb| Block::new(&split, config, vb))
        });
        Ok(Self {
            embeddings: embeddings.transpose()?,
            blocks: blocks.collect::<Result<_>>()?,
            head: head.transpose()?,
        })
    }

    /// Each row of `tokens` is a sequence, and the token after it. The last stage returns the loss.
    fn forward(&self, tokens: &Tensor, input: Option<Tensor>) -> Result<Tensor> {
        let x = input
            .map_or_else(|| tokens.narrow(1, 0, LENGTH), Ok)?
            .apply(&self.embeddings.as_ref())?;
        let x = self.blocks.iter().try_fold(x, |x, block| x.apply(block))?;
        let Some(head) = &self.head else { return Ok(x) };
        let next = tokens.narrow(1, 1, LENGTH)?.flatten_all()?;
        candle_nn::loss::cross_entropy(&x.apply(head)?.flatten_to(1)?, &next)
    }
}

impl Job {
    /// This rank's micro-batches of `step`, each with its number of tokens.
    fn micro_batches(
        &self,
        step: usize,
        (rank, ranks): (usize, usize),
    ) -> Result<(Vec<Tensor>, Vec<usize>)> {
        let own = share(SEQUENCES, rank, ranks);
        let micro_batch = |index| {
            let part = share(own.len(), index, self.micro_batches);
            // An empty one still runs, on a sequence that its weight of 0 discards.
            let sequences = (own.start + part.start..).take(part.len().max(1));
            let starts =
                sequences.map(|it| (step * SEQUENCES + it) * 13 % (self.tokens.len() - LENGTH));
            let tokens = starts.flat_map(|start| &self.tokens[start..=start + LENGTH]).copied();
            Ok((
                Tensor::from_iter(tokens, &Device::Cpu)?.reshape(((), LENGTH + 1))?,
                part.len() * LENGTH,
            ))
        };
        (0..self.micro_batches).map(micro_batch).collect()
    }

    pub(crate) fn train(&self, grid: &Grid, save: Option<&PathBuf>) -> Result<()> {
        let parameters = Parameters::new(grid, DType::F32, &Device::Cpu)?;
        let stage = Stage::new(&parameters, self.config)?;
        let settings = ParamsAdamW { lr: self.learning_rate, ..ParamsAdamW::default() };
        let mut optimizer = AdamW::new(parameters.all_vars()?, settings)?;
        match (&self.resume, &self.weights) {
            (Some(checkpoint), _) => parameters.load(checkpoint, &mut optimizer)?,
            (None, Some(weights)) => parameters.load_weights(weights)?,
            (None, None) => {}
        }

        let steps = parameters.steps()..parameters.steps() + self.steps;
        for step in steps.clone() {
            let (batches, weights) = self.micro_batches(step, parameters.batch_rank())?;
            let mut gradients = parameters
                .pipeline(&weights, |index, input| stage.forward(&batches[index], input))?;
            let norm = parameters.clip_gradients(&mut gradients, 1.0)?;
            optimizer.step(&gradients)?;
            if grid.communicator().rank() == 0 {
                let (ranks, loss) = (grid.communicator().world_size(), parameters.loss());
                let end = if std::io::stderr().is_terminal() && step + 1 < steps.end {
                    '\r'
                } else {
                    '\n'
                };
                eprint!(
                    "ranks {ranks:2}  step {:3} of {}  loss {loss:8.4}  gradient norm {norm:8.4}{end}",
                    step + 1,
                    steps.end
                );
            }
        }
        save.map_or(Ok(()), |path| parameters.save(path, &optimizer))
    }
}
