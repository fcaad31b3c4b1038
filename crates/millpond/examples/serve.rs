//! A small inference server's memory. Requests arrive, fork a shared prompt, grow token by token
//! and are evicted under a budget. Then the server sleeps while a trainer has the device, and wakes.
//!
//! Usage: `serve [DEVICE]`. The default, `null`, behaves as a GPU and holds no bytes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millpond::{Bytes, DType, Device, GrowableBuffer, Keep, Pool, Result, Storage};

const MIB: u64 = 1 << 20;
const PAGE: u64 = 2 * MIB;
const BUDGET: u64 = 768 * MIB;
const WEIGHTS: usize = 128 << 20;

/// Keys and values of four layers, each with 8 heads of 128 halves for a token.
const BUFFERS: usize = 8;
const TOKEN: usize = 8 * 128;
const PROMPT: usize = 3000;
const CONTEXT: usize = 4096;
const BATCH: usize = 6;

type Cache = Vec<GrowableBuffer>;

struct Server {
    device: Device,
    prompt: Cache,
    /// Each with the tokens that it has yet to generate.
    running: Vec<(Cache, usize)>,
    /// Conversations that may be taken up again, oldest first. The handler shares them.
    finished: Arc<Mutex<VecDeque<Cache>>>,
    arrived: usize,
    /// The most bytes that were reserved and not live, for each buffer.
    waste: u64,
}

/// Stands for the model: adds the keys and values of some tokens, from memory of the device.
fn forward(pool: &Pool, cache: &mut Cache, tokens: usize) -> Result<()> {
    let computed = Storage::zeros(pool, &[tokens, TOKEN], DType::F16)?;
    cache.iter_mut().try_for_each(|buffer| buffer.extend_from(&computed).map(drop))
}

impl Server {
    fn start(device: &Device) -> Result<Self> {
        let (pool, finished) = (device.tag("kv_cache")?, Arc::<Mutex<VecDeque<_>>>::default());
        let evict = Arc::downgrade(&finished);
        pool.on_out_of_memory(move |_| {
            evict.upgrade().and_then(|all| all.try_lock().ok()?.pop_front()).is_some()
        })?;
        let new = |_| GrowableBuffer::new(&pool, CONTEXT * TOKEN, DType::F16);
        let mut prompt = (0..BUFFERS).map(new).collect::<Result<_>>()?;
        forward(device.default_pool()?, &mut prompt, PROMPT)?;
        let (device, running) = (device.clone(), Vec::new());
        Ok(Self { device, prompt, running, finished, arrived: 0, waste: 0 })
    }

    fn finished(&self) -> MutexGuard<'_, VecDeque<Cache>> {
        self.finished.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes room first, so that the new request takes over the mappings of the one that goes.
    fn admit(&mut self) -> Result<()> {
        let own = (BUFFERS * 2 * (CONTEXT * TOKEN - self.prompt[0].shared_len())) as u64;
        let others = (WEIGHTS + BUFFERS * 2 * CONTEXT * TOKEN) as u64;
        let keep = (((BUDGET - others) / own) as usize).saturating_sub(self.running.len() + 1);
        let excess = self.finished().len().saturating_sub(keep);
        self.finished().drain(..excess);

        self.arrived += 1;
        let (question, answer) = (10 + self.arrived * 97 % 400, 10 + self.arrived * 61 % 200);
        let mut cache = self.prompt.iter_mut().map(GrowableBuffer::fork).collect::<Result<_>>()?;
        forward(self.device.default_pool()?, &mut cache, question)?;
        self.running.push((cache, answer));
        Ok(())
    }

    /// Decodes until so many more requests have arrived.
    fn serve(&mut self, requests: usize) -> Result<()> {
        let (until, pool) = (self.arrived + requests, self.device.tag("kv_cache")?);
        self.waste = 0;
        while self.arrived < until {
            if self.running.len() < BATCH {
                self.admit()?;
            }
            for (cache, left) in &mut self.running {
                forward(self.device.default_pool()?, cache, 1)?;
                *left -= 1;
            }
            let done: Vec<_> = self.running.extract_if(.., |(_, left)| *left == 0).collect();
            self.finished().extend(done.into_iter().map(|(cache, _)| cache));
            let stats = pool.stats();
            self.waste = self.waste.max((stats.reserved - stats.live) / stats.active);
        }
        Ok(())
    }
}

/// Returns the waste for each buffer and the driver calls, once warm.
fn run(device: &Device) -> Result<(u64, u64)> {
    let (budget, [weights, cache]) =
        (device.budget()?, [device.tag("weights")?, device.tag("kv_cache")?]);
    budget.set_limit(Some(BUDGET))?;
    let mut model = Storage::zeros(&weights, &[WEIGHTS], DType::U8)?;
    model.fill(7u8)?;
    let sample = |model: &Storage| {
        Ok::<_, millpond::Error>((model.address(), model.view(..64)?.to_bytes()?))
    };
    let before = sample(&model)?;

    let mut server = Server::start(device)?;
    server.serve(100)?;
    let calls = || budget.stats().iter().map(|pool| pool.device_calls).sum::<u64>();
    let cold = calls();
    server.serve(200)?;
    let (waste, calls) = (server.waste, calls() - cold);
    println!("200 requests: {calls} driver calls, and at most {} wasted a buffer", Bytes(waste));
    println!("{budget}");

    let cached = server.finished().len();
    drop(Storage::zeros(device.default_pool()?, &[200 << 20], DType::U8)?);
    println!(
        "\na large batch evicted {} of {cached} conversations",
        cached - server.finished().len()
    );

    drop(server);
    // SAFETY: no other thread uses these pools, and we hold no slice or pointer of theirs.
    unsafe {
        weights.pause(Keep::Contents)?;
        cache.pause(Keep::Nothing)?;
    }
    drop(Storage::zeros(device.default_pool()?, &[BUDGET as usize], DType::U8)?);
    println!("\nasleep, after a trainer had the whole budget: {budget}");

    weights.resume()?;
    cache.resume()?;
    assert_eq!(sample(&model)?, before, "the weights have moved or changed");
    Server::start(device)?.serve(10)?;
    println!("\nawake: {budget}");
    Ok((waste, calls))
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or_else(|| "null".into()))?;
    let (waste, _) = run(&device)?;
    println!("\nthe waste was {:.2} of a page for each live buffer", waste as f64 / PAGE as f64);
    Ok(())
}

#[test]
fn a_warm_server_wastes_at_most_a_page_a_buffer_and_makes_no_driver_call() -> Result<()> {
    let (waste, calls) = run(&Device::open("null")?)?;
    assert!(waste <= PAGE, "{waste}");
    assert_eq!(calls, 0);
    Ok(())
}
