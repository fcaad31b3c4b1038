//! Virtual memory. Each page has a handle of its own, since a mapping cannot be partly unmapped.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUmemGenericAllocationHandle as Handle};
use millpond_alloc_core::{Error, Location, Paging, Region, Result};

use crate::context::Entered;
use crate::device::{ALIGNMENT, MAX_REGION, Memory, address};
use crate::driver::{Driver, call};
use crate::held;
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
    streams: Arc<Streams>,
    size: u64,
    /// The handle behind each committed page, by its address.
    handles: Mutex<BTreeMap<u64, Handle>>,
}

impl Pages {
    /// The device's virtual memory, if it has any.
    pub(crate) fn probe(streams: &Arc<Streams>, _: &Entered) -> Result<Option<Self>> {
        let (mut supported, device) = (0, streams.context.native().cu_device());
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut supported, VIRTUAL_MEMORY_SUPPORTED, device)) }?;
        if supported == 0 || Driver::load()?.missing_paging_call().is_some() {
            return Ok(None);
        }
        let mut pages = Self { streams: Arc::clone(streams), size: 0, handles: Mutex::default() };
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

    fn addresses(&self, start: u64) -> impl Iterator<Item = u64> {
        (start..).step_by(self.size as usize)
    }

    /// The handles behind a run of committed pages.
    fn committed(&self, start: u64, len: u64) -> Result<Vec<Handle>> {
        let handles = held(self.handles.lock());
        let run: Vec<_> = handles.range(start..start + len).map(|(_, &handle)| handle).collect();
        if run.len() as u64 * self.size == len {
            return Ok(run);
        }
        Err(Error::Invalid(format!("the {len} bytes at {start:#x} are not all committed")))
    }

    fn forget(&self, start: u64, len: u64) -> Vec<(u64, Handle)> {
        held(self.handles.lock()).extract_if(start..start + len, |_, _| true).collect()
    }

    /// Maps a run of pages and opens it to the device, or does neither.
    ///
    /// # Safety
    /// The addresses are reserved and not mapped, and the handles are alive.
    unsafe fn map(&self, _: &Entered, start: u64, run: &[Handle]) -> Result<()> {
        let (page, len) = (self.size as usize, run.len() as u64 * self.size);
        let access = Access { place: self.place(), flags: PROT_READWRITE };
        let mut mapped = 0;
        let result = self.addresses(start).zip(run).try_for_each(|(at, &handle)| {
            // SAFETY: the caller vouches for both, and the handle is one page long.
            unsafe { call!(cuMemMap(at, page, 0, handle, 0), room: len) }.map(|()| mapped += 1)
        });
        // SAFETY: the whole run is mapped, and `access` is one description.
        let open =
            |()| unsafe { call!(cuMemSetAccess(start, len as usize, &access, 1), room: len) };
        result.and_then(open).inspect_err(|_| {
            for at in self.addresses(start).take(mapped) {
                // SAFETY: this page was mapped above, and no work knows of it.
                let _ = unsafe { call!(cuMemUnmap(at, page)) };
            }
        })
    }

    /// Unmaps a run of pages, or maps back those that went before a failure.
    ///
    /// # Safety
    /// `run` is mapped at `start`, and no queued work will touch it.
    unsafe fn unmap(&self, entered: &Entered, start: u64, run: &[Handle]) -> Result<()> {
        for (done, at) in self.addresses(start).take(run.len()).enumerate() {
            // SAFETY: this is one whole mapping, and the caller says that it is idle.
            if let Err(error) = unsafe { call!(cuMemUnmap(at, self.size as usize)) } {
                if done > 0 {
                    // SAFETY: these were unmapped just now.
                    unsafe { self.map(entered, start, &run[..done]) }
                        .map_err(|error| beyond_repair(entered, error))?;
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Frees an address range, and the pages still in it.
    ///
    /// # Safety
    /// It is a whole range from `reserve`, and no queued work will touch it.
    pub(crate) unsafe fn free(&self, _: &Entered, start: u64, len: u64) {
        // SAFETY: each mapping is whole and idle, and the range is empty when it is freed.
        unsafe {
            for (at, handle) in self.forget(start, len) {
                let _ = call!(cuMemUnmap(at, self.size as usize));
                let _ = call!(cuMemRelease(handle));
            }
            let _ = call!(cuMemAddressFree(start, len as usize));
        }
    }
}

// SAFETY: every page is a new allocation, mapped at one address whenever a call returns.
unsafe impl Paging for Pages {
    fn page_size(&self) -> u64 {
        self.size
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

    unsafe fn commit(&self, at: Location<'_>, len: u64) -> Result<()> {
        let (start, entered) = (address(at)?, self.streams.context.enter()?);
        self.streams.sweep(&entered);
        let (page, properties) = (self.size as usize, self.properties());
        let mut run = Vec::new();
        let created = (0..len / self.size).try_for_each(|_| {
            let mut handle = 0;
            // SAFETY: both pointers are to locals.
            unsafe { call!(cuMemCreate(&mut handle, page, &properties, 0), room: len) }
                .map(|()| run.push(handle))
        });
        // SAFETY: the caller vouches for the addresses, and the handles are new.
        let result = created.and_then(|()| unsafe { self.map(&entered, start, &run) });
        match result {
            Ok(()) => held(self.handles.lock()).extend(self.addresses(start).zip(run)),
            // SAFETY: the handles are ours, and recorded nowhere.
            Err(_) => unsafe { release(&entered, run) },
        }
        result
    }

    unsafe fn decommit(&self, at: Location<'_>, len: u64) -> Result<()> {
        let (start, entered) = (address(at)?, self.streams.context.enter()?);
        let run = self.committed(start, len)?;
        // SAFETY: the caller says that the pages are idle.
        unsafe { self.unmap(&entered, start, &run) }?;
        self.forget(start, len);
        // SAFETY: the handles are unmapped, and no longer recorded.
        unsafe { release(&entered, run) };
        Ok(())
    }

    unsafe fn move_pages(&self, from: Location<'_>, to: Location<'_>, len: u64) -> Result<()> {
        let (from, to, entered) = (address(from)?, address(to)?, self.streams.context.enter()?);
        let run = self.committed(from, len)?;
        // Mapping is what can run out of memory, so it goes first, while there is little to undo.
        // SAFETY: the caller says that `to` is empty and `from` idle. A handle may be mapped twice.
        unsafe {
            self.map(&entered, to, &run)?;
            if let Err(error) = self.unmap(&entered, from, &run) {
                self.unmap(&entered, to, &run).map_err(|error| beyond_repair(&entered, error))?;
                return Err(error);
            }
        }
        self.forget(from, len);
        held(self.handles.lock()).extend(self.addresses(to).zip(run));
        Ok(())
    }
}

/// # Safety
/// The handles are alive, and are not used again.
unsafe fn release(_: &Entered, run: Vec<Handle>) {
    for handle in run {
        // SAFETY: the caller's promise.
        let _ = unsafe { call!(cuMemRelease(handle)) };
    }
}

/// Pools take a lost device to be idle, so this makes it so.
fn beyond_repair(entered: &Entered, error: Error) -> Error {
    entered.drain();
    Error::DeviceLost(format!("its pages could not be put back after a failure ({error})"))
}
