//! Optimisers whose state a checkpoint can hold.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, TensorId, Var};
use candle_nn::{Optimizer, ParamsAdamW, SGD};

/// The variables in which an optimiser keeps its state. A checkpoint reads and sets them.
pub trait OptimizerState {
    /// The state that belongs to `variable`, by name. Each has the shape of `variable`.
    fn state_of(&self, variable: &Var) -> Vec<(&'static str, Var)> {
        let _ = variable;
        Vec::new()
    }

    /// The state that is the same on every rank, such as a count of steps.
    fn common_state(&self) -> Vec<(&'static str, Var)> {
        Vec::new()
    }
}

impl OptimizerState for SGD {}

/// No optimiser, for a checkpoint of the weights alone.
impl OptimizerState for () {}

/// `candle_nn::AdamW`, with a state that a checkpoint can hold. candle's own keeps its moments private.
///
/// It takes the same parameters, and gives the same bits.
#[derive(Debug)]
pub struct AdamW {
    vars: Vec<Var>,
    /// The running means of each variable's gradient, and of its square.
    moments: HashMap<TensorId, [Var; 2]>,
    steps: Var,
    params: ParamsAdamW,
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(mut vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        vars.retain(|var| var.dtype().is_float());
        let zeros = |var: &Var| Var::zeros(var.shape(), var.dtype(), var.device());
        let moments = vars.iter().map(|var| Ok((var.id(), [zeros(var)?, zeros(var)?])));
        Ok(Self {
            moments: moments.collect::<Result<_>>()?,
            vars,
            steps: Var::new(0u32, &Device::Cpu)?,
            params,
        })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let steps = self.steps.to_scalar::<u32>()?.saturating_add(1);
        self.steps.set(&Tensor::new(steps, &Device::Cpu)?)?;
        // Updates a running mean, and returns it without its bias toward zero.
        let update = |mean: &Var, sample: &Tensor, decay: f64| {
            mean.set(&((mean.detach() * decay)? + (sample * (1.0 - decay))?)?)?;
            mean.detach() * (1.0 / (1.0 - decay.powi(steps.try_into().unwrap_or(i32::MAX))))
        };
        for var in &self.vars {
            let Some(gradient) = gradients.get(var).map(Tensor::detach) else { continue };
            let [first, second] = &self.moments[&var.id()];
            let spread = (update(second, &gradient.sqr()?, beta2)?.sqrt()? + eps)?;
            let change = ((update(first, &gradient, beta1)? / spread)? * lr)?;
            var.set(&((var.detach() * (1.0 - lr * weight_decay))? - change)?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl OptimizerState for AdamW {
    fn state_of(&self, variable: &Var) -> Vec<(&'static str, Var)> {
        let moments = self.moments.get(&variable.id()).into_iter().flatten().cloned();
        ["first_moment", "second_moment"].into_iter().zip(moments).collect()
    }

    fn common_state(&self) -> Vec<(&'static str, Var)> {
        vec![("steps", self.steps.clone())]
    }
}
