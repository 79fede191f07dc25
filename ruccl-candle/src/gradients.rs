//! Averaging the gradients of a replicated model.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use ruccl_core::{Communicator, Error, ErrorKind, ReduceOp};

use crate::agreement::{Terms, agree, alike};
use crate::caller::Caller;
use crate::{Loss, all_reduce, to_candle_error};

/// Replaces the gradient of each of `variables` with its mean over the ranks.
///
/// Ranks match their variables by name, so the order is free, and a `VarMap`'s will do. Small
/// gradients travel together, in buckets of up to `bucket_bytes`, which does not affect the result.
/// A gradient that some ranks lack counts as zero there, and one that all lack stays absent.
///
/// candle's `backward` has no hooks, so this runs after it and cannot overlap it.
///
/// ```
/// # use candle_core::{Result, Tensor, Var};
/// # use ruccl_core::Communicator;
/// fn step(comm: &impl Communicator, weight: &Var, loss: &Tensor) -> Result<()> {
///     let mut gradients = loss.backward()?;
///     ruccl_candle::average_gradients(comm, [("weight", weight)], &mut gradients, 25 << 20)?;
///     let Some(gradient) = gradients.get(weight) else { return Ok(()) };
///     weight.set(&weight.sub(&(gradient * 0.01)?)?)
/// }
/// ```
#[track_caller]
pub fn average_gradients<'a>(
    comm: &impl Communicator,
    variables: impl IntoIterator<Item = (impl AsRef<str>, &'a Var)>,
    gradients: &mut GradStore,
    bucket_bytes: usize,
) -> Result<()> {
    let named: Vec<_> = variables.into_iter().collect();
    let mut named: Vec<(&str, &Var)> =
        named.iter().map(|(name, var)| (name.as_ref(), *var)).collect();
    named.sort_by_key(|&(name, _)| name);
    let caller = Caller::new("average_gradients");
    let attributed = caller.on(comm);
    agree_on_variables((comm, &attributed), caller, &named, bucket_bytes)
        .map_err(to_candle_error)?;

    let mut used: Vec<bool> = named.iter().map(|(_, var)| gradients.get(var).is_some()).collect();
    attributed.all_reduce(&mut used, ReduceOp::BitOr).map_err(to_candle_error)?;
    let mut vars: Vec<&Var> =
        named.iter().zip(used).filter_map(|(&(_, var), used)| used.then_some(var)).collect();
    vars.sort_by_key(|var| var.dtype().as_str());

    let mut rest = &vars[..];
    while !rest.is_empty() {
        let bucket;
        (bucket, rest) = rest.split_at(bucket_len(rest, bucket_bytes));
        average_bucket(&attributed, bucket, gradients)?;
    }
    Ok(())
}

/// Takes one call if all is well, and otherwise goes on to find the first variable that differs.
fn agree_on_variables<C: Communicator>(
    (comm, attributed): (&C, &C),
    caller: Caller,
    named: &[(&str, &Var)],
    bucket_bytes: usize,
) -> ruccl_core::Result<()> {
    let arguments = |name: &str| format!(", {name:?}, buckets of {bucket_bytes} bytes");
    let terms: Vec<_> = named
        .iter()
        .map(|(name, var)| Terms { caller, ..Terms::new(caller.method, var, arguments(name)) })
        .collect();
    let repeated = named.windows(2).find(|pair| pair[0].0 == pair[1].0).map(|pair| pair[0].0);
    if alike(attributed, repeated.is_none().then_some(&terms))?.is_some() {
        return Ok(());
    }
    let unique = repeated.map_or(Ok(()), |name| {
        Err(Error::new(ErrorKind::InvalidArgument, format!("two variables are called {name:?}")))
    });
    let (arguments, shape) = (", no more variables".into(), Vec::new());
    for terms in
        terms.iter().chain([&Terms { caller, arguments, dtype: "none", shape, forward: None }])
    {
        agree((comm, attributed), terms, unique.clone())?;
    }
    Ok(())
}

/// How many of `vars` go in the next bucket: at least one, and all of one type.
fn bucket_len(vars: &[&Var], bucket_bytes: usize) -> usize {
    let mut bytes = 0;
    let fits = |var: &&&Var| {
        bytes += var.elem_count() * var.dtype().size_in_bytes();
        bytes <= bucket_bytes && var.dtype() == vars[0].dtype()
    };
    vars.iter().take_while(fits).count().max(1)
}

fn average_bucket(
    comm: &impl Communicator,
    vars: &[&Var],
    gradients: &mut GradStore,
) -> Result<()> {
    let flatten = |var: &&Var| {
        let gradient = gradients.get(var).map_or_else(|| var.zeros_like(), |own| Ok(own.detach()));
        gradient?.flatten_all()?.to_device(vars[0].device())
    };
    let bucket = Tensor::cat(&vars.iter().map(flatten).collect::<Result<Vec<_>>>()?, 0)?;
    let mean = all_reduce(comm, &bucket, ReduceOp::Mean, Loss::PerRank)?;
    let mut start = 0;
    for var in vars {
        let part = mean.narrow(0, start, var.elem_count())?;
        gradients.insert(var, part.reshape(var.shape())?.to_device(var.device())?);
        start += var.elem_count();
    }
    Ok(())
}
