//! Streams and events.

use std::time::Instant;

use super::Out;
use crate::driver::{Driver, Handle};
use crate::queue::{Event, Mark, Recorded, Stream, Work};
use crate::status::{self, Result, refusal, require, violation};

const DISABLE_TIMING: u32 = 2;

fn create_stream(driver: &mut Driver, out: Out<Handle>, flags: u32) -> Result {
    require!(flags < 2, INVALID_VALUE, "{flags:#x} has unknown flags");
    let context = driver.current()?;
    out.set(driver.add_stream(Stream::new(context, flags == 0)))
}

/// Waits for, or asks after, work of this context.
fn settle(driver: &mut Driver, context: Handle, mark: Mark, wait: bool) -> Result {
    if wait {
        driver.run_to(mark);
    }
    driver.poll(mark)?;
    driver.device_of(context).map(drop)
}

fn settle_stream(driver: &mut Driver, stream: Handle, wait: bool) -> Result {
    let stream = driver.stream(stream)?;
    driver.forbid_capturing(stream)?;
    driver.forbid_unsafe_call()?;
    let context = driver.streams[&stream].context;
    if driver.is_legacy(stream) {
        for mark in driver.implicit_waits(stream) {
            settle(driver, context, mark, wait)?;
        }
    }
    settle(driver, context, driver.tail(stream), wait)
}

fn settle_event(driver: &mut Driver, event: Handle, wait: bool) -> Result {
    let Event { context, recorded, .. } = driver.event(event)?;
    driver.owned_by(context)?;
    if let Recorded::Captured(capture, _) = recorded {
        let rule = "the event was last recorded in a capture";
        return driver.spoil([capture], status::CAPTURED_EVENT, rule);
    }
    driver.forbid_unsafe_call()?;
    let Recorded::At(mark, _) = recorded else { return Ok(()) };
    settle(driver, context, mark, wait)
}

fn recorded_at(driver: &Driver, event: Handle) -> Result<Instant> {
    match driver.event(event)? {
        Event { timed: true, recorded: Recorded::At(mark, time), .. } => {
            if driver.reached(mark) {
                Ok(time)
            } else {
                Err(refusal(status::NOT_READY))
            }
        }
        _ => Err(violation(status::INVALID_HANDLE, "the event has no timing, or no record")),
    }
}

export! {
    fn cuStreamCreate(driver, out: Out<Handle>, flags: u32) {
        create_stream(driver, out, flags)
    }

    fn cuStreamCreateWithPriority(driver, out: Out<Handle>, flags: u32, _priority: i32) {
        create_stream(driver, out, flags)
    }

    fn cuStreamDestroy_v2(driver, handle: Handle) {
        require!(handle > 2, INVALID_HANDLE, "a default stream cannot be destroyed");
        let stream = driver.stream_even_if_detached(handle)?;
        driver.forbid_capturing(stream)?;
        driver.spare_streams.iter_mut().for_each(|spare| spare.push(handle));
        driver.streams.entry(stream).and_modify(|stream| stream.destroyed = true);
        driver.forget_if_done(stream);
        Ok(())
    }

    fn cuStreamGetCtx(driver, stream: Handle, out: Out<Handle>) {
        let stream = driver.stream(stream)?;
        out.set(driver.streams[&stream].green.unwrap_or(driver.streams[&stream].context))
    }

    fn cuStreamGetCtx_v2(driver, stream: Handle, context: Out<Handle>, green: Out<Handle>) {
        let stream = driver.stream(stream)?;
        let stream = &driver.streams[&stream];
        context.set(stream.context).and(green.set(stream.green.unwrap_or(0)))
    }

    fn cuStreamGetFlags(driver, stream: Handle, out: Out<u32>) {
        let stream = driver.stream(stream)?;
        out.set((!driver.streams[&stream].blocking && !driver.is_legacy(stream)).into())
    }

    fn cuStreamGetId(driver, stream: Handle, out: Out<u64>) {
        let stream = driver.stream(stream)?;
        driver.forbid_capturing(stream)?;
        out.set(stream)
    }

    fn cuStreamQuery(driver, stream: Handle) {
        settle_stream(driver, stream, false)
    }

    fn cuStreamSynchronize(driver, stream: Handle) {
        settle_stream(driver, stream, true)
    }

    fn cuStreamWaitEvent(driver, stream: Handle, event: Handle, flags: u32) {
        require!(flags == 0, NOT_SUPPORTED, "the test driver has no external event nodes");
        let stream = driver.stream(stream)?;
        driver.wait_event(stream, driver.event(event)?.recorded)
    }

    fn cuEventCreate(driver, out: Out<Handle>, flags: u32) {
        require!(flags < 8, INVALID_VALUE, "{flags:#x} has unknown flags");
        let (context, handle) = (driver.current()?, driver.new_handle());
        let timed = flags & DISABLE_TIMING == 0;
        driver.events.insert(handle, Event { context, timed, recorded: Recorded::Never });
        out.set(handle)
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        driver.owned_by(driver.event(event)?.context)?;
        driver.events.remove(&event);
        Ok(())
    }

    fn cuEventRecord(driver, event: Handle, stream: Handle) {
        let stream = driver.stream(stream)?;
        let same = driver.event(event)?.context == driver.streams[&stream].context;
        require!(same, INVALID_HANDLE, "the event and the stream are of different contexts");
        driver.submit(stream, Work::Nothing, None)?;
        let recorded = match driver.streams[&stream].capture.clone() {
            Some((capture, clock)) => Recorded::Captured(capture, clock),
            None => Recorded::At(driver.tail(stream), Instant::now()),
        };
        driver.events.entry(event).and_modify(|event| event.recorded = recorded);
        Ok(())
    }

    fn cuEventQuery(driver, event: Handle) {
        settle_event(driver, event, false)
    }

    fn cuEventSynchronize(driver, event: Handle) {
        settle_event(driver, event, true)
    }

    // The time between the two calls that recorded them: there is no device to time.
    fn cuEventElapsedTime_v2(driver, out: Out<f32>, start: Handle, end: Handle) {
        out.set((recorded_at(driver, end)? - recorded_at(driver, start)?).as_secs_f32() * 1e3)
    }
}
