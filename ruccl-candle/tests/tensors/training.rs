//! `Parameters` in every layout, against candle alone and against one rank.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{Init, Optimizer, ParamsAdamW, SGD, VarBuilder, VarMap};
use ruccl_candle::*;
use ruccl_inprocess::testing::{Recorder, same_as_one_rank};
use ruccl_inprocess::{Comm, Communicator, Grid, Placement, World};

use crate::{assert_close, assert_same, elements, on_ranks, random};

const WORDS: usize = 7;
const WIDTH: usize = 5;
const BLOCKS: usize = 3;
const ROWS: usize = 5;

pub(crate) type Axes<'a> = &'a [(&'a str, usize)];

pub(crate) fn size(axes: Axes<'_>) -> usize {
    axes.iter().map(|axis| axis.1).product()
}

/// On one rank the grid has no axes.
pub(crate) fn parameters(comm: &Comm, axes: Axes<'_>) -> Result<Parameters> {
    let grid = Grid::new(comm, if comm.world_size() == 1 { &[] } else { axes })
        .map_err(to_candle_error)?;
    Ok(Parameters::new(&grid, DType::F32, &Device::Cpu)?.with_bucket_bytes(100))
}

/// It has a scalar weight, one that is never used, and one that only the third step uses.
struct Block {
    up: ColumnParallelLinear,
    down: RowParallelLinear,
    gain: Tensor,
    rare: Tensor,
}

/// A language model whose first and last stages share the embedding.
pub(crate) struct Network {
    pub(crate) parameters: Parameters,
    words: Option<Layer<ParallelEmbedding>>,
    blocks: Vec<Layer<Block>>,
}

impl Network {
    pub(crate) fn new(comm: &Comm, axes: Axes<'_>) -> Result<Self> {
        let parameters = parameters(comm, axes)?;
        let ((stage, stages), split) = (parameters.stage(), parameters.tensor_parallel());
        let words = [0, stages - 1]
            .contains(&stage)
            .then(|| parameters.layer("words", move |vb| split.embedding(WORDS, WIDTH, vb)));
        let blocks = share(BLOCKS, stage, stages).map(|index| {
            let split = parameters.tensor_parallel();
            parameters.layer(index.to_string(), move |vb| {
                vb.get(2, "unused")?;
                let (up, down) = (
                    split.column_linear(WIDTH, 7, vb.pp("up"))?,
                    split.row_linear(7, WIDTH, vb.pp("down"))?,
                );
                Ok(Block {
                    up,
                    down,
                    gain: vb.get_with_hints((), "gain", Init::Const(0.5))?,
                    rare: vb.get(WIDTH, "rare")?,
                })
            })
        });
        Ok(Self { words: words.transpose()?, blocks: blocks.collect::<Result<_>>()?, parameters })
    }

    /// The rows divide unevenly, and the fourth step has just one.
    pub(crate) fn step(&self, optimizer: &mut impl Optimizer, micro_batches: usize) -> Result<f64> {
        let (step, (rank, ranks), (stage, stages)) =
            (self.parameters.steps(), self.parameters.batch_rank(), self.parameters.stage());
        let own = share(if step == 3 { 1 } else { ROWS }, rank, ranks);
        let part = |index| share(own.len(), index, micro_batches);
        let weights = Vec::from_iter((0..micro_batches).map(|index| part(index).len()));
        let mut gradients = self.parameters.pipeline(&weights, |index, input| {
            let rows = (own.start + part(index).start..).take(weights[index].max(1));
            let tokens = |shift| {
                Tensor::from_iter(
                    rows.clone().map(|row| ((row * row + step + shift) % WORDS) as u32),
                    &Device::Cpu,
                )
            };
            let mut x = input.map_or_else(|| tokens(0)?.apply(&self.words.as_ref()), Ok)?;
            for block in &self.blocks {
                x = block.run(&x, move |Block { up, down, gain, rare }, x| {
                    let x = (x + x.apply(up)?.tanh()?.apply(down)?.broadcast_mul(gain)?)?;
                    if step == 2 { x.broadcast_add(rare) } else { Ok(x) }
                })?;
            }
            match &self.words {
                Some(words) if stage + 1 == stages => {
                    candle_nn::loss::cross_entropy(&words.module()?.logits(&x)?, &tokens(3)?)
                }
                _ => Ok(x),
            }
        })?;
        self.parameters.clip_gradients(&mut gradients, 1.0)?;
        optimizer.step(&gradients).map(|()| self.parameters.loss())
    }
}

#[test]
fn every_layout_computes_what_one_rank_does() {
    let layouts: [(Axes<'_>, usize); 10] = [
        (&[("data", 3)], 1),
        (&[("data", 2)], 3),
        (&[("shard", 3)], 2),
        (&[("tensor", 3)], 1),
        (&[("pipeline", 2)], 5),
        (&[("pipeline", 4)], 2),
        (&[("data", 2), ("shard", 2)], 1),
        (&[("shard", 3), ("tensor", 2)], 1),
        (&[("pipeline", 3), ("data", 2)], 1),
        (&[("tensor", 2), ("data", 2), ("pipeline", 2), ("shard", 2)], 2),
    ];
    for (axes, micro_batches) in layouts {
        let train = |comm: &Comm| {
            let network = Network::new(comm, axes)?;
            let mut optimizer = candle_nn::AdamW::new_lr(network.parameters.all_vars()?, 0.02)?;
            let micro_batches = if comm.world_size() == 1 { 1 } else { micro_batches };
            (0..5).try_for_each(|_| network.step(&mut optimizer, micro_batches).map(drop))
        };
        let world = World::cpu(size(axes)).with_strict_checks();
        let agreement = same_as_one_rank([world], |comm| train(&comm).map_err(to_ruccl_error));
        let agreement = agreement.unwrap_or_else(|error| panic!("{axes:?}: {error}"));
        assert!(agreement.values >= 5 * (3 + 5 * BLOCKS) + BLOCKS, "{axes:?}: {agreement}");
    }
}

fn mlp(vb: VarBuilder<'_>) -> Result<candle_nn::Sequential> {
    let (up, down) =
        (candle_nn::linear(3, 6, vb.pp("up"))?, candle_nn::linear(6, 1, vb.pp("down"))?);
    Ok(candle_nn::seq().add(up).add_fn(Tensor::tanh).add(down))
}

fn mlp_loss(model: &impl Module, step: usize, rows: std::ops::Range<usize>) -> Result<Tensor> {
    let x = random((ROWS, 3), step).narrow(0, rows.start, rows.len())?;
    candle_nn::loss::mse(&model.forward(&x)?, &x.sum_keepdim(1)?)
}

#[test]
fn training_ends_with_the_weights_that_candle_alone_finds() {
    let folder = tempfile::tempdir().unwrap();
    let [first, last] = ["first", "last"].map(|name| folder.path().join(name));
    let alone = || -> Result<VarMap> {
        let map = VarMap::new();
        let model = mlp(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
        variables(map.data())
            .iter()
            .enumerate()
            .try_for_each(|(seed, (_, var))| var.set(&random(var.shape(), seed)))?;
        map.save(&first)?;
        let mut optimizer = SGD::new(map.all_vars(), 0.1)?;
        (0..4).try_for_each(|step| optimizer.backward_step(&mlp_loss(&model, step, 0..ROWS)?))?;
        Ok(map)
    };
    let expected = variables(alone().unwrap().data());
    // With 6 ranks, one has no rows.
    for axes in [[("data", 1)], [("data", 2)], [("data", 6)], [("shard", 4)]] {
        on_ranks(size(&axes), |comm| {
            let parameters = parameters(comm, &axes)?;
            let model = parameters.layer("", mlp)?;
            let mut optimizer = SGD::new(parameters.all_vars()?, 0.1)?;
            parameters.load_weights(&first)?;
            let own = share(ROWS, comm.rank(), comm.world_size());
            for step in 0..4 {
                let gradients = match own.len() {
                    0 => parameters.gradients()?,
                    rows => parameters.backward(&mlp_loss(&model, step, own.clone())?, rows)?,
                };
                optimizer.step(&gradients)?;
            }
            parameters.save(&last, &optimizer)
        });
        let saved = candle_core::safetensors::load(&last, &Device::Cpu).unwrap();
        expected.iter().for_each(|(name, var)| assert_close(&saved[name], var));
    }
}

#[test]
fn only_the_last_pass_sends_and_it_does_so_while_it_runs() {
    let train = |comm: &Comm| {
        let parameters = parameters(comm, &[("data", 2)])?.with_bucket_bytes(0);
        let first = parameters.layer("first", |vb| candle_nn::linear_no_bias(3, 3, vb))?;
        let second = parameters.layer("second", |vb| candle_nn::linear_no_bias(3, 3, vb))?;
        // The gradient of `fan_out` marks the middle of a backward pass.
        let loss =
            || fan_out(comm, &first.forward(&random((2, 3), 0))?)?.apply(&second)?.mean_all();
        for _ in 0..2 {
            parameters.accumulate(&loss()?, 2)?;
            parameters.backward(&loss()?, 2)?;
        }
        Ok(())
    };
    let recorder = Recorder::new();
    World::cpu(2)
        .with_recorder(&recorder)
        .run(|comm| train(&comm).map_err(to_ruccl_error))
        .unwrap();
    let record = recorder.record().unwrap();
    let events = record.calls_of(0).iter().filter_map(|call| match call.method {
        "backward of fan_out" => Some("middle"),
        _ => call.label.as_deref()?.strip_suffix(".weight"),
    });
    let steps = [["middle", "middle", "second", "first"], ["middle", "second", "middle", "first"]];
    assert_eq!(Vec::from_iter(events), steps.concat());
}

#[test]
fn a_gradient_that_comes_after_its_bucket_has_gone_still_counts() {
    let train = |comm: &Comm| {
        let parameters = parameters(comm, &[("data", 2)])?;
        let layer = parameters.layer("", |vb| candle_nn::linear(3, 3, vb))?;
        for step in 0..4 {
            let own = share(2, comm.rank(), comm.world_size());
            let row = |row: usize| {
                (0..=row * step).try_fold(random((1, 3), row), |x, _| x.apply(&layer)?.tanh())
            };
            parameters.backward(
                &Tensor::cat(&own.clone().map(row).collect::<Result<Vec<_>>>()?, 0)?.mean_all()?,
                own.len(),
            )?;
        }
        Ok(())
    };
    same_as_one_rank([World::cpu(2)], |comm| train(&comm).map_err(to_ruccl_error)).unwrap();
}

#[test]
fn a_stage_holds_no_more_micro_batches_than_there_are_stages_after_it() {
    let held = on_ranks(3, |comm| {
        let parameters = parameters(comm, &[("pipeline", 3)])?;
        let layer = parameters.layer(comm.rank().to_string(), |vb| candle_nn::linear(3, 3, vb))?;
        let (graphs, mut most) = (std::sync::Arc::new(()), 0);
        parameters.pipeline(&[1; 6], |_, input| {
            let output = input
                .unwrap_or_else(|| random((1, 3), 0))
                .apply(&layer)?
                .apply_op1(Witness(graphs.clone()))?;
            most = most.max(std::sync::Arc::strong_count(&graphs) - 1);
            if comm.rank() == 2 { output.sum_all() } else { Ok(output) }
        })?;
        Ok(most)
    });
    assert_eq!(held, [3, 2, 1]);
}

/// The identity, which holds a reference for as long as its graph lives.
struct Witness(#[expect(dead_code, reason = "only its count is read")] std::sync::Arc<()>);

impl candle_core::CustomOp1 for Witness {
    fn name(&self) -> &'static str {
        "witness"
    }

    fn cpu_fwd(
        &self,
        input: &candle_core::CpuStorage,
        layout: &candle_core::Layout,
    ) -> Result<(candle_core::CpuStorage, candle_core::Shape)> {
        Ok((input.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn what_would_train_wrongly_is_an_error() {
    type Mistake = fn(&Comm, &Parameters, &Layer<candle_nn::Linear>, &Tensor) -> Result<GradStore>;
    let cases: [(&str, Mistake, &str); 8] = [
        (
            "data",
            |_, p, layer, x| x.apply(layer)?.sum_all()?.backward().and_then(|_| p.gradients()),
            "only from `Parameters::backward`",
        ),
        (
            "shard",
            |_, p, layer, x| x.apply(layer)?.sum_all()?.backward().and_then(|_| p.gradients()),
            "only from `Parameters::backward`",
        ),
        (
            "data",
            |_, p, layer, x| p.backward(&Var::from_tensor(x)?.apply(layer)?.sum_all()?, 1),
            "whose gradient would be lost",
        ),
        ("data", |_, p, layer, x| p.backward(&x.apply(layer)?, 1), "must be one number"),
        (
            "data",
            |_, p, layer, x| {
                let module = layer.module()?;
                p.backward(&x.apply(&module)?.sum_all()?, 1)?;
                p.backward(&x.apply(&module)?.sum_all()?, 1)
            },
            "the weights of an earlier step",
        ),
        (
            "shard",
            |_, p, layer, x| {
                p.backward(
                    &layer
                        .run(x, |it, x| {
                            x.apply(it)? + Tensor::rand(0f32, 1.0, (2, 3), x.device())?
                        })?
                        .sum_all()?,
                    1,
                )
            },
            "gave another result",
        ),
        (
            "data",
            |_, p, _, _| {
                p.all_vars()
                    .and_then(|_| p.layer("late", |vb| vb.get(1, "x")))
                    .and_then(|_| p.gradients())
            },
            "\"late.x\" is new",
        ),
        (
            "data",
            |comm, p, _, _| {
                let len = 1 + comm.rank();
                p.layer("odd", move |vb| vb.get(len, "x")).and_then(|_| p.gradients())
            },
            "rank 1: gradients([2] x f32, \"odd.x\"",
        ),
    ];
    for (axis, mistake, words) in cases {
        on_ranks(2, |comm| {
            let parameters = parameters(comm, &[(axis, 2)])?;
            let layer = parameters.layer("linear", |vb| candle_nn::linear(3, 3, vb))?;
            let error = mistake(comm, &parameters, &layer, &random((2, 3), 0)).expect_err(words);
            assert!(error.to_string().contains(words), "{error}");
            Ok(())
        });
    }
    on_ranks(2, |comm| {
        assert!(
            parameters(comm, &[("model", 2)])
                .unwrap_err()
                .to_string()
                .contains("and not \"model\"")
        );
        let seeded = parameters(comm, &[("pipeline", 2)])?.with_seed(comm.rank() as u64);
        seeded.layer("tied", |vb| vb.get(1, "x"))?;
        assert!(seeded.all_vars().unwrap_err().to_string().contains("but stage 1 has"));
        Ok(())
    });
}

#[test]
fn running_statistics_are_updated_once_in_a_pass() {
    let means = ["data", "shard"].map(|axis| {
        let on_rank = |comm: &Comm| {
            let parameters = parameters(comm, &[(axis, 2)])?;
            let norm = parameters.layer("norm", |vb| candle_nn::batch_norm(3, 1e-5, vb))?;
            assert_eq!(parameters.all_vars()?.len(), 2);
            parameters.backward(
                &norm
                    .run(&random((4, 3), 0), |norm, x| norm.forward_t(x, true))?
                    .sqr()?
                    .sum_all()?,
                4,
            )?;
            Ok(norm.module()?.running_mean().clone())
        };
        on_ranks(2, on_rank).remove(0)
    });
    means
        .iter()
        .for_each(|mean| assert_close(mean, &(random((4, 3), 0).mean(0).unwrap() * 0.1).unwrap()));
}

#[test]
fn first_values_have_their_distribution_and_follow_the_seed() {
    let values = |seed, init| {
        let on_rank = |comm: &Comm| {
            parameters(comm, &[])?
                .with_seed(seed)
                .layer("", move |vb| vb.get_with_hints((200, 50), "x", init))?
                .module()
        };
        elements(&on_ranks(1, on_rank)[0])
    };
    let cases = [
        (Init::Randn { mean: 3.0, stdev: 0.5 }, [3.0, 0.25]),
        (Init::Uniform { lo: 1.0, up: 4.0 }, [2.5, 0.75]),
        (candle_nn::init::DEFAULT_KAIMING_NORMAL, [0.0, 0.04]),
        (candle_nn::init::DEFAULT_KAIMING_UNIFORM, [0.0, 0.04]),
    ];
    for (init, [mean, variance]) in cases {
        let all = values(0, init);
        let moment = |power| all.iter().map(|it| (it - mean).powi(power)).sum::<f32>() / 1e4;
        assert!(moment(1).abs() < 0.03 && (moment(2) / variance - 1.0).abs() < 0.05, "{init:?}");
        assert!(all == values(0, init) && all != values(1, init));
    }
}

#[test]
fn adamw_gives_the_bits_of_candles() {
    fn train<O: Optimizer<Config = ParamsAdamW>>() -> Result<Tensor> {
        let var = Var::from_tensor(&random(20, 0))?;
        let mut optimizer =
            O::new(vec![var.clone()], ParamsAdamW { lr: 0.1, ..Default::default() })?;
        (0..10).try_for_each(|step| {
            optimizer.backward_step(&var.mul(&random(20, step))?.sin()?.sum_all()?)
        })?;
        Ok(var.detach())
    }
    assert_same(&train::<AdamW>().unwrap(), &train::<candle_nn::AdamW>().unwrap());
}

#[test]
fn a_global_norm_counts_each_replica_once() {
    use Placement::{Partial, Replicated, Shard};
    on_ranks(6, |comm| {
        let grid = Grid::new(comm, &[("data", 2), ("tensor", 3)]).map_err(to_candle_error)?;
        let (whole, bias) = (random((3, 4), 0), random(4, 1));
        let row = whole.narrow(0, grid.coordinates()[1], 1)?;
        let norm = global_norm(&grid, [(&row, [Replicated, Shard(0)]), (&bias, [Replicated; 2])])?;
        let squares =
            [elements(&whole), elements(&bias)].concat().into_iter().map(|it| f64::from(it * it));
        assert!((norm - squares.sum::<f64>().sqrt()).abs() < 1e-6);
        let placement = if comm.rank() == 4 { Partial } else { Replicated };
        assert_eq!(
            to_ruccl_error(global_norm(&grid, [(&bias, [placement; 2])]).unwrap_err()).ranks(),
            [4]
        );
        Ok(())
    });
}

#[test]
fn dropout_is_repeatable_and_the_same_on_the_tensor_axis_alone() {
    let masks = on_ranks(4, |comm| {
        let parameters = parameters(comm, &[("shard", 2), ("tensor", 2)])?;
        let (layer, inner) = (
            parameters.layer("", |vb| vb.get_with_hints(4000, "x", Init::Const(1.0)))?,
            parameters.clone(),
        );
        let ones = Tensor::ones(4000, DType::F32, &Device::Cpu)?;
        let first = layer.run(&ones, move |weight, x| inner.dropout(&(weight * x)?, 0.75))?;
        let second = parameters.dropout(&ones, 0.75)?;
        parameters.backward(&first.sum_all()?, 1)?;
        Ok([first, second, parameters.dropout(&ones, 0.75)?].map(|it| elements(&it)))
    });
    assert!(masks[0] == masks[1] && masks[2] == masks[3]);
    let distinct = [&masks[0][..], &masks[2]].concat();
    for (index, mask) in distinct.iter().enumerate() {
        assert!(
            (mask.iter().sum::<f32>() / 4000.0 - 1.0).abs() < 0.1
                && !distinct[..index].contains(mask)
        );
    }
}

#[test]
fn a_whole_weight_between_split_layers_needs_fan_out() {
    let step = |comm: &Comm, is_right: bool| {
        let parameters = parameters(comm, &[("tensor", 2)])?;
        let split = parameters.tensor_parallel();
        let layer = parameters.layer("", move |vb| {
            let gain = vb.get_with_hints((), "gain", Init::Const(1.0))?;
            Ok((
                split.column_linear(3, 4, vb.pp("up"))?,
                gain,
                split.row_linear(4, 3, vb.pp("down"))?,
            ))
        })?;
        let (up, gain, down) = layer.module()?;
        let gain =
            if is_right { fan_out(parameters.tensor_parallel().group(), &gain)? } else { gain };
        parameters.backward(
            &random((2, 3), 0).apply(&up)?.broadcast_mul(&gain)?.apply(&down)?.sum_all()?,
            2,
        )
    };
    on_ranks(2, |comm| {
        let error = step(comm, false).unwrap_err().to_string();
        assert!(error.contains("\"gain\"") && error.contains("needs `fan_out`"), "{error}");
        step(comm, true).map(drop)
    });
}

#[test]
fn stages_must_give_the_same_weights() {
    let step = |comm: &Comm| {
        parameters(comm, &[("pipeline", 2)])?.pipeline(&[comm.rank()], |_, _| Ok(random((), 0)))
    };
    let error = World::cpu(2).run(|comm| step(&comm).map_err(to_ruccl_error)).unwrap_err();
    assert!(error.to_string().contains("labelled \"activation 1 of 1, weight 0\""), "{error}");
}

#[test]
fn shards_must_have_as_many_micro_batches() {
    let step = |comm: &Comm| {
        let weights = vec![1; 1 + comm.rank()];
        parameters(comm, &[("shard", 2)])?.pipeline(&weights, |_, _| Ok(random((), 0)))
    };
    let error = World::cpu(2).run(|comm| step(&comm).map_err(to_ruccl_error)).unwrap_err();
    assert!(error.to_string().contains("have [1, 2] micro-batches"), "{error}");
}

#[test]
fn a_module_must_be_made_after_the_optimizers_step() {
    let train = |comm: &Comm, axis, is_early: bool| {
        let parameters = parameters(comm, &[(axis, 2)])?;
        let layer = parameters.layer("linear", |vb| candle_nn::linear(4, 4, vb))?;
        let mut optimizer = SGD::new(parameters.all_vars()?, 1e-4)?;
        let backward =
            |module| parameters.backward(&random((2, 4), 0).apply(&module)?.sum_all()?, 1);
        let gradients = backward(layer.module()?)?;
        let early = is_early.then(|| layer.module());
        optimizer.step(&gradients)?;
        backward(early.unwrap_or_else(|| layer.module())?).map(drop)
    };
    for axis in ["data", "shard"] {
        let run = |is_early| {
            World::cpu(2).run(|comm| train(&comm, axis, is_early).map_err(to_ruccl_error))
        };
        run(false).unwrap();
        let error = run(true).unwrap_err();
        assert!(error.to_string().contains("get it after the optimiser's step"), "{error}");
    }
}
