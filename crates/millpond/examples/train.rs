//! Trains a two-layer network to fit a sine wave, with every tensor in `Storage`.
//!
//! Each step makes and drops its activations and gradients, so the pool soon serves them all
//! from its cache. Run it with `cargo run -p millpond --example train`.

use millpond::{DType, Device, Pool, Result, Storage};

const BATCH: usize = 32;
const HIDDEN: usize = 16;
const STEPS: usize = 500;
const LEARNING_RATE: f32 = 0.1;

/// A fully connected layer. Its parameters are a row of weights for each input, then the biases.
struct Layer {
    parameters: Storage,
    inputs: usize,
    outputs: usize,
}

impl Layer {
    fn new(pool: &Pool, inputs: usize, outputs: usize) -> Result<Self> {
        let scale = (inputs as f32).sqrt().recip();
        let scattered: Vec<f32> =
            (0..(inputs + 1) * outputs).map(|i| (i as f32 * 2.4).sin() * scale).collect();
        let parameters =
            Storage::builder(pool).label("parameters").long_lived().from_slice(&scattered)?;
        Ok(Self { parameters, inputs, outputs })
    }

    fn forward(&self, pool: &Pool, input: &Storage) -> Result<Storage> {
        let (weights, biases) =
            self.parameters.as_slice::<f32>()?.split_at(self.inputs * self.outputs);
        let mut output = Storage::zeros(pool, &[BATCH, self.outputs], DType::F32)?;
        let rows = output.as_mut_slice::<f32>()?.chunks_mut(self.outputs);
        for (y, x) in rows.zip(input.as_slice::<f32>()?.chunks(self.inputs)) {
            y.copy_from_slice(biases);
            for (&x, weights) in x.iter().zip(weights.chunks(self.outputs)) {
                add_scaled(y, x, weights);
            }
        }
        Ok(output)
    }

    /// Takes a step against `slope`, the loss's gradient at the output, and gives that at the input.
    fn backward(&mut self, pool: &Pool, input: &Storage, slope: &Storage) -> Result<Storage> {
        let mut input_slope = Storage::zeros(pool, &[BATCH, self.inputs], DType::F32)?;
        let mut gradient = Storage::zeros(pool, &[self.inputs + 1, self.outputs], DType::F32)?;
        let (mut of_weights, mut of_biases) = gradient.split_at_mut(self.inputs * self.outputs)?;
        let (of_weights, of_biases) = (of_weights.as_mut_slice()?, of_biases.as_mut_slice()?);
        let (weights, x) = (self.parameters.as_slice::<f32>()?, input.as_slice::<f32>()?);
        let dx = input_slope.as_mut_slice::<f32>()?;
        for (sample, dy) in slope.as_slice::<f32>()?.chunks(self.outputs).enumerate() {
            add_scaled(of_biases, 1.0, dy);
            let rows = weights.chunks(self.outputs).zip(of_weights.chunks_mut(self.outputs));
            for (at, (weights, of_weights)) in (sample * self.inputs..).zip(rows) {
                add_scaled(of_weights, x[at], dy);
                dx[at] = weights.iter().zip(dy).map(|(weight, dy)| weight * dy).sum();
            }
        }
        add_scaled(self.parameters.as_mut_slice()?, -LEARNING_RATE, gradient.as_slice()?);
        Ok(input_slope)
    }
}

fn add_scaled(sum: &mut [f32], scale: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

/// Gives the mean squared error at each step.
fn train(pool: &Pool) -> Result<Vec<f32>> {
    let points: Vec<f32> = (0..BATCH).map(|i| 6.0 * i as f32 / BATCH as f32 - 3.0).collect();
    let input = Storage::from_slice(pool, &points)?;
    let target = Storage::from_vec(points.iter().map(|x| x.sin()).collect())?;
    let (mut first, mut second) = (Layer::new(pool, 1, HIDDEN)?, Layer::new(pool, HIDDEN, 1)?);

    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let mut hidden = first.forward(pool, &input)?;
        hidden.as_mut_slice::<f32>()?.iter_mut().for_each(|h| *h = h.tanh());
        let mut slope = second.forward(pool, &hidden)?;

        let errors = slope.as_mut_slice()?;
        add_scaled(errors, -1.0, target.as_slice()?);
        losses.push(errors.iter().map(|error| error * error).sum::<f32>() / BATCH as f32);
        errors.iter_mut().for_each(|error| *error /= BATCH as f32);

        let mut slope = second.backward(pool, &hidden, &slope)?;
        for (slope, h) in slope.as_mut_slice::<f32>()?.iter_mut().zip(hidden.as_slice::<f32>()?) {
            *slope *= 1.0 - h * h;
        }
        first.backward(pool, &input, &slope)?;
        pool.end_step();
    }
    Ok(losses)
}

fn main() -> Result<()> {
    let pool = Pool::builder(Device::open("cpu")?).build()?;
    for (step, loss) in train(&pool)?.iter().enumerate().step_by(STEPS / 10) {
        println!("step {step:3}: loss {loss:.5}");
    }
    println!("{}", pool.stats());
    Ok(())
}

#[test]
fn the_loss_falls_and_steps_reuse_their_memory() -> Result<()> {
    let pool = Pool::builder(Device::open("cpu")?).build()?;
    let losses = train(&pool)?;
    assert!(losses[STEPS - 1] < losses[0] / 10.0, "{} to {}", losses[0], losses[STEPS - 1]);
    let stats = pool.stats();
    assert!(stats.live == 0 && stats.hits > 100 * stats.misses, "{stats}");
    Ok(())
}
