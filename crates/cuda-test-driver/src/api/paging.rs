//! Virtual memory: address ranges, physical handles, mappings and access rights.

use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};

use super::{Out, ordinal, present};
use crate::driver::{Driver, Handle, unknown};
use crate::memory::{Abilities, GRANULARITY, Kind, READ, READ_WRITE, Span};
use crate::status::{self, Result, refusal, require};

const HOST_PAGE: u64 = 4096;
const FILE_DESCRIPTOR: u32 = 1;

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: u32,
    id: i32,
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    _win32_metadata: u64,
    _compression: u8,
    rdma: u8,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: u32,
}

impl Location {
    fn device(&self, driver: &Driver) -> Result<usize> {
        require!(self.kind == 1, INVALID_VALUE, "the location must be a device");
        let device = ordinal(self.id)?;
        driver.healthy(device)?;
        let supported = driver.devices[device].virtual_memory;
        if supported { Ok(device) } else { Err(refusal(status::NOT_SUPPORTED)) }
    }
}

impl Properties {
    fn device(&self, driver: &Driver) -> Result<usize> {
        require!(self.kind == 1, INVALID_VALUE, "the allocation type must be PINNED");
        self.location.device(driver)
    }
}

fn require_multiple(what: &str, value: u64, unit: u64) -> Result {
    let valid = value > 0 && value.is_multiple_of(unit);
    require!(valid, INVALID_VALUE, "the {what}, {value}, is not a positive multiple of {unit}");
    Ok(())
}

/// The backing and size of a handle that the program still holds.
fn held(driver: &Driver, handle: Handle) -> Result<(Handle, u64)> {
    let id = *driver.memory.handles.get(&handle).ok_or_else(|| unknown("memory handle", handle))?;
    let backing = &driver.memory.backings[&id];
    driver.healthy(backing.device).map(|()| (id, backing.size))
}

fn is_unmapped(driver: &Driver, start: u64, size: u64) -> bool {
    let last = driver.memory.spans.range(..start + size).next_back();
    last.is_none_or(|(at, span)| at + span.size <= start)
}

