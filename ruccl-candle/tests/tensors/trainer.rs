//! A small transformer, trained with data, tensor and pipeline parallelism. Thirteen bugs are planted in it,
//! one at a time. Each keeps every call in agreement, and `same_as_one_rank` must find it.
//!
//! The trainer has two lines for that, which call `observe`.

use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Device, Result, Tensor, Var};
use ruccl_candle::{
    Averaging, Loss, all_gather, all_reduce, average_gradients, fan_out, observe, recv, send,
    to_candle_error, to_ruccl_error,
};
use ruccl_inprocess::testing::same_as_one_rank;
use ruccl_inprocess::{Comm, Communicator, Mesh, Placement, ReduceOp, World};

use self::Bug::*;
use crate::random;

const WIDTH: usize = 8;
const HEAD: usize = 4;
const WORDS: usize = 8;
const LENGTH: usize = 4;

/// The step at which a bug begins, counted from 1.
const FAULTY_STEP: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    SumForMean,
    MeanOfMeans,
    GradientsNotReduced,
    ActivationsNotReduced,
    NoFanOut,
    PerRankLossInBlocks,
    PerRankLossInHead,
    NormBeforeReduction,
    NormOfOneShard,
    NormOfOneStage,
    NormCountsReplicasTwice,
    UnequalInitialWeights,
    IgnoredError,
}

struct Weight {
    var: Var,
    is_sharded: bool,
    /// Adam's two moments.
    moments: [Tensor; 2],
}

struct Trainer {
    mesh: Mesh,
    weights: BTreeMap<String, Weight>,
    bug: Option<Bug>,
    /// The type in which gradients are sent.
    wire: DType,
}

impl Trainer {
    fn new(comm: &Comm, bug: Option<Bug>, wire: DType) -> Result<Self> {
        let [data, tensor, stages] = match comm.world_size() {
            8 => [2, 2, 2],
            4 => [2, 2, 1],
            ranks => [ranks, 1, 1],
        };
        let mesh = Mesh::new(comm, data, tensor, stages).map_err(to_candle_error)?;
        // The block that each weight goes with, its name and shape, and the dimension that is cut.
        let mut all = vec![
            (0, "embedding".to_owned(), [WORDS, WIDTH], None),
            (1, "head".to_owned(), [WIDTH, WORDS], Some(1)),
        ];
        for block in 0..2 {
            let square = ["query", "key", "value", "up"].map(|name| (name, [WIDTH; 2], Some(1)));
            let others = [
                ("out", [WIDTH; 2], Some(0)),
                ("down", [WIDTH; 2], Some(0)),
                ("key_bias", [1, WIDTH], Some(1)),
                ("bias", [1, WIDTH], None),
            ];
            all.extend(
                square
                    .into_iter()
                    .chain(others)
                    .map(|(name, shape, cut)| (block, format!("{block}.{name}"), shape, cut)),
            );
        }
        let mut weights = BTreeMap::new();
        for (index, (block, name, shape, cut)) in all.into_iter().enumerate() {
            let offset =
                if bug == Some(UnequalInitialWeights) { 100 * mesh.data().rank() } else { 0 };
            let mut values = (random(&shape, index + offset) * 0.5)?;
            if let Some(dim) = cut {
                values = values.chunk(tensor, dim)?[mesh.tensor().rank()].contiguous()?;
            }
            if block % stages == mesh.pipeline().rank() {
                let moments = [values.zeros_like()?, values.zeros_like()?];
                weights.insert(
                    name,
                    Weight { var: Var::from_tensor(&values)?, is_sharded: cut.is_some(), moments },
                );
            }
        }
        Ok(Self { mesh, weights, bug: None, wire })
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    /// Normalizes `x`, for layers of which each rank has some columns.
    fn enter(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)?;
        if self.has(NoFanOut) { Ok(x) } else { fan_out(self.mesh.tensor(), &x) }
    }

    /// Adds up the results of layers of which each rank has some rows.
    fn leave(&self, partial: Tensor) -> Result<Tensor> {
        let loss = if self.has(PerRankLossInBlocks) { Loss::PerRank } else { Loss::Replicated };
        if self.has(ActivationsNotReduced) {
            Ok(partial)
        } else {
            all_reduce(self.mesh.tensor(), &partial, ReduceOp::Sum, loss)
        }
    }

