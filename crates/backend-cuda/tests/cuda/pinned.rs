//! Pinned memory and asynchronous copies.

use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

#[test]
fn pinning_does_not_round_to_a_power_of_two() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?.pinned()).build()?;
    let block = pool.allocate(&Request::new(129 * MIB + MIB / 2))?;
    assert!(pool.stats().reserved <= block.size() + 2 * MIB);
    Ok(pool.deallocate(block)?)
}

#[test]
fn a_pinned_block_is_not_reused_before_its_copy_ends() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    for stream in [device.context().default_stream(), device.context().new_stream()?] {
        let mut target = filled(&pool, Stream::DEFAULT, MIB, 0)?;
        drop(target.upload(filled(&pinned, Stream::DEFAULT, MIB, 1)?, &stream)?);
        let next = filled(&pinned, Stream::DEFAULT, MIB, 2)?;
        assert!(holds(&target.download(next, &stream)?.wait()?, 1)?);
    }
    Ok(())
}

#[test]
fn a_plain_write_from_pinned_memory_is_over_when_it_returns() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let mut source = filled(&pinned, Stream::DEFAULT, MIB, 1)?;
    let copy = source.copy_to(&pool)?;
    source.fill(2u8)?;
    assert!(holds(&copy.copy_to(&pinned)?, 1)?);
    Ok(())
}

#[test]
fn a_copy_whose_wait_fails_does_not_outlast_its_call() -> Outcome {
    const UNKNOWN: u32 = 999;
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    let source = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    let mut target = filled(&pinned, Stream::DEFAULT, MIB, 0)?;
    driver.fail_nth("cuStreamSynchronize", 1, UNKNOWN);
    assert!(target.copy_from(&source).is_err());
    drop(target);
    let next = filled(&pinned, Stream::DEFAULT, MIB, 2)?;
    driver.finish_work();
    assert!(holds(&next, 2)?);
    Ok(())
}
