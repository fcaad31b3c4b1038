//! The cost of an event, and of the bookkeeping, with a given number of blocks live.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::Result;
use millpond::{Allocator, Block, Pool};
use millpond_benches::Churn;
use serde_json::json;

use crate::heap;

const SIZES: std::ops::Range<u32> = 256..1 << 20;
const PAIRS: u64 = 1 << 15;
const SAMPLES: usize = 4;

type Blocks<'a> = Churn<'a, dyn Allocator>;

/// Replaces as many blocks as are live, so that the free memory is in as many pieces as it will
/// be. It also returns how much the heap has grown.
fn settle(pool: &Pool, blocks: NonZeroU32) -> Result<(Blocks<'_>, isize)> {
    let mut churn = Churn::new(&**pool, blocks.get(), SIZES, 0);
    let before = heap::held();
    churn.fill()?;
    churn.replace(PAIRS.max(blocks.get().into()))?;
    Ok((churn, heap::held() - before))
}

/// `cargo xtask bench` has callgrind count the instructions of this function, by its name.
#[inline(never)]
fn counted_sample(churn: &mut Blocks<'_>) -> Result<Duration> {
    let began = Instant::now();
    churn.replace(PAIRS)?;
    Ok(began.elapsed())
}

pub(crate) fn time(pool: &Pool, blocks: NonZeroU32) -> Result<()> {
    let (mut churn, heap_bytes) = settle(pool, blocks)?;
    let (before, mut best) = (pool.stats(), Duration::MAX);
    for _ in 0..SAMPLES {
        best = best.min(counted_sample(&mut churn)?);
    }
    let after = pool.stats();
    let figures = json!({
        "ns_per_event": best.as_secs_f64() * 1e9 / (2 * PAIRS) as f64,
        "hit_rate": (after.hits - before.hits) as f64 / (after.allocations - before.allocations) as f64,
        "bytes_per_block": heap_bytes as f64 / f64::from(blocks.get()),
        "handle_bytes": size_of::<Block>(),
    });
    println!("{figures}");
    leave()
}

/// Runs one sample, for callgrind.
pub(crate) fn count(pool: &Pool, blocks: NonZeroU32) -> Result<()> {
    let (mut churn, _) = settle(pool, blocks)?;
    counted_sample(&mut churn)?;
    println!("{}", json!({ "events": 2 * PAIRS }));
    leave()
}

/// The blocks have no memory behind them, and freeing a million would take as long as the rest.
fn leave() -> ! {
    std::process::exit(0)
}