    fn block(&self, block: usize, x: &Tensor) -> Result<Tensor> {
        let weight = |name: &str| self.weights[&format!("{block}.{name}")].var.as_tensor();
        let (input, rows) = (self.enter(x)?, x.dim(0)?);
        let heads =
            |x: Tensor| x.reshape((rows / LENGTH, LENGTH, (), HEAD))?.transpose(1, 2)?.contiguous();
        // The softmax cancels this bias, so its gradient is only rounding.
        let keys = heads(input.matmul(weight("key"))?.broadcast_add(weight("key_bias"))?)?;
        let scores = (heads(input.matmul(weight("query"))?)?.matmul(&keys.t()?)? / 2.0)?;
        let mixed = log_softmax(&scores)?.exp()?.matmul(&heads(input.matmul(weight("value"))?)?)?;
        let x = (x + self
            .leave(mixed.transpose(1, 2)?.reshape((rows, ()))?.matmul(weight("out"))?)?)?;
        let hidden = self.enter(&x)?.matmul(weight("up"))?.tanh()?;
        (x + self.leave(hidden.matmul(weight("down"))?)?)?.broadcast_add(weight("bias"))
    }

    /// The gradients of the mean loss of `tokens`, and that loss if this is the last stage.
    fn backward(&self, tokens: &[u32]) -> Result<(GradStore, f32)> {
        let (stages, device) = (self.mesh.pipeline(), &Device::Cpu);
        let received = self
            .mesh
            .previous_stage()
            .map(|stage| Var::from_tensor(&recv(stages, device, stage, 0)?))
            .transpose()?;
        let x = match &received {
            Some(x) => x.as_tensor().clone(),
            None => self.block(
                0,
                &self.weights["embedding"].var.index_select(&Tensor::new(tokens, device)?, 0)?,
            )?,
        };
        if let Some(stage) = self.mesh.next_stage() {
            send(stages, &x, stage, 0)?;
            return Ok(((x * recv(stages, device, stage, 1)?)?.sum_all()?.backward()?, 0.0));
        }
        let scores = self.enter(&self.block(1, &x)?)?.matmul(&self.weights["head"].var)?;
        let loss = if self.has(PerRankLossInHead) { Loss::PerRank } else { Loss::Replicated };
        let scores = log_softmax(&all_gather(self.mesh.tensor(), &scores, 1, loss)?)?;
        let targets =
            Tensor::from_iter(tokens.iter().map(|token| (3 * token + 1) % WORDS as u32), device)?;
        let loss = scores.gather(&targets.unsqueeze(1)?, 1)?.mean_all()?.neg()?;
        let gradients = loss.backward()?;
        if let Some(x) = &received {
            send(stages, gradients.get(x).expect("it is part of the loss"), 0, 1)?;
        }
        Ok((gradients, loss.to_scalar()?))
    }

    fn norm(&self, gradients: &GradStore) -> Result<Tensor> {
        let mut squares = 0f32;
        for Weight { var, is_sharded, .. } in self.weights.values() {
            let counts =
                *is_sharded || self.mesh.tensor().rank() == 0 || self.has(NormCountsReplicasTwice);
            if let Some(gradient) = gradients.get(var).filter(|_| counts) {
                squares += gradient.to_dtype(DType::F32)?.sqr()?.sum_all()?.to_scalar::<f32>()?;
            }
        }
        if self.has(IgnoredError) {
            let _ = self.mesh.tensor().all_reduce(&mut squares, ReduceOp::BitOr);
        } else if !self.has(NormOfOneShard) {
            self.mesh.tensor().all_reduce(&mut squares, ReduceOp::Sum).map_err(to_candle_error)?;
        }
        if !self.has(NormOfOneStage) {
            self.mesh
                .pipeline()
                .all_reduce(&mut squares, ReduceOp::Sum)
                .map_err(to_candle_error)?;
        }
        Tensor::new(squares.sqrt(), &Device::Cpu)
    }

    fn step(&mut self, comm: &Comm, step: usize, sequences: usize) -> Result<()> {
        let data = self.mesh.data();
        let own = (data.rank()..sequences).step_by(data.world_size());
        let word = |index: usize| ((index * index + 5 * step + index / 3) % WORDS) as u32;
        let tokens = Vec::from_iter(
            own.flat_map(|sequence| sequence * LENGTH..(sequence + 1) * LENGTH).map(word),
        );
        let (mut gradients, loss) =
            if tokens.is_empty() { Default::default() } else { self.backward(&tokens)? };
        if self.mesh.next_stage().is_none() {
            data.observe("loss", &(loss * tokens.len() as f32), Placement::Partial)
                .map_err(to_candle_error)?;
        }

        let early_norm =
            self.has(NormBeforeReduction).then(|| self.norm(&gradients)).transpose()?;
        let variables = Vec::from_iter(self.weights.iter().map(|(name, it)| (name, &it.var)));
        for (_, var) in &variables {
            let mut gradient =
                gradients.get(var).map_or_else(|| var.zeros_like(), |it| Ok(it.detach()))?;
            if self.has(SumForMean) {
                let share = (tokens.len() * data.world_size()) as f64 / (sequences * LENGTH) as f64;
                gradient = (gradient * share)?;
                gradient = all_reduce(data, &gradient, ReduceOp::Sum, Loss::PerRank)?;
            }
            gradients.insert(var, gradient.to_dtype(self.wire)?);
        }
        if !self.has(SumForMean) && !self.has(GradientsNotReduced) {
            let weight = if self.has(MeanOfMeans) { 1.0 } else { tokens.len() as f64 };
            average_gradients(
                data,
                variables,
                &mut gradients,
                Averaging::new(1 << 20).with_weight(weight),
            )?;
        }
        let norm = early_norm.map_or_else(|| self.norm(&gradients), Ok)?;
        observe(comm, "grad_norm", &norm, Placement::Replicated)?;

        // AdamW, on clipped gradients.
        let clip = f64::from(norm.to_scalar::<f32>()?).max(1.0);
        let corrections = [0.9f64, 0.99].map(|decay| 1.0 - decay.powi(step as i32));
        for Weight { var, moments: [mean, square], .. } in self.weights.values_mut() {
            let gradient =
                (gradients.get(var).expect("all have one").to_dtype(DType::F32)? / clip)?;
            *mean = ((&*mean * 0.9)? + (&gradient * 0.1)?)?;
            *square = ((&*square * 0.99)? + (gradient.sqr()? * 0.01)?)?;
            let direction =
                ((&*mean / corrections[0])? / ((&*square / corrections[1])?.sqrt()? + 1e-8)?)?;
            var.set(&((var.detach() * 0.999)? - (direction * 0.002)?)?)?;
        }
        Ok(())
    }
}

