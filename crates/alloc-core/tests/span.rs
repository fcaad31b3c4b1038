//! Spans order the streams that share a block, and check their bounds.

use std::sync::{Arc, Mutex};

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{
    Allocator, Backend, Direct, Error, NullDevice, Request, Result, SpanMut, Stream,
};

const OWN: Stream = Stream::DEFAULT;

/// Runs `test` with a span, two more streams, and a way to learn which were waited for since.
fn with_span(
    test: impl FnOnce(SpanMut<'_>, [Stream; 2], &dyn Fn() -> Vec<Stream>) -> Result<()>,
) -> Result<()> {
    let waits = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&waits);
    let watch = move |call| {
        if let Call::Wait(fence) = call {
            log.lock().expect("no panic").push(fence.stream());
        }
        Ok(())
    };
    let device = NullDevice::builder().manual_fences().on_call(watch).build()?;
    let direct = Direct::new(&device);
    let block = direct.allocate(&Request::new(8))?;
    let waited = || {
        let mut streams = std::mem::take(&mut *waits.lock().expect("no panic"));
        streams.sort();
        streams
    };
    // SAFETY: the block is ours alone, and null memory reads as zeros.
    let span = unsafe { SpanMut::new(&*direct, &block) };
    test(span, [device.create_stream()?, device.create_stream()?], &waited)?;
    Ok(direct.deallocate(block)?)
}

#[test]
fn work_on_the_own_stream_waits_for_nothing() -> Result<()> {
    with_span(|mut span, _, waited| {
        span.fill(1)?;
        span.read_on(OWN)?;
        span.write_on(OWN)?;
        assert_eq!(waited(), []);
        Ok(())
    })
}

#[test]
fn a_reader_follows_each_write_once() -> Result<()> {
    with_span(|mut span, [a, b], waited| {
        for stream in [a, a, b] {
            span.read_on(stream)?;
        }
        assert_eq!(waited(), [OWN, OWN]);
        span.write_on(b)?;
        assert_eq!(waited(), [OWN, a]);
        span.write_on(b)?;
        span.read_on(a)?;
        assert_eq!(waited(), [b]);
        Ok(())
    })
}

#[test]
fn a_read_to_the_host_follows_every_stream() -> Result<()> {
    with_span(|mut span, [a, _], waited| {
        span.write_on(a)?;
        waited();
        span.read(&mut [0; 8])?;
        assert_eq!(waited(), [OWN, a]);
        Ok(())
    })
}

#[test]
fn bad_bounds_and_lengths_are_errors() -> Result<()> {
    with_span(|mut span, _, _| {
        for (start, len) in [(0, 9), (9, 0), (1, u64::MAX)] {
            assert!(matches!(span.reborrow().slice(start, len), Err(Error::OutOfBounds { .. })));
        }
        assert!(matches!(span.write(&[0; 7]), Err(Error::Invalid(_))));
        assert!(matches!(span.reborrow().into_host_slice(), Err(Error::Unsupported(_))));
        assert!(matches!(span.split_at(9), Err(Error::OutOfBounds { .. })));
        Ok(())
    })
}

#[test]
fn readers_and_writers_follow_the_writers_of_both_halves() -> Result<()> {
    for write in [false, true] {
        with_span(|mut span, [a, b], waited| {
            let (mut head, mut tail) = span.reborrow_mut().split_at(4)?;
            head.write_on(a)?;
            tail.write_on(b)?;
            waited();
            // The head's work may be queued only now, so `b` does not follow it yet.
            let mut again = || if write { span.write_on(b) } else { span.read_on(b) };
            again()?;
            assert_eq!(waited(), [OWN, a]);
            again()?;
            assert_eq!(waited(), []);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn reading_one_half_does_not_count_as_following_the_writer_of_the_other() -> Result<()> {
    with_span(|mut span, [a, _], waited| {
        let (mut head, tail) = span.reborrow_mut().split_at(4)?;
        head.write_on(OWN)?;
        tail.read_on(a)?;
        waited();
        span.read_on(a)?;
        assert_eq!(waited(), [OWN]);
        Ok(())
    })
}

#[test]
fn an_empty_half_does_not_displace_the_writer() -> Result<()> {
    with_span(|mut span, [a, b], waited| {
        let (mut empty, mut all) = span.reborrow_mut().split_at(0)?;
        all.write_on(a)?;
        empty.write_on(b)?;
        empty.read_on(b)?;
        waited();
        span.read_on(b)?;
        assert_eq!(waited(), [a]);
        Ok(())
    })
}
