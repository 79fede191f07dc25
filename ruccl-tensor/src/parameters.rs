//! Matching a model's parameters between ranks by name, and giving every rank the root's.

use std::collections::HashMap;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use ruccl_core::backend::Description;
use ruccl_core::{Comm, Communicator, Error, ErrorKind, InProcessDevice, Result};

use crate::step::all_or_none;
use crate::{Framework, Operation, TensorCall};

/// A parameter of a model, whose tensor is of type `T`.
#[derive(Debug)]
pub struct Parameter<T> {
    /// Its name, or its path in the model.
    pub name: String,
    /// Its values, outside any graph.
    pub values: T,
    /// If ranks must not share it, what [`identify`] gives for it.
    pub identity: Option<u64>,
}

/// The identity of the variable that has this `id` in the framework. The same `id` in another process
/// gives another number.
pub fn identify(id: impl Hash) -> u64 {
    static PROCESS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    PROCESS.hash_one(id)
}

impl<F: Framework, D: InProcessDevice> TensorCall<F, D> {
    /// Returns the root's values for each of `parameters`. Ranks match them by name, so the order is free.
    pub fn broadcast_parameters(
        &self,
        parameters: &[Parameter<F::Tensor>],
        root: usize,
    ) -> Result<Vec<F::Tensor>> {
        let call = self.on(self.attributed());
        // A root may come from its own line, but only if the method's first call says which rank it is.
        call.comm.broadcast(&mut [0u8; 0], root)?;
        let order = call.agree_on_parameters(parameters, |index| &parameters[index].values, "")?;
        let mut values = Vec::from_iter(parameters.iter().map(|it| it.values.clone()));
        for index in order {
            let call = call.on(call.comm.with_label(&parameters[index].name));
            values[index] = call.run(Operation::Broadcast { root }, &values[index])?;
        }
        Ok(values)
    }

    /// Checks that every rank has `parameters` of its own, with the same names and bits.
    pub fn check_parameters(&self, parameters: &[Parameter<F::Tensor>]) -> Result<()> {
        let call = self.on(self.attributed());
        for index in call.agree_on_parameters(parameters, |index| &parameters[index].values, "")? {
            let Parameter { name, values, .. } = &parameters[index];
            call.on(call.comm.with_label(name)).check_replicated(values)?;
        }
        Ok(())
    }

    /// Returns the indices of `parameters` in an order that is the same on every rank. It fails if two ranks
    /// share one, or differ in the names, in the `tensor` of a name, or in `arguments`.
    pub(crate) fn agree_on_parameters<'a>(
        &self,
        parameters: &[Parameter<F::Tensor>],
        tensor: impl Fn(usize) -> &'a F::Tensor,
        arguments: &str,
    ) -> Result<Vec<usize>> {
        let mut order = Vec::from_iter(0..parameters.len());
        order.sort_by_key(|&index| &parameters[index].name);
        let entry = |&index: &usize| {
            let name = &*parameters[index].name;
            (name, format!("{}, {name:?}{arguments}", F::tensor_type(tensor(index))))
        };
        agree_on_list(&self.comm, &Vec::from_iter(order.iter().map(entry)))?;
        self.refuse_shared(&Vec::from_iter(order.iter().map(|&index| &parameters[index])))?;
        Ok(order)
    }

    /// Fails on all ranks if two hold the very same variable. They would change it at once, or join their graphs.
    fn refuse_shared(&self, parameters: &[&Parameter<F::Tensor>]) -> Result<()> {
        let own = Vec::from_iter(parameters.iter().filter_map(|it| it.identity));
        if own.is_empty() {
            return Ok(());
        }
        let (mut all, mut owners) = (vec![0; own.len() * self.comm.world_size()], HashMap::new());
        self.comm.all_gather(&own, &mut all)?;
        let names = parameters.iter().filter(|it| it.identity.is_some()).map(|it| &it.name);
        for (identities, &rank) in all.chunks(own.len()).zip(self.comm.members()) {
            for (identity, name) in identities.iter().zip(names.clone()) {
                let first = *owners.entry(identity).or_insert(rank);
                if first != rank {
                    let problem = format!(
                        "{self}: ranks {first} and {rank} share the variable {name:?}, and each needs its own\n  \
                         hint: make the model inside each rank's program, and then broadcast its variables"
                    );
                    let error = Error::new(ErrorKind::InvalidArgument, problem);
                    return Err(error.with_ranks([first, rank]));
                }
            }
        }
        Ok(())
    }
}

/// Checks that every rank has the same `list` of variables, or names the first that differs. Each entry has a
/// name, by which they are sorted, and the text that is compared. It takes one call if all is well.
pub(crate) fn agree_on_list(
    comm: &Comm<impl InProcessDevice>,
    list: &[(&str, String)],
) -> Result<()> {
    let unique = list.windows(2).find(|pair| pair[0].0 == pair[1].0).map_or(Ok(()), |pair| {
        let problem = format!("two variables are called {:?}", pair[0].0);
        Err(Error::new(ErrorKind::InvalidArgument, problem))
    });
    let mut hasher = DefaultHasher::new();
    list.hash(&mut hasher);
    let (own, mut all) =
        (unique.as_ref().map_or(0, |()| hasher.finish() | 1), vec![0; comm.world_size()]);
    comm.all_gather(&own, &mut all)?;
    if own != 0 && all.iter().all(|&theirs| theirs == own) {
        return Ok(());
    }
    // The lists may yet be equal, since programs from two compilers may hash them differently.
    list.iter().map(|entry| &*entry.1).chain(["no more variables"]).try_for_each(|text| {
        let description = Description::new(text).with("variables", text);
        all_or_none(&comm.with_description(description), unique.clone())
    })
}
