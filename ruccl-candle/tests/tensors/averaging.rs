//! Averaging the gradients of named variables.

use candle_core::backprop::GradStore;
use candle_core::{DType, Var};
use ruccl_candle::{average_gradients, to_ruccl_error};
use ruccl_inprocess::{Communicator, ErrorKind};

use crate::{assert_close, assert_same, on_ranks, random, sum};

fn variable(shape: &[usize], dtype: DType) -> Var {
    Var::from_tensor(&random(shape, 9).to_dtype(dtype).unwrap()).unwrap()
}

#[test]
fn the_mean_does_not_depend_on_the_buckets_or_the_order() {
    let shapes: [&[usize]; 5] = [&[2, 3], &[2, 3], &[], &[40], &[0]];
    let dtypes = [DType::F32, DType::F32, DType::F64, DType::F32, DType::F32];
    let gradient = |index: usize, rank| {
        random(shapes[index], 10 * index + rank).to_dtype(dtypes[index]).unwrap()
    };
    for bucket_bytes in [0, 50, usize::MAX] {
        on_ranks(4, |comm| {
            let vars: Vec<Var> =
                (0..5).map(|index| variable(shapes[index], dtypes[index])).collect();
            let mut gradients = GradStore::default();
            for (index, var) in vars.iter().enumerate() {
                gradients.insert(var, gradient(index, comm.rank()));
            }
            let mut named: Vec<_> =
                vars.iter().enumerate().map(|(index, var)| (index.to_string(), var)).collect();
            named.rotate_left(comm.rank());
            average_gradients(comm, named, &mut gradients, bucket_bytes)?;
            for (index, var) in vars.iter().enumerate() {
                let mean = (sum((0..4).map(|rank| gradient(index, rank))) / 4.0)?;
                assert_same(gradients.get(var).unwrap(), &mean);
            }
            Ok(())
        });
    }
}

#[test]
fn shards_of_a_batch_give_the_gradient_of_the_whole() {
    let batch = random((6, 4), 0);
    let backward = |weight: &Var, rows: &candle_core::Tensor| {
        rows.matmul(weight)?.sqr()?.mean_all()?.backward()
    };
    on_ranks(3, |comm| {
        let weight = variable(&[4, 2], DType::F32);
        let mut gradients = backward(&weight, &batch.narrow(0, 2 * comm.rank(), 2)?)?;
        average_gradients(comm, [("weight", &weight)], &mut gradients, 1 << 20)?;
        assert_close(
            gradients.get(&weight).unwrap(),
            backward(&weight, &batch)?.get(&weight).unwrap(),
        );
        Ok(())
    });
}

#[test]
fn a_missing_gradient_is_zero_unless_every_rank_lacks_it() {
    on_ranks(2, |comm| {
        let [rare, unused] = [(); 2].map(|()| variable(&[3], DType::F32));
        let mut gradients = GradStore::default();
        if comm.rank() == 1 {
            gradients.insert(&rare, random(3, 0));
        }
        average_gradients(comm, [("rare", &rare), ("unused", &unused)], &mut gradients, 1 << 20)?;
        assert_same(gradients.get(&rare).unwrap(), &(random(3, 0) / 2.0)?);
        assert!(gradients.get(&unused).is_none());
        Ok(())
    });
}

#[test]
fn ranks_with_other_variables_are_told_which() {
    let (short, long) = (variable(&[2], DType::F32), variable(&[3], DType::F32));
    let cases = [
        (vec![("a", &short), ("b", &long)], ErrorKind::Mismatch, "([3] x f32, \"b\""),
        (vec![("a", &short), ("c", &short)], ErrorKind::Mismatch, "\"c\""),
        (vec![("a", &short)], ErrorKind::Mismatch, "no more variables"),
        (
            vec![("a", &short), ("a", &short)],
            ErrorKind::InvalidArgument,
            "two variables are called \"a\"",
        ),
    ];
    for (odd, kind, words) in cases {
        on_ranks(3, |comm| {
            let named =
                if comm.rank() == 2 { odd.clone() } else { vec![("a", &short), ("b", &short)] };
            let error = to_ruccl_error(
                average_gradients(comm, named, &mut GradStore::default(), 8).unwrap_err(),
            );
            assert_eq!((error.kind(), error.ranks()), (kind, &[2][..]));
            assert!(error.to_string().contains(words), "{error}");
            Ok(())
        });
    }
}
