//! Plain, stream-ordered and pinned allocations.

use super::{Out, ordinal, present};
use crate::driver::{DEVICES, Driver, Handle, unknown};
use crate::memory::{FIRST_ADDRESS, Kind, Span};
use crate::queue::Work;
use crate::status::{self, Result, require, violation};

/// Device 0's default pool. The other devices' follow.
const FIRST_POOL: Handle = 0x100;
const RELEASE_THRESHOLD: u32 = 4;
const DEVICE_KINDS: &[Kind] = &[Kind::Plain, Kind::Ordered, Kind::Graph];

fn allocation(driver: &mut Driver, address: u64, kinds: &[Kind]) -> Result<Span> {
    let span = driver.memory.spans.get(&address).filter(|s| kinds.contains(&s.kind) && !s.freed);
    let span = *span.ok_or_else(|| {
        let rule = format!("{address:#x} is not the start of a live allocation of this kind");
        violation(status::INVALID_VALUE, rule)
    })?;
    driver.owned_by(span.context.unwrap_or_default())?;
    Ok(span)
}

fn free(driver: &mut Driver, address: u64, kinds: &[Kind]) -> Result {
    driver.current()?;
    driver.forbid_unsafe_call()?;
    if address != 0 {
        let span = allocation(driver, address, kinds)?;
        driver.require_idle(address, span.size)?;
        driver.remove_span(address);
    }
    Ok(())
}

fn pin(driver: &mut Driver, out: Out<u64>, size: u64) -> Result {
    let context = driver.current()?;
    driver.forbid_unsafe_call()?;
    out.set(driver.allocate_pinned(context, size)?)
}

fn pool_device(pool: Handle) -> Result<usize> {
    let device = pool.wrapping_sub(FIRST_POOL) as usize;
    if device < DEVICES { Ok(device) } else { Err(unknown("memory pool", pool)) }
}

fn threshold(driver: &mut Driver, pool: Handle, attribute: u32) -> Result<&mut u64> {
    let known = attribute == RELEASE_THRESHOLD;
    require!(known, NOT_SUPPORTED, "the test driver's pools have only a release threshold");
    Ok(&mut driver.devices[pool_device(pool)?].release_threshold)
}

export! {
    fn cuMemGetInfo_v2(driver, free: Out<u64>, total: Out<u64>) {
        let context = driver.current()?;
        // `cuda.h` does not list the unsafe calls, so this is taken for one.
        driver.forbid_unsafe_call()?;
        let device = &driver.devices[driver.device_of(context)?];
        free.set(device.free()).and(total.set(device.capacity))
    }

    fn cuMemAlloc_v2(driver, out: Out<u64>, size: u64) {
        let context = driver.current()?;
        driver.forbid_unsafe_call()?;
        require!(size > 0, INVALID_VALUE, "the size is zero");
        out.set(driver.allocate(context, Kind::Plain, size)?)
    }

    fn cuMemFree_v2(driver, address: u64) {
        free(driver, address, DEVICE_KINDS)
    }

    fn cuMemHostAlloc(driver, out: Out<u64>, size: u64, flags: u32) {
        require!(flags < 8, INVALID_VALUE, "{flags:#x} has unknown flags");
        pin(driver, out, size)
    }

    fn cuMemAllocHost_v2(driver, out: Out<u64>, size: u64) {
        pin(driver, out, size)
    }

    fn cuMemFreeHost(driver, address: u64) {
        free(driver, address, &[Kind::Pinned])
    }

    fn cuMemHostRegister_v2(driver, address: u64, size: u64, flags: u32) {
        let context = driver.current()?;
        driver.forbid_unsafe_call()?;
        require!(flags < 16, INVALID_VALUE, "{flags:#x} has unknown flags");
        let end = address.saturating_add(size);
        let valid = address != 0 && size > 0 && end < FIRST_ADDRESS;
        require!(valid, INVALID_VALUE, "{size} bytes at {address:#x} are not host memory");
        let last = driver.memory.spans.range(..end).next_back();
        let apart = last.is_none_or(|(start, span)| start + span.size <= address);
        require!(apart, HOST_MEMORY_ALREADY_REGISTERED, "some of the bytes are pinned already");
        driver.insert_span(address, Span::new(Kind::Registered, size, Some(context), 0));
        Ok(())
    }

    fn cuMemHostUnregister(driver, address: u64) {
        free(driver, address, &[Kind::Registered])
    }

    fn cuMemHostGetDevicePointer_v2(driver, out: Out<u64>, address: u64, flags: u32) {
        driver.current()?;
        let valid = flags == 0 && driver.memory.is_pinned(address);
        require!(valid, INVALID_VALUE, "{address:#x} must be pinned, and the flags zero");
        out.set(address)
    }

    fn cuMemAllocAsync(driver, out: Out<u64>, size: u64, stream: Handle) {
        let stream = driver.stream(stream)?;
        driver.forbid_implicit_capture(stream)?;
        if size == 0 {
            return out.set(0);
        }
        let context = driver.streams[&stream].context;
        let kind = if driver.capture_of(stream).is_some() { Kind::Graph } else { Kind::Ordered };
        if kind == Kind::Ordered && size > driver.devices[driver.device_of(context)?].free() {
            // What the stream has freed is its to reuse.
            driver.run_to(driver.tail(stream));
        }
        out.set(driver.allocate(context, kind, size)?)
    }

    fn cuMemFreeAsync(driver, address: u64, stream: Handle) {
        let stream = driver.stream(stream)?;
        if address == 0 {
            return Ok(());
        }
        let span = allocation(driver, address, DEVICE_KINDS)?;
        match driver.capture_of(stream) {
            None => driver.submit(stream, Work::Free(address), None)?,
            // Every launch needs it, so it stays until its context goes.
            Some(_) if span.kind == Kind::Graph => {}
            capture => {
                let rule = "a capture may free only what a graph allocated";
                driver.spoil(capture, status::INVALID_VALUE, rule)?;
            }
        }
        driver.memory.spans.insert(address, Span { freed: true, ..span });
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(_, out: Out<Handle>, device: i32) {
        out.set(FIRST_POOL + ordinal(device)? as u64)
    }

    fn cuDeviceGetMemPool(_, out: Out<Handle>, device: i32) {
        out.set(FIRST_POOL + ordinal(device)? as u64)
    }

    fn cuMemPoolSetAttribute(driver, pool: Handle, attribute: u32, value: Option<&u64>) {
        *threshold(driver, pool, attribute)? = *present(value)?;
        Ok(())
    }

    fn cuMemPoolGetAttribute(driver, pool: Handle, attribute: u32, out: Out<u64>) {
        out.set(*threshold(driver, pool, attribute)?)
    }

    // These pools cache nothing.
    fn cuMemPoolTrimTo(_, pool: Handle, _keep: u64) {
        pool_device(pool).map(drop)
    }
}
