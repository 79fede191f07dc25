//! Times a data-parallel step on a slow link, with and without sending gradients during the backward pass.
//!
//! ```text
//! RAYON_NUM_THREADS=1 cargo run --release -p ruccl-candle --example overlap
//! ```

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use candle_nn::{Optimizer, SGD};
use ruccl_candle::{Parameters, to_ruccl_error};
use ruccl_core::backend::{Backend, Call, Form, Message, Outcome, Pending, Site};
use ruccl_inprocess::{CollectiveStats, Comm, Communicator, Result, World};

const WIDTH: usize = 512;
const LAYERS: usize = 16;
const ROWS: usize = 256;
const TURNS: usize = 9;

/// One gigabit a second.
const BYTES_PER_SECOND: f64 = 125e6;

/// A back end whose non-blocking collectives take as long as their bytes would, one after another, on the link.
#[derive(Debug)]
struct SlowLink {
    inner: Arc<dyn Backend>,
    free_from: Arc<Mutex<Instant>>,
}

impl SlowLink {
    fn around(&self, inner: Arc<dyn Backend>) -> Arc<dyn Backend> {
        Arc::new(Self { inner, free_from: Arc::clone(&self.free_from) })
    }
}

struct Delayed(Box<dyn Pending>, Instant);

impl Pending for Delayed {
    fn test(&mut self, place: usize) -> bool {
        self.0.test(place) && self.1 <= Instant::now()
    }

    fn wait(self: Box<Self>) -> Result<Outcome> {
        let outcome = self.0.wait();
        std::thread::sleep(self.1.saturating_duration_since(Instant::now()));
        outcome
    }
}

impl Backend for SlowLink {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn members(&self) -> &[usize] {
        self.inner.members()
    }

    unsafe fn run(&self, call: &Call<'_>) -> Result<CollectiveStats> {
        // SAFETY: the call is for the same rank and group, and stays lent as long.
        unsafe { self.inner.run(call) }
    }

    unsafe fn start(&self, call: Call<'static>) -> Box<dyn Pending> {
        let seconds = (call.input.len() * call.element.size()) as f64 / BYTES_PER_SECOND;
        let mut free_from = self.free_from.lock().unwrap();
        *free_from = Instant::now().max(*free_from) + Duration::from_secs_f64(seconds);
        // SAFETY: as in `run`. Waiting for the result waits for the inner one.
        Box::new(Delayed(unsafe { self.inner.start(call) }, *free_from))
    }

    unsafe fn post(&self, message: Message) -> Box<dyn Pending> {
        // SAFETY: as in `run`.
        unsafe { self.inner.post(message) }
    }

    fn split(
        &self,
        form: Form<'static>,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<Arc<dyn Backend>>> {
        Ok(self.inner.split(form, color, key)?.map(|group| self.around(group)))
    }

    fn fork(&self) -> Arc<dyn Backend> {
        self.around(self.inner.fork())
    }

    fn with_time_limit(&self, limit: Duration) -> Arc<dyn Backend> {
        self.around(self.inner.with_time_limit(limit))
    }

    fn abort(&self, reason: &str, site: Site) {
        self.inner.abort(reason, site);
    }
}

/// The median time of a step without overlap, and with it.
fn measure(comm: &Comm) -> candle_core::Result<[Duration; 2]> {
    let parameters =
        Parameters::data_parallel(comm, DType::F32, &Device::Cpu)?.with_bucket_bytes(1 << 20);
    let layer = |index: usize| {
        parameters.layer(index.to_string(), |vb| candle_nn::linear(WIDTH, WIDTH, vb))
    };
    let layers = (0..LAYERS).map(layer).collect::<candle_core::Result<Vec<_>>>()?;
    let mut optimizer = SGD::new(parameters.all_vars()?, 0.01)?;
    let input = Tensor::randn(0f32, 1.0, (ROWS, WIDTH), &Device::Cpu)?;
    let mut times = [Vec::new(), Vec::new()];
    for turn in 0..2 * TURNS {
        let start = Instant::now();
        let loss = layers
            .iter()
            .try_fold(input.clone(), |x, layer| x.apply(layer)?.relu())?
            .sqr()?
            .mean_all()?;
        let gradients = match turn % 2 {
            0 => parameters.accumulate(&loss, ROWS).and_then(|()| parameters.gradients()),
            _ => parameters.backward(&loss, ROWS),
        };
        optimizer.step(&gradients?)?;
        times[turn % 2].push(start.elapsed());
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(TURNS / 2).1))
}

fn main() -> Result<()> {
    let times = World::cpu(2).run(|comm| {
        let link = SlowLink {
            inner: Arc::clone(comm.backend()),
            free_from: Arc::new(Instant::now().into()),
        };
        measure(&comm.with_backend(Arc::new(link))).map_err(to_ruccl_error)
    })?;
    let [after, during] = times[0];
    let ratio = after.as_secs_f64() / during.as_secs_f64();
    println!(
        "a step takes {after:.0?} without overlap, and {during:.0?} with it: {ratio:.2} times as fast"
    );
    Ok(())
}
