//! Which piece of each parameter a rank holds.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use ruccl_core::backend::Encode;
use ruccl_core::{Comm, Communicator, Error, ErrorKind, InProcessDevice, Placement, Result};

use super::groups::OnStage;
use super::{Groups, Piece, share};
use crate::averaging::fill_buckets;
use crate::parameters::agree_on_list;
use crate::step::all_or_none;
use crate::{Framework, Loss, Operation, TensorCall, TensorType};

/// What ranks must agree on about a parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declaration {
    /// Its name in the model. Stages that declare one name share that parameter.
    pub name: String,
    /// The whole tensor, as one rank would hold it.
    pub tensor: TensorType,
    /// The dimension that the `tensor` axis cuts, if it cuts any.
    pub cut: Option<usize>,
    /// False for running statistics, which have no gradient and are not sharded.
    pub is_trained: bool,
    /// How its first values are made.
    pub initializer: String,
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {:?}, {}", self.tensor, self.name, self.initializer)?;
        self.cut.map_or(Ok(()), |dim| write!(f, ", cut along dim {dim}"))
    }
}

/// A parameter, as one rank holds it. `T` is the framework's tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry<T> {
    /// What it is.
    pub declaration: Declaration,
    /// What this rank's layers compute with. The `shard` axis divides this along its first dimension.
    pub used: Piece,
    /// What this rank stores.
    pub piece: Piece,
    /// The values of that piece, outside any graph. The optimiser changes them in place.
    pub values: T,
    /// Its place among the parameters of all stages.
    pub(super) number: usize,
    /// The first stage that has it.
    pub(super) first_stage: usize,
}

/// The parameters that one rank's stage has, in the order in which they were declared.
pub struct Model<F: Framework, D> {
    pub(super) groups: Groups<D>,
    pub(super) entries: Vec<Entry<F::Tensor>>,
    indices: HashMap<String, usize>,
    /// Once it is sealed, the number of parameters in all stages.
    pub(super) total: Option<usize>,
    /// The parameters that other stages have too, in the order of their names, each with the group of those stages.
    pub(super) tied: Vec<(usize, Comm<D>)>,
}

impl<F: Framework, D: InProcessDevice> Model<F, D> {
    /// A model with no parameters yet.
    pub fn new(groups: Groups<D>) -> Self {
        Self { groups, entries: Vec::new(), indices: HashMap::new(), total: None, tied: Vec::new() }
    }

    /// The ranks that train it.
    pub fn groups(&self) -> &Groups<D> {
        &self.groups
    }

    /// Its parameters.
    pub fn entries(&self) -> &[Entry<F::Tensor>] {
        &self.entries
    }

    /// Adds a parameter, unless it has it already, and returns its index. `make` makes this rank's piece.
    pub fn declare(
        &mut self,
        declaration: Declaration,
        make: impl FnOnce(&Piece) -> Result<F::Tensor>,
    ) -> Result<usize> {
        let invalid = |problem: String| Err(Error::new(ErrorKind::InvalidArgument, problem));
        let Declaration { name, tensor, cut, is_trained, .. } = &declaration;
        if let Some(&index) = self.indices.get(name) {
            let first = &self.entries[index].declaration;
            return match *first == declaration {
                true => Ok(index),
                false => invalid(format!("a parameter is both ({first}) and ({declaration})")),
            };
        } else if self.total.is_some() {
            return invalid(format!(
                "{name:?} is new, but the parameters are already in use; make every layer before the optimiser"
            ));
        } else if cut.is_some_and(|dim| dim >= tensor.dims.len()) {
            return invalid(format!("({declaration}) has no such dimension"));
        }
        crate::tensor_type::check_size(tensor.element()?, &tensor.dims)?;
        let along = |piece: Piece, dim: Option<usize>, group: &Comm<D>| match dim {
            Some(dim) => piece.cut(dim, group.rank(), group.world_size()),
            None => piece,
        };
        let used = along(Piece::whole(&tensor.dims), *cut, &self.groups.tensor);
        let piece = along(used.clone(), is_trained.then_some(0), &self.groups.shard);
        let (values, index) = (make(&piece)?, self.entries.len());
        self.indices.insert(name.clone(), index);
        self.entries.push(Entry { declaration, used, piece, values, number: 0, first_stage: 0 });
        Ok(index)
    }

