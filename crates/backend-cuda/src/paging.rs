//! Virtual memory: each method of [`Paging`] is one of the driver's calls.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Handle, Location, Paging, Pausing, Region, Result};

use crate::Pinned;
use crate::context::Entered;
use crate::device::{ALIGNMENT, MAX_REGION, Memory, address};
use crate::driver::{Driver, NOT_READY, call, check_room, code};
use crate::mappings::{Changes, Mappings};
use crate::streams::Streams;

// The driver's structures are spelt out here: their layout is fixed, while cudarc's fields for
// them change with the CUDA version that it is built for.

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Place {
    kind: u32,
    id: i32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct Properties {
    kind: u32,
    handle_types: u32,
    place: Place,
    win32_metadata: *mut c_void,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    place: Place,
    flags: u32,
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemAllocationProp>());
const _: () = assert!(size_of::<Access>() == size_of::<sys::CUmemAccessDesc>());

const VIRTUAL_MEMORY_SUPPORTED: u32 = 102;
const GRANULARITY_MINIMUM: u32 = 0;
const LOCATION_TYPE_DEVICE: u32 = 1;
const ALLOCATION_TYPE_PINNED: u32 = 1;
const PROT_READWRITE: u32 = 3;

#[derive(Debug)]
pub(crate) struct Pages {
    pub(crate) streams: Arc<Streams>,
    pub(crate) pinned: Arc<Pinned>,
    size: u64,
    /// Held across the driver's calls, so that a new peer misses no mapping and meets no stale one.
    mappings: Mutex<Mappings>,
    changes: Arc<Changes>,
}

impl Pages {
    /// The device's virtual memory, if it has any.
    pub(crate) fn probe(
        streams: &Arc<Streams>,
        pinned: &Arc<Pinned>,
        changes: &Arc<Changes>,
        _: &Entered,
    ) -> Result<Option<Self>> {
        let (mut supported, device) = (0, streams.context.native().cu_device());
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut supported, VIRTUAL_MEMORY_SUPPORTED, device)) }?;
        if supported == 0 || Driver::load()?.missing_paging_call().is_some() {
            return Ok(None);
        }
        let (streams, pinned, changes) = (streams.clone(), pinned.clone(), changes.clone());
        let mut pages = Self { streams, pinned, size: 0, mappings: Mutex::default(), changes };
        let (mut size, properties) = (0, pages.properties());
        let least = GRANULARITY_MINIMUM;
        // SAFETY: both pointers are to locals.
        match unsafe { call!(cuMemGetAllocationGranularity(&mut size, &properties, least)) } {
            // Some virtual GPUs claim the ability and then refuse it.
            Err(Error::Device(_)) => return Ok(None),
            other => other?,
        }
        pages.size = size as u64;
        Ok((size.is_power_of_two() && pages.size >= ALIGNMENT).then_some(pages))
    }

    /// Opens every mapping, present and future, to `peer`.
    pub(crate) fn open_to(&self, peer: i32) -> Result<()> {
        let (_entered, mut mappings) = (self.streams.context.enter()?, lock(&self.mappings));
        if !mappings.peers.contains(&peer) {
            // SAFETY: each is one whole mapping, and stays while we hold the lock.
            mappings.all().try_for_each(|(start, len)| unsafe { grant(start, len, [peer]) })?;
            mappings.peers.push(peer);
        }
        Ok(())
    }

    fn place(&self) -> Place {
        Place { kind: LOCATION_TYPE_DEVICE, id: self.streams.context.native().cu_device() }
    }

    fn properties(&self) -> Properties {
        Properties {
            kind: ALLOCATION_TYPE_PINNED,
            handle_types: 0,
            place: self.place(),
            win32_metadata: ptr::null_mut(),
            flags: [0; 8],
        }
    }
}

// SAFETY: handles and mappings are the driver's own, which has the same rules.
unsafe impl Paging for Pages {
    fn page_size(&self) -> u64 {
        self.size
    }

    fn pausing(&self) -> Option<&dyn Pausing> {
        Some(self)
    }

    fn reserve(&self, size: u64) -> Result<Region> {
        if size > MAX_REGION {
            return Err(Error::DeviceFull(size));
        }
        let _entered = self.streams.context.enter()?;
        let (mut start, align) = (0, self.size as usize);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAddressReserve(&mut start, size as usize, align, 0, 0), room: size) }?;
        let memory = Memory { streams: Arc::clone(&self.streams), allocation: None };
        Ok(Region::new(size, memory).with_address(start))
    }

    fn create(&self, size: u64) -> Result<Handle> {
        if size > MAX_REGION {
            return Err(Error::DeviceFull(size));
        }
        let entered = self.streams.context.enter()?;
        self.streams.sweep(&entered);
        let (mut id, properties) = (0, self.properties());
        // SAFETY: both pointers are to locals.
        let code = unsafe { code!(cuMemCreate(&mut id, size as usize, &properties, 0)) };
        check_pages("cuMemCreate", size, code).map(|()| Handle::new(id, size))
    }

    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        let (start, _entered) = (address(at)?, self.streams.context.enter()?);
        let mut mappings = lock(&self.mappings);
        // SAFETY: the caller vouches for the addresses and the handle.
        let code = unsafe { code!(cuMemMap(start, handle.size as usize, 0, handle.id, 0)) };
        check_pages("cuMemMap", handle.size, code)?;
        mappings.add(start, handle, &self.changes);
        Ok(())
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        let (start, _entered) = (address(at)?, self.streams.context.enter()?);
        let mappings = lock(&self.mappings);
        let devices = std::iter::once(self.place().id).chain(mappings.peers.iter().copied());
        // SAFETY: the caller says that all of it is mapped.
        unsafe { grant(start, len, devices) }
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        let (start, _entered) = (address(at)?, self.streams.context.enter()?);
        let mut mappings = lock(&self.mappings);
        // SAFETY: the caller says that this is one whole mapping, and idle.
        unsafe { call!(cuMemUnmap(start, len as usize), room: len) }?;
        mappings.remove(start, &self.changes);
        Ok(())
    }

    unsafe fn destroy(&self, handle: Handle) {
        let Ok(_entered) = self.streams.context.enter() else { return };
        // SAFETY: the caller says that the handle is alive, and is not used again.
        let _ = unsafe { call!(cuMemRelease(handle.id)) };
    }
}

/// Lets `devices` read and write these bytes.
///
/// # Safety
/// They are whole mappings.
unsafe fn grant(start: u64, len: u64, devices: impl IntoIterator<Item = i32>) -> Result<()> {
    let access =
        |id| Access { place: Place { kind: LOCATION_TYPE_DEVICE, id }, flags: PROT_READWRITE };
    let all: Vec<_> = devices.into_iter().map(access).collect();
    // SAFETY: the caller vouches for the bytes, and the count is that of the descriptions.
    let code = unsafe { code!(cuMemSetAccess(start, len as usize, all.as_ptr(), all.len())) };
    check_pages("cuMemSetAccess", len, code)
}

/// As [`check_room`], for a call that takes pages or page tables. Under WSL2, a full device
/// answers these with "not ready".
fn check_pages(call: &str, size: u64, code: u32) -> Result<()> {
    if code == NOT_READY { Err(Error::DeviceFull(size)) } else { check_room(call, size, code) }
}
