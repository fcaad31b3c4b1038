//! Copies and fills, which wait for the device no more than CUDA says they do.

use crate::driver::{Driver, Handle};
use crate::memory::{FIRST_ADDRESS, READ, READ_WRITE, User, read_host};
use crate::queue::Place::{self, Known, Pageable};
use crate::queue::Work;
use crate::status::{Result, require};

fn host(driver: &Driver, address: u64) -> Result<Place> {
    require!(address < FIRST_ADDRESS, INVALID_VALUE, "{address:#x} is not a host address");
    Ok(either(driver, address))
}

fn either(driver: &Driver, address: u64) -> Place {
    let known = address == 0 || address >= FIRST_ADDRESS || driver.memory.is_pinned(address);
    if known { Known(address) } else { Pageable(address) }
}

/// With no stream, this is the synchronous form, on the legacy stream.
fn copy(driver: &mut Driver, to: Place, from: Place, size: u64, on: Option<Handle>) -> Result {
    copy_as(User::Copy, driver, (to, from), size, on)
}

/// `user` is given the stream's context.
fn copy_as(
    user: fn(Handle) -> User,
    driver: &mut Driver,
    (to, from): (Place, Place),
    size: u64,
    on: Option<Handle>,
) -> Result {
    driver.current()?;
    let stream = driver.stream(on.unwrap_or(0))?;
    let user = user(driver.streams[&stream].context);
    if on.is_none() {
        driver.forbid_implicit_capture(stream)?;
        driver.forbid_unsafe_call()?;
    }
    if size == 0 {
        return Ok(());
    }
    let mut involves_host = false;
    for (end, need) in [(to, READ_WRITE), (from, READ)] {
        if let Known(address) = end {
            driver.resolve(user, address, size, need)?;
        }
        involves_host |= matches!(end, Known(at) | Pageable(at) if at < FIRST_ADDRESS);
    }
    if let (Known(to), Known(from)) = (to, from) {
        driver.require_disjoint(user, to, from, size)?;
    }
    let capturing = driver.capture_of(stream).is_some();
    if let (Known(to @ FIRST_ADDRESS..), Pageable(from), false) = (to, from, capturing) {
        // The source is read before the call returns, but even the synchronous form may return
        // before the bytes reach the device.
        if on.is_none() {
            driver.submit(stream, Work::Nothing, None)?;
            driver.run_to(driver.tail(stream));
        }
        // SAFETY: the caller gave `size` readable bytes.
        let bytes = unsafe { read_host(from, size) };
        return driver.submit(stream, Work::Staged { to, bytes }, None);
    }
    driver.submit(stream, Work::Copy { to, from, size, user }, None)?;
    let pageable = matches!((to, from), (Pageable(_), _) | (_, Pageable(_)));
    if !capturing && (pageable || (on.is_none() && involves_host)) {
        driver.run_to(driver.tail(stream));
    }
    driver.device_of(driver.streams[&stream].context).map(drop)
}

fn peer(driver: &Driver, address: u64, context: Handle) -> Result<Place> {
    let device = driver.device_of(context)?;
    let span = driver.memory.span_at(address);
    let backing = span.and_then(|(_, span)| driver.memory.backings.get(&span.backing));
    let there = backing.is_none_or(|backing| backing.device == device);
    require!(there, INVALID_VALUE, "{address:#x} is not on device {device}, as its context is");
    Ok(Known(address))
}

fn fill(driver: &mut Driver, to: u64, pattern: &[u8], count: u64, stream: Handle) -> Result {
    driver.current()?;
    let (stream, width) = (driver.stream(stream)?, pattern.len() as u64);
    require!(to.is_multiple_of(width), INVALID_VALUE, "{to:#x} is not aligned to {width} bytes");
    let user = User::Copy(driver.streams[&stream].context);
    driver.resolve(user, to, count.saturating_mul(width), READ_WRITE)?;
    driver.submit(stream, Work::Fill { to, pattern: pattern.to_vec(), count }, None)
}

export! {
    fn cuMemcpy(driver, to: u64, from: u64, size: u64) {
        copy(driver, either(driver, to), either(driver, from), size, None)
    }

    fn cuMemcpyAsync(driver, to: u64, from: u64, size: u64, stream: Handle) {
        copy(driver, either(driver, to), either(driver, from), size, Some(stream))
    }

    fn cuMemcpyHtoD_v2(driver, to: u64, from: u64, size: u64) {
        copy(driver, Known(to), host(driver, from)?, size, None)
    }

    fn cuMemcpyHtoDAsync_v2(driver, to: u64, from: u64, size: u64, stream: Handle) {
        copy(driver, Known(to), host(driver, from)?, size, Some(stream))
    }

    fn cuMemcpyDtoH_v2(driver, to: u64, from: u64, size: u64) {
        copy(driver, host(driver, to)?, Known(from), size, None)
    }

    fn cuMemcpyDtoHAsync_v2(driver, to: u64, from: u64, size: u64, stream: Handle) {
        copy(driver, host(driver, to)?, Known(from), size, Some(stream))
    }

    fn cuMemcpyDtoD_v2(driver, to: u64, from: u64, size: u64) {
        copy(driver, Known(to), Known(from), size, None)
    }

    fn cuMemcpyDtoDAsync_v2(driver, to: u64, from: u64, size: u64, stream: Handle) {
        copy(driver, Known(to), Known(from), size, Some(stream))
    }

    fn cuMemcpyPeer(driver, to: u64, target: Handle, from: u64, source: Handle, size: u64) {
        let ends = (peer(driver, to, target)?, peer(driver, from, source)?);
        copy_as(|_| User::PeerCopy, driver, ends, size, None)
    }

    fn cuMemcpyPeerAsync(
        driver, to: u64, target: Handle, from: u64, source: Handle, size: u64, stream: Handle,
    ) {
        let ends = (peer(driver, to, target)?, peer(driver, from, source)?);
        copy_as(|_| User::PeerCopy, driver, ends, size, Some(stream))
    }

    fn cuMemsetD8_v2(driver, to: u64, value: u8, count: u64) {
        fill(driver, to, &[value], count, 0)
    }

    fn cuMemsetD8Async(driver, to: u64, value: u8, count: u64, stream: Handle) {
        fill(driver, to, &[value], count, stream)
    }

    fn cuMemsetD16_v2(driver, to: u64, value: u16, count: u64) {
        fill(driver, to, &value.to_le_bytes(), count, 0)
    }

    fn cuMemsetD16Async(driver, to: u64, value: u16, count: u64, stream: Handle) {
        fill(driver, to, &value.to_le_bytes(), count, stream)
    }

    fn cuMemsetD32_v2(driver, to: u64, value: u32, count: u64) {
        fill(driver, to, &value.to_le_bytes(), count, 0)
    }

    fn cuMemsetD32Async(driver, to: u64, value: u32, count: u64, stream: Handle) {
        fill(driver, to, &value.to_le_bytes(), count, stream)
    }
}