    /// Ends the declarations, unless they have ended. It checks that the ranks of a stage have made the same
    /// ones, and finds the parameters that stages share.
    pub fn seal(&mut self, call: &TensorCall<F, D>) -> Result<()> {
        if self.total.is_some() {
            return Ok(());
        }
        let Groups { all, pipeline, stage, .. } = &self.groups;
        let attributed = |group: &Comm<D>| call.on(group.with_label("parameters")).attributed();
        let declarations = self.entries.iter().map(|it| &it.declaration);
        let mut list = Vec::from_iter(declarations.map(|it| (&*it.name, it.to_string())));
        list.sort();
        all_or_none(&attributed(all), agree_on_list(&attributed(stage), &list))?;

        let own = Vec::from_iter(list.into_iter().map(|(name, text)| (name.to_owned(), text)));
        let mut holders = BTreeMap::<String, (String, Vec<usize>)>::new();
        for (stage, bytes) in
            attributed(pipeline).all_gather_vec(&own.to_bytes())?.iter().enumerate()
        {
            for (name, text) in Vec::<(String, String)>::decode(&mut &bytes[..])? {
                let (first, stages) = holders.entry(name).or_insert((text.clone(), Vec::new()));
                if *first != text {
                    let problem = format!(
                        "{call}: stage {} has the parameter ({first}), but stage {stage} has ({text})",
                        stages[0]
                    );
                    return Err(Error::new(ErrorKind::Mismatch, problem));
                }
                stages.push(stage);
            }
        }
        let mut groups = HashMap::<&[usize], Comm<D>>::new();
        for (number, (name, (_, stages))) in holders.iter().enumerate() {
            let index = self.indices.get(name).copied();
            if stages.len() > 1 && !groups.contains_key(&stages[..]) {
                let group =
                    attributed(pipeline).split(usize::from(index.is_some()), pipeline.rank())?;
                groups.insert(stages, group.with_name("tied stages"));
            }
            let Some(index) = index else { continue };
            (self.entries[index].number, self.entries[index].first_stage) = (number, stages[0]);
            self.tied.extend(groups.get(&stages[..]).map(|group| (index, group.clone())));
        }
        self.total = Some(holders.len());
        Ok(())
    }

    /// Whether ranks divide the parameters on the `shard` axis.
    pub fn is_sharded(&self) -> bool {
        self.groups.shard.world_size() > 1
    }

    /// What this rank's layers compute with, for the trained parameters with these `indices`. If they are sharded,
    /// that takes an all-gather for each type.
    pub fn gather(&self, call: &TensorCall<F, D>, indices: &[usize]) -> Result<Vec<F::Tensor>> {
        let pieces = indices.iter().map(|&index| self.entries[index].values.clone()).collect();
        self.across_shards(call, indices, pieces, |counts| Operation::AllGather {
            dim: 0,
            counts: Some(counts),
            loss: Loss::PerRank,
        })
    }

    /// Runs an `operation` on the `shard` axis, on one of `tensors` for each of `indices`.
    pub(super) fn across_shards(
        &self,
        call: &TensorCall<F, D>,
        indices: &[usize],
        mut tensors: Vec<F::Tensor>,
        operation: impl Fn(Vec<usize>) -> Operation,
    ) -> Result<Vec<F::Tensor>> {
        let (shard, entry) = (&self.groups.shard, |at: usize| &self.entries[indices[at]]);
        let ranks = shard.world_size();
        if ranks == 1 {
            return Ok(tensors);
        }
        let positions = Vec::from_iter(0..indices.len());
        for bucket in
            fill_buckets(&positions, |at| entry(at).declaration.tensor.clone(), usize::MAX)
        {
            let operand = |&at: &usize| {
                let rows = entry(at).used.dims()[0];
                (
                    operation((0..ranks).map(|rank| share(rows, rank, ranks).len()).collect()),
                    &tensors[at],
                )
            };
            // The label tells layers of one shape apart.
            let call = call.on(shard.with_label(&entry(bucket[0]).declaration.name));
            let results = call.run_together(&Vec::from_iter(bucket.iter().map(operand)))?;
            bucket.into_iter().zip(results).for_each(|(at, result)| tensors[at] = result);
        }
        Ok(tensors)
    }

    /// Whether no earlier rank has the same piece of `entry`.
    pub fn is_first_holder(&self, entry: &Entry<F::Tensor>) -> bool {
        let Groups { data, shard, tensor, pipeline, .. } = &self.groups;
        let OnStage(placements) = Self::layout(entry);
        let mut axes = placements.into_iter().zip([tensor, shard]);
        data.rank() == 0
            && pipeline.rank() == entry.first_stage
            && axes
                .all(|(placement, group)| placement != Placement::Replicated || group.rank() == 0)
    }

    pub(super) fn layout(entry: &Entry<F::Tensor>) -> OnStage {
        let dims = [entry.declaration.cut, entry.declaration.is_trained.then_some(0)];
        OnStage(dims.map(|dim| dim.map_or(Placement::Replicated, Placement::Shard)))
    }
}

impl<F: Framework, D> fmt::Debug for Model<F, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|it| it.declaration.to_string())).finish()
    }
}
