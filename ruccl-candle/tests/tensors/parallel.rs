//! Tensor-parallel layers, and the examples' model on small random weights.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use ruccl_candle::TensorParallel;
use ruccl_inprocess::Comm;

use crate::model::{Block, Config, Embeddings, Head};
use crate::{assert_close, on_ranks, random};

#[test]
fn uneven_layers_give_the_outputs_of_candles_own() {
    let shapes: [(&str, &[usize]); 5] = [
        ("words.weight", &[7, 5]),
        ("up.weight", &[11, 5]),
        ("up.bias", &[11]),
        ("down.weight", &[5, 11]),
        ("down.bias", &[5]),
    ];
    let tensors = shapes
        .iter()
        .enumerate()
        .map(|(seed, (name, shape))| (name.to_string(), random(*shape, seed)));
    let vb = VarBuilder::from_tensors(HashMap::from_iter(tensors), DType::F32, &Device::Cpu);
    let words = Tensor::new(&[[6u32, 0, 3], [3, 4, 1]], &Device::Cpu).unwrap();
    let whole = || -> Result<Tensor> {
        let table = candle_nn::embedding(7, 5, vb.pp("words"))?;
        let hidden = words.apply(&table)?.apply(&candle_nn::linear(5, 11, vb.pp("up"))?)?.tanh()?;
        hidden
            .apply(&candle_nn::linear(11, 5, vb.pp("down"))?)?
            .broadcast_matmul(&table.embeddings().t()?)
    };
    for ranks in 1..=4 {
        on_ranks(ranks, |comm| {
            let split = TensorParallel::new(comm);
            let table = split.embedding(7, 5, vb.pp("words"))?;
            let hidden =
                words.apply(&table)?.apply(&split.column_linear(5, 11, vb.pp("up"))?)?.tanh()?;
            assert_close(
                &table.logits(&hidden.apply(&split.row_linear(11, 5, vb.pp("down"))?)?)?,
                &whole()?,
            );
            let error = table.forward(&Tensor::new(&[7u32], &Device::Cpu)?).unwrap_err();
            assert!(error.to_string().contains("the word 7 is not in an embedding of 7"));
            Ok(())
        });
    }
}

#[test]
fn a_split_that_cannot_work_is_refused() {
    on_ranks(5, |comm| {
        let (split, map) = (TensorParallel::new(comm), VarMap::new());
        let vb = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        let errors = [
            (
                split.column_linear(8, 4, vb.pp("a")).err(),
                "5 ranks cannot divide dimension 0 of \"a.weight\"",
            ),
            (split.column_linear(8, 8, vb.pp("b")).err(), "Parameters::tensor_parallel"),
            (Block::new(&split, SMALL, vb).err(), "12 attention heads do not divide among 5 ranks"),
        ];
        errors
            .into_iter()
            .for_each(|(error, words)| assert!(error.unwrap().to_string().contains(words)));
        Ok(())
    });
}

const SMALL: Config =
    Config { words: 53, positions: 16, width: 24, heads: 12, layers: 1, epsilon: 1e-5 };

#[test]
fn a_split_gpt2_gives_the_scores_of_the_whole() {
    let scores = |comm: &Comm, vb: VarBuilder<'_>| {
        let split = &TensorParallel::new(comm);
        let words = Tensor::new(&[[5u32, 52, 17]], &Device::Cpu)?;
        let x = words.apply(&Embeddings::new(split, SMALL, vb.clone())?)?;
        x.apply(&Block::new(split, SMALL, vb.pp("h.0"))?)?.apply(&Head::new(split, SMALL, vb)?)
    };
    let map = VarMap::new();
    on_ranks(1, |comm| scores(comm, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu)));
    let variables = ruccl_candle::variables(map.data()).into_iter().enumerate();
    let tensors = variables.map(|(seed, (name, var))| (name, random(var.shape(), seed)));
    let vb = VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu);
    let whole = on_ranks(1, |comm| scores(comm, vb.clone())).remove(0);
    for ranks in [2, 3, 4] {
        on_ranks(ranks, |comm| scores(comm, vb.clone()))
            .iter()
            .for_each(|own| assert_close(own, &whole));
    }
}
