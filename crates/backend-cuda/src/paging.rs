//! Virtual memory: each method of [`Paging`] is one of the driver's calls, but for a first
//! `create` that is refused.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys;
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Handle, Location, Paging, Pausing, Region, Result};

use crate::Pinned;
use crate::context::Entered;
use crate::device::{ALIGNMENT, MAX_REGION, Memory, Source, address};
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
    compression: u8,
    rdma: u8,
    other_flags: [u8; 6],
}

/// What a handle can be used for only if it was made so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Abilities {
    export: bool,
    rdma: bool,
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
const FILE_DESCRIPTORS_SUPPORTED: u32 = 103;
const RDMA_SUPPORTED: u32 = 110;
pub(crate) const FILE_DESCRIPTOR: u32 = 1;
const GRANULARITY_MINIMUM: u32 = 0;
const LOCATION_TYPE_DEVICE: u32 = 1;
const ALLOCATION_TYPE_PINNED: u32 = 1;
const PROT_READWRITE: u32 = 3;

/// The codes with which a driver refuses an ability: invalid value or device, the system's refusal,
/// not permitted, and not supported.
const REFUSALS: [u32; 5] = [1, 101, 304, 800, 801];

#[derive(Debug)]
pub(crate) struct Pages {
    pub(crate) streams: Arc<Streams>,
    pub(crate) pinned: Arc<Pinned>,
    size: u64,
    /// What the device says that it can, and what it was then found to.
    claimed: Abilities,
    granted: OnceLock<Abilities>,
    /// Held across the driver's calls, so that a new peer misses no mapping and meets no stale one.
    pub(crate) mappings: Mutex<Mappings>,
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
        let has = |attribute| {
            let (mut value, device) = (0, streams.context.native().cu_device());
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }
                .map(|()| value != 0)
        };
        if !has(VIRTUAL_MEMORY_SUPPORTED)? || Driver::load()?.missing_paging_call().is_some() {
            return Ok(None);
        }
        let export = cfg!(target_os = "linux") && has(FILE_DESCRIPTORS_SUPPORTED)?;
        let claimed = Abilities { export, rdma: has(RDMA_SUPPORTED)? };
        let (streams, pinned, changes) = (streams.clone(), pinned.clone(), changes.clone());
        let (size, granted, mappings) = Default::default();
        let mut pages = Self { streams, pinned, size, claimed, granted, mappings, changes };
        let (mut size, properties) = (0, pages.properties(Abilities::default()));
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
        if peer != self.place().id && !mappings.peers.contains(&peer) {
            // SAFETY: each is one whole mapping, and stays while we hold the lock.
            mappings.all().try_for_each(|(start, len)| unsafe { grant(start, len, [peer]) })?;
            // SAFETY: as above.
            mappings
                .imported
                .iter()
                .for_each(|(&start, &len)| unsafe { try_to_grant(start, len, peer) });
            mappings.peers.push(peer);
        }
        Ok(())
    }

    fn place(&self) -> Place {
        Place { kind: LOCATION_TYPE_DEVICE, id: self.streams.context.native().cu_device() }
    }

    fn properties(&self, Abilities { export, rdma }: Abilities) -> Properties {
        Properties {
            kind: ALLOCATION_TYPE_PINNED,
            handle_types: if export { FILE_DESCRIPTOR } else { 0 },
            place: self.place(),
            win32_metadata: ptr::null_mut(),
            compression: 0,
            rdma: rdma.into(),
            other_flags: [0; 6],
        }
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn is_exportable(&self) -> bool {
        self.granted.get().is_some_and(|granted| granted.export)
    }

    /// What to ask a new handle to have, the most first. The first that is granted holds for all later.
    fn wishes(&self) -> Vec<Abilities> {
        let Abilities { export, rdma } = self.claimed;
        let all = [(export, rdma), (export, false), (false, rdma), (false, false)];
        let mut all = Vec::from(all.map(|(export, rdma)| Abilities { export, rdma }));
        all.dedup();
        self.granted.get().map_or(all, |&granted| vec![granted])
    }

    pub(crate) fn reserve_addresses(&self, size: u64) -> Result<u64> {
        if size > MAX_REGION {
            return Err(Error::DeviceFull(size));
        }
        let _entered = self.streams.context.enter()?;
        let (mut start, align) = (0, self.size as usize);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAddressReserve(&mut start, size as usize, align, 0, 0), room: size) }?;
        Ok(start)
    }

    /// # Safety
    /// As for [`Paging::map`].
    pub(crate) unsafe fn map_at(
        &self,
        start: u64,
        handle: Handle,
        is_imported: bool,
    ) -> Result<()> {
        let (_entered, mut mappings) = (self.streams.context.enter()?, lock(&self.mappings));
        // SAFETY: the caller vouches for the addresses and the handle.
        let code = unsafe { code!(cuMemMap(start, handle.size as usize, 0, handle.id, 0)) };
        check_pages("cuMemMap", handle.size, code)?;
        match is_imported {
            true => _ = mappings.imported.insert(start, handle.size),
            false => mappings.add(start, handle, &self.changes),
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Paging::set_access`].
    pub(crate) unsafe fn open_at(&self, start: u64, len: u64) -> Result<()> {
        let (_entered, mappings) = (self.streams.context.enter()?, lock(&self.mappings));
        let (own, peers) = (self.place().id, mappings.peers.iter().copied());
        // SAFETY: the caller says that all of it is mapped.
        unsafe {
            if mappings.imported.contains_key(&start) {
                grant(start, len, [own])
                    .map(|()| peers.for_each(|peer| try_to_grant(start, len, peer)))
            } else {
                grant(start, len, std::iter::once(own).chain(peers))
            }
        }
    }

    /// # Safety
    /// As for [`Paging::unmap`].
    unsafe fn unmap_at(&self, start: u64, len: u64) -> Result<()> {
        let (_entered, mut mappings) = (self.streams.context.enter()?, lock(&self.mappings));
        // SAFETY: the caller says that this is one whole mapping, and idle.
        unsafe { call!(cuMemUnmap(start, len as usize), room: len) }?;
        mappings.remove(start, &self.changes);
        Ok(())
    }

    /// Gives back a range and the handles at its start. What the driver will not unmap is leaked.
    ///
    /// # Safety
    /// Nothing will touch it, and they are mapped nowhere else in this process.
    pub(crate) unsafe fn dismantle(&self, start: u64, size: u64, handles: &[Handle]) {
        let Ok(_entered) = self.streams.context.enter() else { return };
        let (mut at, mut is_clear) = (start, true);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            for &handle in handles {
                is_clear &= self.unmap_at(at, handle.size).is_ok();
                self.destroy(handle);
                at += handle.size;
            }
            if is_clear {
                let _ = call!(cuMemAddressFree(start, size as usize));
            }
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
        let source = Source::Handles(Vec::new());
        let memory = Memory { streams: Arc::clone(&self.streams), source };
        Ok(Region::new(size, memory).with_address(self.reserve_addresses(size)?))
    }

    fn create(&self, size: u64) -> Result<Handle> {
        if size > MAX_REGION {
            return Err(Error::DeviceFull(size));
        }
        let entered = self.streams.context.enter()?;
        self.streams.sweep(&entered);
        let (mut id, mut code) = (0, 0);
        for wish in self.wishes() {
            // SAFETY: both pointers are to locals.
            code = unsafe { code!(cuMemCreate(&mut id, size as usize, &self.properties(wish), 0)) };
            if code == 0 {
                self.granted.get_or_init(|| wish);
            }
            if !REFUSALS.contains(&code) {
                break;
            }
        }
        check_pages("cuMemCreate", size, code).map(|()| Handle::new(id, size))
    }

    unsafe fn map(&self, at: Location<'_>, handle: Handle) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.map_at(address(at)?, handle, false) }
    }

    unsafe fn set_access(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.open_at(address(at)?, len) }
    }

    unsafe fn unmap(&self, at: Location<'_>, len: u64) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.unmap_at(address(at)?, len) }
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

/// An import may lie on a third device, which this peer cannot reach.
///
/// # Safety
/// As for [`grant`].
unsafe fn try_to_grant(start: u64, len: u64, peer: i32) {
    // SAFETY: the caller's promise is passed on.
    let _ = unsafe { grant(start, len, [peer]) };
}

/// As [`check_room`], for a call that takes pages or page tables. Under WSL2, a full device
/// answers these with "not ready".
fn check_pages(call: &str, size: u64, code: u32) -> Result<()> {
    if code == NOT_READY { Err(Error::DeviceFull(size)) } else { check_room(call, size, code) }
}