fn log_softmax(scores: &Tensor) -> Result<Tensor> {
    scores.broadcast_sub(&scores.exp()?.sum_keepdim(D::Minus1)?.log()?)
}

/// A batch has 5 sequences, which no number of replicas divides. The last has one, so most ranks get none.
fn train(
    steps: usize,
    bug: Option<Bug>,
    wire: DType,
) -> impl Fn(Comm) -> ruccl_inprocess::Result<()> + Sync {
    let run = move |comm: &Comm| {
        let mut trainer = Trainer::new(comm, bug, wire)?;
        (1..=steps).try_for_each(|step| {
            trainer.bug = bug.filter(|_| step >= FAULTY_STEP);
            trainer.step(comm, step, if step == steps { 1 } else { 5 })
        })
    };
    move |comm| run(&comm).map_err(to_ruccl_error)
}

#[test]
fn the_right_trainer_raises_no_alarm() {
    let agreement =
        same_as_one_rank([2, 3, 4, 8].map(World::cpu), train(20, None, DType::F32)).unwrap();
    // On 2 and 3 ranks, that includes 18 gradients in each step.
    assert_eq!(agreement.values, 20 * (2 * 20 + 2 * 3));
    println!("{agreement}");
}

#[test]
fn gradients_that_are_sent_as_bf16_raise_no_alarm() {
    let program = train(20, None, DType::BF16);
    println!("{}", same_as_one_rank([2, 3, 4, 8].map(World::cpu), program).unwrap());
    let wrong = train(FAULTY_STEP + 1, Some(NormCountsReplicasTwice), DType::BF16);
    assert!(
        same_as_one_rank([World::cpu(8)], wrong).unwrap_err().to_string().contains("grad_norm")
    );
}

#[test]
fn each_bug_is_found_at_its_step() {
    let at_the_step = |name: &str| {
        format!("{name:?} differs from one rank's on 8 ranks, at its observation {FAULTY_STEP}")
    };
    let norm = || at_the_step("grad_norm");
    let after_the_step_before = || {
        format!("agreed with one rank's is \"grad_norm\", at its observation {}", FAULTY_STEP - 1)
    };
    let cases = [
        (SumForMean, norm(), "2.0 times as much: the size of the group"),
        (MeanOfMeans, norm(), "average_gradients"),
        (GradientsNotReduced, norm(), "replicas disagree"),
        (ActivationsNotReduced, after_the_step_before(), "fan_out([12, 8] x f32) on \"tensor\""),
        (NoFanOut, after_the_step_before(), "is a later `fan_out` missing"),
        (PerRankLossInBlocks, norm(), "the relative error is"),
        (PerRankLossInHead, norm(), "2.0 times as much"),
        (NormBeforeReduction, norm(), "replicas disagree"),
        (NormOfOneShard, norm(), "replicas disagree"),
        (NormOfOneStage, norm(), "replicas disagree"),
        (NormCountsReplicasTwice, norm(), "the relative error is"),
        (UnequalInitialWeights, "on 8 ranks, at its observation 1".into(), "the buffer differs"),
        (IgnoredError, norm(), "replicas disagree"),
    ];
    for (bug, place, finding) in cases {
        let program = train(FAULTY_STEP + 1, Some(bug), DType::F32);
        World::cpu(8)
            .run(&program)
            .unwrap_or_else(|error| panic!("{bug:?} shows in the calls: {error}"));
        let report = same_as_one_rank([World::cpu(8)], program).expect_err("it passed").to_string();
        assert!(report.contains(&place) && report.contains(finding), "{bug:?}: {report}");
    }
}