export! {
    fn cuMemGetAllocationGranularity(
        driver, out: Out<u64>, properties: Option<&Properties>, option: u32,
    ) {
        require!(option < 2, INVALID_VALUE, "{option} is not a granularity option");
        present(properties)?.device(driver).and_then(|_| out.set(GRANULARITY))
    }

    fn cuMemAddressReserve(
        driver, out: Out<u64>, size: u64, alignment: u64, hint: u64, flags: u64,
    ) {
        driver.forbid_unsafe_call()?;
        require_multiple("size", size, HOST_PAGE)?;
        require!(hint.is_multiple_of(HOST_PAGE), INVALID_VALUE, "the hint is not a page's start");
        require!(alignment.count_ones() <= 1, INVALID_VALUE, "the alignment is not a power of two");
        require!(flags == 0, INVALID_VALUE, "the flags must be zero");
        let start = driver.memory.take_addresses(size, alignment.max(GRANULARITY))?;
        driver.memory.ranges.insert(start, size);
        out.set(start)
    }

    fn cuMemAddressFree(driver, start: u64, size: u64) {
        driver.forbid_unsafe_call()?;
        let whole = driver.memory.ranges.get(&start) == Some(&size);
        require!(whole, INVALID_VALUE, "{size} bytes at {start:#x} are not one whole range");
        // A lost device's mappings cannot be removed, so trying the range anyway is no fault.
        for (_, span) in driver.memory.spans.range(start..start + size) {
            driver.healthy(driver.memory.backings[&span.backing].device)?;
        }
        require!(is_unmapped(driver, start, size), INVALID_VALUE, "the range still has mappings");
        driver.memory.ranges.remove(&start);
        Ok(())
    }

    fn cuMemCreate(
        driver, out: Out<Handle>, size: u64, properties: Option<&Properties>, flags: u64,
    ) {
        driver.forbid_unsafe_call()?;
        let device = present(properties)?.device(driver)?;
        require_multiple("size", size, GRANULARITY)?;
        require!(flags == 0, INVALID_VALUE, "the flags must be zero");
        let (&Properties { handle_types, rdma, .. }, allowed) =
            (present(properties)?, driver.devices[device].abilities);
        if handle_types > u32::from(allowed.export) {
            return Err(refusal(status::NOT_SUPPORTED));
        } else if rdma > allowed.rdma.into() {
            return Err(refusal(status::INVALID_DEVICE));
        }
        let abilities = Abilities { export: handle_types == FILE_DESCRIPTOR, rdma: rdma == 1 };
        out.set(driver.create_handle(device, size, abilities)?)
    }

    fn cuMemExportToShareableHandle(driver, out: Out<i32>, handle: Handle, kind: u32, flags: u64) {
        driver.forbid_unsafe_call()?;
        let valid = kind == FILE_DESCRIPTOR && flags == 0;
        require!(valid, INVALID_VALUE, "the type must be a file descriptor, and the flags zero");
        let (backing, _) = held(driver, handle)?;
        out.set(driver.export(backing)?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(driver, out: Out<Handle>, descriptor: usize, kind: u32) {
        driver.forbid_unsafe_call()?;
        let valid = kind == FILE_DESCRIPTOR && descriptor <= i32::MAX as usize;
        require!(valid, INVALID_VALUE, "it takes a file descriptor itself, not a pointer to one");
        // SAFETY: it is only duplicated, which fails if it is not open.
        let copy = unsafe { BorrowedFd::borrow_raw(descriptor as i32) }.try_clone_to_owned();
        let copy = copy.map_err(|_| refusal(status::OPERATING_SYSTEM))?;
        out.set(driver.import(&File::from(copy))?)
    }

    fn cuMemRelease(driver, handle: Handle) {
        driver.forbid_unsafe_call()?;
        held(driver, handle)?;
        driver.release_handle(handle);
        Ok(())
    }

    fn cuMemMap(driver, start: u64, size: u64, offset: u64, handle: Handle, flags: u64) {
        driver.forbid_unsafe_call()?;
        let (backing, whole) = held(driver, handle)?;
        require!(offset == 0 && flags == 0, INVALID_VALUE, "the offset and flags must be zero");
        require_multiple("address", start, GRANULARITY)?;
        require_multiple("size", size, GRANULARITY)?;
        require!(size == whole, INVALID_VALUE, "{size} bytes are not the whole handle of {whole}");
        let range = driver.memory.ranges.range(..=start).next_back();
        let reserved = range.is_some_and(|(at, length)| start.saturating_add(size) <= at + length);
        require!(reserved, INVALID_VALUE, "{size} bytes at {start:#x} are not in a reserved range");
        require!(is_unmapped(driver, start, size), INVALID_VALUE, "{start:#x} is already mapped");
        driver.insert_span(start, Span::new(Kind::Mapped, size, None, backing));
        Ok(())
    }

    fn cuMemUnmap(driver, start: u64, size: u64) {
        driver.forbid_unsafe_call()?;
        let mappings = driver.memory.whole_mappings(start, size)?;
        driver.healthy(driver.memory.backings[&driver.memory.spans[&start].backing].device)?;
        driver.require_idle(start, size)?;
        mappings.into_iter().for_each(|mapping| driver.remove_span(mapping));
        Ok(())
    }

    fn cuMemSetAccess(driver, start: u64, size: u64, rights: *const Access, count: usize) {
        driver.forbid_unsafe_call()?;
        require!(!rights.is_null() && count > 0, INVALID_VALUE, "no rights were given");
        let mappings = driver.memory.whole_mappings(start, size)?;
        // SAFETY: the caller gave `count` descriptions.
        for Access { location, flags } in unsafe { std::slice::from_raw_parts(rights, count) } {
            require!([0, READ, READ_WRITE].contains(flags), INVALID_VALUE, "unknown access flags");
            let device = location.device(driver)?;
            for &mapping in &mappings {
                driver.memory.spans.entry(mapping).and_modify(|span| span.access[device] = *flags);
            }
        }
        Ok(())
    }
}
