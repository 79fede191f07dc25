//! The example's layers and model, on small random weights.

use candle_core::{Result, Tensor, Var};
use ruccl_candle::to_ruccl_error;
use ruccl_inprocess::{Comm, ErrorKind};

use crate::layers::{Linear, Split};
use crate::model::{Gpt2, Weights};
use crate::{assert_close, on_ranks, random};

/// The output of a two-layer network, and the gradients of its input, weights and biases.
fn mlp(comm: Option<&Comm>, hidden: usize) -> Result<Vec<Tensor>> {
    let shapes = [vec![4, 5], vec![5, hidden], vec![hidden], vec![hidden, 3], vec![3]];
    let variable =
        |seed: usize| Var::from_tensor(&random(&shapes[seed][..], seed)).unwrap().into_inner();
    let inputs: [Tensor; 5] = std::array::from_fn(variable);
    let [x, up, up_bias, down, down_bias] = inputs.clone();
    let up = Linear::new(comm, Split::Columns, up, up_bias)?;
    let down = Linear::new(comm, Split::Rows, down, down_bias)?;
    let output = down.forward(&up.forward(&x)?.tanh()?)?;
    let mut gradients = output.sqr()?.sum_all()?.backward()?;
    Ok(inputs.iter().map(|input| gradients.remove(input).unwrap()).chain([output]).collect())
}

#[test]
fn a_column_then_row_parallel_mlp_has_the_output_and_gradients_of_the_whole() {
    let expected = mlp(None, 12).unwrap();
    for ranks in [2, 3, 4] {
        for results in on_ranks(ranks, |comm| mlp(Some(comm), 12)) {
            results
                .iter()
                .zip(&expected)
                .for_each(|(actual, expected)| assert_close(actual, expected));
        }
    }
}

#[test]
fn an_uneven_split_is_refused() {
    for error in on_ranks(3, |comm| Ok(to_ruccl_error(mlp(Some(comm), 10).unwrap_err()))) {
        assert_eq!(error.kind(), ErrorKind::InvalidLength);
        assert!(
            error.to_string().contains("the 10 entries of dimension 1 do not divide among 3 ranks")
        );
    }
    for error in on_ranks(5, |comm| Ok(Gpt2::new(Some(comm), &small_gpt2()).err().unwrap())) {
        assert!(error.to_string().contains("12 attention heads do not divide among 5 ranks"));
    }
}

fn small_gpt2() -> Weights {
    const WIDTH: usize = 24;
    let mut shapes = vec![
        ("wte.weight".to_owned(), vec![53, WIDTH]),
        ("wpe.weight".to_owned(), vec![16, WIDTH]),
    ];
    let mut layer = |name: String, weight: &[usize]| {
        shapes.push((format!("{name}.weight"), weight.to_vec()));
        shapes.push((format!("{name}.bias"), weight[weight.len() - 1..].to_vec()));
    };
    layer("ln_f".into(), &[WIDTH]);
    for block in 0..2 {
        layer(format!("h.{block}.ln_1"), &[WIDTH]);
        layer(format!("h.{block}.ln_2"), &[WIDTH]);
        layer(format!("h.{block}.attn.c_attn"), &[WIDTH, 3 * WIDTH]);
        layer(format!("h.{block}.attn.c_proj"), &[WIDTH, WIDTH]);
        layer(format!("h.{block}.mlp.c_fc"), &[WIDTH, 4 * WIDTH]);
        layer(format!("h.{block}.mlp.c_proj"), &[4 * WIDTH, WIDTH]);
    }
    let tensors =
        shapes.into_iter().enumerate().map(|(seed, (name, shape))| (name, random(shape, seed)));
    Weights { tensors: tensors.collect(), layers: 2, heads: 12, epsilon: 1e-5 }
}

#[test]
fn a_sharded_gpt2_gives_the_scores_and_tokens_of_the_whole() {
    const PROMPT: [u32; 3] = [5, 52, 17];
    let weights = small_gpt2();
    let run = |comm: Option<&Comm>| -> Result<_> {
        Ok((
            Gpt2::new(comm, &weights)?.logits(&PROMPT)?,
            Gpt2::new(comm, &weights)?.generate(&PROMPT, 12)?,
        ))
    };
    let (scores, tokens) = run(None).unwrap();
    assert!(tokens.iter().any(|&token| token != tokens[0]), "{tokens:?} would show little");
    for ranks in [2, 3, 4] {
        for (own_scores, own_tokens) in on_ranks(ranks, |comm| run(Some(comm))) {
            assert_close(&own_scores, &scores);
            assert_eq!(own_tokens, tokens);
        }
    }
}
