use std::sync::{Arc, OnceLock};

use super::Destination::{Cache, Device};
use super::*;
use crate::NullDevice;
use crate::null::Call;

fn on(item: u8, streams: &[u64], destination: Destination) -> Free<u8> {
    let streams = streams.iter().copied().map(Stream::new).collect();
    Free { streams, ..Free::new(item, 100, destination) }
}

fn pending_and_held(deferred: &Deferred<u8>) -> (u64, u64) {
    let mut stats = Stats::default();
    deferred.report(&mut stats);
    (stats.pending, stats.held)
}

#[test]
fn a_free_comes_out_once_all_its_streams_have_passed() -> Result<()> {
    let (device, deferred) = (NullDevice::builder().manual_fences().build()?, Deferred::default());
    deferred.push(on(7, &[1, 2], Cache));
    deferred.fence(&*device)?;
    for (stream, expected) in [(2, None), (1, Some(7))] {
        assert_eq!(pending_and_held(&deferred), (100, 0));
        device.finish(Stream::new(stream));
        deferred.poll(&*device)?;
        assert_eq!(deferred.pop(Cache), expected);
    }
    assert_eq!((pending_and_held(&deferred), device.counts().waits), ((0, 0), 0));
    Ok(())
}

#[test]
fn a_fence_does_not_cover_a_free_that_came_while_it_was_recorded() -> Result<()> {
    let (deferred, once) = (Arc::new(Deferred::default()), OnceLock::new());
    let inner = deferred.clone();
    let device = NullDevice::builder().manual_fences().on_call(move |call| {
        if matches!(call, Call::Record(_)) && once.set(()).is_ok() {
            inner.push(on(2, &[1], Cache));
        }
        Ok(())
    });
    let device = device.build()?;
    deferred.push(on(1, &[1], Cache));
    deferred.fence(&*device)?;
    device.finish_all();
    deferred.poll(&*device)?;
    assert_eq!([deferred.pop(Cache), deferred.pop(Cache)], [Some(1), None]);
    Ok(())
}

#[test]
fn a_freeze_keeps_memory_from_the_device_and_bars_waits() -> Result<()> {
    let (device, deferred) = (NullDevice::builder().manual_fences().build()?, Deferred::default());
    deferred.set_frozen(true);
    deferred.push(on(1, &[], Device));
    deferred.push(on(2, &[1], Cache));
    assert!(!deferred.wait_for_bytes(&*device, 100)?);
    assert_eq!((deferred.pop(Device), pending_and_held(&deferred)), (None, (100, 100)));
    deferred.set_frozen(false);
    assert_eq!(deferred.pop(Device), Some(1));
    Ok(())
}

#[test]
fn a_captured_free_waits_for_its_capture_and_then_for_the_launches() -> Result<()> {
    let (device, deferred) = (NullDevice::builder().manual_fences().build()?, Deferred::default());
    let capture = deferred.begin_capture(Stream::DEFAULT)?;
    assert!(deferred.begin_capture(Stream::DEFAULT).is_err());
    deferred.push(Free { captures: vec![capture], ..on(1, &[], Cache) });
    assert_eq!(deferred.end_capture(capture), Some(Stream::DEFAULT));
    assert_eq!(pending_and_held(&deferred), (0, 100));
    deferred.release_capture(capture, &[Stream::new(3)], &*device);
    // This block outlived the capture.
    deferred.push(Free { captures: vec![capture], ..on(2, &[], Cache) });
    deferred.poll(&*device)?;
    assert_eq!(deferred.pop(Cache), None);
    deferred.wait_for_streams(&*device, |stream| stream == Stream::new(3))?;
    assert_eq!([deferred.pop(Cache), deferred.pop(Cache)], [Some(1), Some(2)]);
    Ok(())
}
