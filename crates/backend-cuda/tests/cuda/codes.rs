//! A driver that is newer than cudarc, and answers with numbers that its enums lack.

use millpond::cuda::{Cuda, CudaStorage, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, start};

/// One between cudarc's codes, and one far above them.
const UNKNOWN: [u32; 2] = [777, 12345];

/// Calls whose failure may go unreported: they tidy up, or there is another way.
const QUIET: [&str; 7] =
    ["Destroy", "Free", "Release", "Unregister", "Unmap", "Granularity", "cuMemHostAlloc"];

/// Uses every part of the back end, and makes no call of its own through cudarc.
fn everything() -> Result<()> {
    let (device, other) = (Cuda::open(0)?, Cuda::open(1)?);
    let (pool, pinned) = (Pool::builder(&device).build()?, Pool::builder(device.pinned()).build()?);
    device.free_bytes()?;
    let (id, _never_shared) = (device.create_stream()?, device.create_stream()?);
    let stream = device.native_stream(id)?;
    let mut storage = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    storage.write(&vec![2u8; MIB as usize])?;
    storage.copy_to(Pool::builder(&other).build()?)?.to_bytes()?;
    let transfer = storage.upload(filled(&pinned, Stream::DEFAULT, MIB, 3)?, &stream)?;
    transfer.is_done()?;
    transfer.wait()?;
    let copy = || Storage::builder(&pool).stream(id).copy_of(&storage);
    // SAFETY: the copy is never read, and all the graph's memory is the pool's.
    unsafe { Graph::capture(&pool, &stream, copy)?.0.launch() }?;
    device.is_idle(id)?;
    device.synchronize(id)?;
    device.adopt_stream(&device.context().per_thread_stream())?;
    // A pool that is refused its first page goes on without, and reports it here.
    pool.stats().paging_refused.map_or(Ok(()), |why| Err(Error::Device(why)))
}

#[test]
fn an_unknown_code_from_any_call_is_an_error_with_its_number() -> Outcome {
    let calls = {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        driver.set_virtual_memory(1, false);
        everything()?;
        driver.calls()
    };
    assert!(calls.len() >= 45, "{calls:?}");
    for (call, &count) in &calls {
        let mut reported = false;
        for (nth, code) in (0..=count).zip(UNKNOWN.into_iter().cycle()) {
            let session = start();
            let driver = session.controls().ok_or("no controls")?;
            driver.set_virtual_memory(1, false);
            // What the driver refuses to take back stays.
            driver.allow_leaks();
            match nth {
                0 => driver.fail_always(call, code),
                _ => driver.fail_nth(call, nth, code),
            }
            if let Err(error) = everything() {
                assert!(error.to_string().contains(&format!("code {code}")), "{call}: {error}");
                reported = true;
            }
        }
        assert!(reported || QUIET.iter().any(|quiet| call.contains(quiet)), "{call}");
    }
    Ok(())
}

#[test]
fn an_unknown_capture_status_is_an_error_with_its_number() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let mut storage = filled(&Pool::builder(Cuda::open(0)?).build()?, Stream::DEFAULT, 4, 1)?;
    driver.report_capture_status(77);
    let refused = storage.fill(2u8);
    driver.clear_faults();
    assert!(matches!(&refused, Err(Error::Device(why)) if why.contains("77")), "{refused:?}");
    Ok(())
}
