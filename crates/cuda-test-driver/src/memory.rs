//! The address space: what lies at each address, who may use it, and its bytes.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::fs::File;

use crate::driver::{DEVICES, Driver, Handle};
use crate::sharing::{Files, Shared};
use crate::status::{self, Result, refusal, require, violation};

pub(crate) const GRANULARITY: u64 = 2 << 20;
pub(crate) const READ: u32 = 1;
pub(crate) const READ_WRITE: u32 = 3;
/// Above every host address, so that the host faults if it follows a device pointer.
pub(crate) const FIRST_ADDRESS: u64 = 1 << 48;
const CHUNK: u64 = 64 << 10;
pub(crate) const FRESH: u8 = 0xA5;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(crate) enum Kind {
    Plain,
    /// From `cuMemAllocAsync`.
    Ordered,
    /// From `cuMemAllocAsync` in a capture.
    Graph,
    Mapped,
    Pinned,
    /// The program's own memory, which `cuMemHostRegister` locked at these addresses alone.
    Registered,
}

/// A run of usable addresses.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) kind: Kind,
    pub(crate) size: u64,
    /// A mapping belongs to no context.
    pub(crate) context: Option<Handle>,
    /// Zero for pinned memory, which is the host's own.
    pub(crate) backing: Handle,
    /// For a mapping, what each device may do.
    pub(crate) access: [u32; DEVICES],
    /// Its free is queued.
    pub(crate) freed: bool,
}

impl Span {
    pub(crate) fn new(kind: Kind, size: u64, context: Option<Handle>, backing: Handle) -> Self {
        Self { kind, size, context, backing, access: [0; DEVICES], freed: false }
    }
}

/// Physical memory. Only the chunks that were written take room on the host.
pub(crate) struct Backing {
    pub(crate) device: usize,
    pub(crate) size: u64,
    /// Its spans, and one more while the program holds a handle to it.
    users: u64,
    chunks: BTreeMap<u64, Vec<u8>>,
    pub(crate) abilities: Abilities,
    /// In place of the chunks, once it has been exported.
    shared: Option<Shared>,
    /// It counts against the process that made it.
    is_imported: bool,
}

/// What a handle must have been made for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Abilities {
    pub(crate) export: bool,
    pub(crate) rdma: bool,
}

impl Backing {
    fn new(device: usize, size: u64) -> Self {
        let (users, chunks, abilities, shared, is_imported) = Default::default();
        Self { device, size, users, chunks, abilities, shared, is_imported }
    }
}

fn system_failed(_: std::io::Error) -> status::Failure {
    refusal(status::OPERATING_SYSTEM)
}

#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) spans: BTreeMap<u64, Span>,
    /// The size of each reserved range of addresses.
    pub(crate) ranges: BTreeMap<u64, u64>,
    pub(crate) backings: BTreeMap<Handle, Backing>,
    /// The backing behind each number that the program holds from `cuMemCreate`.
    pub(crate) handles: BTreeMap<Handle, Handle>,
    /// Released numbers. The latest comes back first, even while its old memory is still mapped.
    spare_handles: Vec<Handle>,
    addresses_taken: u64,
    files: Files,
    /// What bytes hold until they are written.
    pub(crate) fresh: u8,
}

/// Who touches memory.
#[derive(Clone, Copy)]
pub(crate) enum User {
    /// A copy or a fill in this context. It reaches the plain memory of any device, and mappings
    /// that are open to its own.
    Copy(Handle),
    /// `cuMemcpyPeer`, which reaches each end from the device that it lies on.
    PeerCopy,
    Kernel(Handle),
}

impl Memory {
    /// Addresses that were never used, with a gap before them.
    pub(crate) fn take_addresses(&mut self, size: u64, alignment: u64) -> Result<u64> {
        let start = (FIRST_ADDRESS + self.addresses_taken + 1).checked_next_multiple_of(alignment);
        let start = start.filter(|&start| size <= 1 << 47 && start < 1 << 62);
        let start = start.ok_or(refusal(status::OUT_OF_MEMORY))?;
        self.addresses_taken = start + size - FIRST_ADDRESS;
        Ok(start)
    }

    pub(crate) fn span_at(&self, address: u64) -> Option<(u64, Span)> {
        let (&start, span) = self.spans.range(..=address).next_back()?;
        (address - start < span.size).then_some((start, *span))
    }

    pub(crate) fn is_pinned(&self, address: u64) -> bool {
        self.span_at(address)
            .is_some_and(|(_, span)| matches!(span.kind, Kind::Pinned | Kind::Registered))
    }

    /// The starts of the mappings that make up exactly these addresses.
    pub(crate) fn whole_mappings(&self, start: u64, size: u64) -> Result<Vec<u64>> {
        let (mut at, mut starts) = (start, Vec::new());
        while let Some(span) = self.spans.get(&at).filter(|span| span.kind == Kind::Mapped)
            && at - start < size
        {
            starts.push(at);
            at += span.size;
        }
        let whole = size > 0 && at - start == size;
        require!(whole, INVALID_VALUE, "{size} bytes at {start:#x} are not whole mappings");
        Ok(starts)
    }
}

impl Driver {
    fn new_backing(&mut self, device: usize, size: u64) -> Result<Handle> {
        if size > self.devices[device].free() {
            return Err(refusal(status::OUT_OF_MEMORY));
        }
        self.devices[device].used += size;
        let handle = self.new_handle();
        self.memory.backings.insert(handle, Backing::new(device, size));
        Ok(handle)
    }

    /// Physical memory with no address, and the number that the program knows it by.
    pub(crate) fn create_handle(
        &mut self,
        device: usize,
        size: u64,
        abilities: Abilities,
    ) -> Result<Handle> {
        let backing = self.new_backing(device, size)?;
        self.memory.backings.entry(backing).and_modify(|backing| backing.abilities = abilities);
        Ok(self.hold(backing))
    }

    fn hold(&mut self, backing: Handle) -> Handle {
        self.memory.backings.entry(backing).and_modify(|backing| backing.users += 1);
        let handle = self.memory.spare_handles.pop().unwrap_or_else(|| self.new_handle());
        self.memory.handles.insert(handle, backing);
        handle
    }

    pub(crate) fn export(&mut self, backing: Handle) -> Result<File> {
        let Memory { backings, files, fresh, .. } = &mut self.memory;
        let backing = backings.get_mut(&backing).filter(|backing| backing.abilities.export);
        let backing = backing.ok_or(refusal(status::INVALID_VALUE))?;
        if let Some(shared) = &backing.shared {
            return shared.export().map_err(system_failed);
        }
        let shared = files.add(backing.device, backing.size, *fresh).map_err(system_failed)?;
        for (chunk, bytes) in &backing.chunks {
            shared.write(chunk * CHUNK, bytes).map_err(system_failed)?;
        }
        backing.chunks.clear();
        backing.shared.insert(shared).export().map_err(system_failed)
    }

    pub(crate) fn import(&mut self, exported: &File) -> Result<Handle> {
        let (shared, device, size) = self.memory.files.open(exported).map_err(system_failed)?;
        let backing =
            Backing { shared: Some(shared), is_imported: true, ..Backing::new(device, size) };
        let id = self.new_handle();
        self.memory.backings.insert(id, backing);
        Ok(self.hold(id))
    }

    pub(crate) fn release_handle(&mut self, handle: Handle) {
        if let Some(backing) = self.memory.handles.remove(&handle) {
            self.memory.spare_handles.push(handle);
            self.drop_user(backing);
        }
    }

    pub(crate) fn allocate(&mut self, context: Handle, kind: Kind, size: u64) -> Result<u64> {
        // 256 bytes is all the alignment that is promised, so give no more.
        let address = self.memory.take_addresses(size.saturating_add(256), 512)? + 256;
        let backing = self.new_backing(self.device_of(context)?, size)?;
        self.insert_span(address, Span::new(kind, size, Some(context), backing));
        Ok(address)
    }

    pub(crate) fn allocate_pinned(&mut self, context: Handle, size: u64) -> Result<u64> {
        require!(size > 0, INVALID_VALUE, "the size is zero");
        let layout = pinned_layout(size).ok_or(refusal(status::OUT_OF_MEMORY))?;
        // SAFETY: the layout is not empty.
        let address = unsafe { std::alloc::alloc(layout) } as u64;
        if address == 0 {
            return Err(refusal(status::OUT_OF_MEMORY));
        }
        self.insert_span(address, Span::new(Kind::Pinned, size, Some(context), 0));
        Ok(address)
    }

    pub(crate) fn insert_span(&mut self, address: u64, span: Span) {
        self.memory.backings.entry(span.backing).and_modify(|backing| backing.users += 1);
        self.memory.spans.insert(address, span);
    }

    pub(crate) fn remove_span(&mut self, address: u64) {
        let Some(span) = self.memory.spans.remove(&address) else { return };
        if let (Kind::Pinned, Some(layout)) = (span.kind, pinned_layout(span.size)) {
            // SAFETY: `allocate_pinned` made it with this layout, and its span is now gone.
            unsafe { std::alloc::dealloc(address as *mut u8, layout) };
        }
        self.drop_user(span.backing);
    }

    /// Frees physical memory once it has neither a handle nor a mapping.
    fn drop_user(&mut self, id: Handle) {
        let Some(backing) = self.memory.backings.get_mut(&id) else { return };
        backing.users -= 1;
        if backing.users == 0 {
            self.devices[backing.device].used -= if backing.is_imported { 0 } else { backing.size };
            self.memory.backings.remove(&id);
        }
    }

    /// Checks an access, and splits it into (span, offset in it, length).
    pub(crate) fn resolve(
        &self,
        user: User,
        start: u64,
        size: u64,
        need: u32,
    ) -> Result<Vec<(Span, u64, u64)>> {
        let (mut done, mut parts) = (0, Vec::new());
        while done < size {
            let at = start + done;
            let Some((base, span)) = self.memory.span_at(at) else {
                let rule = format!("{size} bytes at {start:#x}: nothing is mapped at {at:#x}");
                return Err(violation(status::INVALID_VALUE, rule));
            };
            require!(self.allows(user, &span, need), INVALID_VALUE, "no access right to {at:#x}");
            let length = (size - done).min(span.size - (at - base));
            done += length;
            let fits = done == size || span.kind == Kind::Mapped;
            require!(fits, INVALID_VALUE, "{size} bytes at {start:#x} overrun their allocation");
            parts.push((span, at - base, length));
        }
        Ok(parts)
    }

    fn allows(&self, user: User, span: &Span, need: u32) -> bool {
        let Some(backing) = self.memory.backings.get(&span.backing) else { return true };
        let granted = |device: usize| span.access[device] & need == need;
        let context = |id| self.contexts.get(&id);
        match (user, span.kind) {
            (User::PeerCopy, Kind::Mapped) => granted(backing.device),
            // Peer access does not open a mapping: only `cuMemSetAccess` does.
            (User::Copy(id) | User::Kernel(id), Kind::Mapped) => {
                context(id).is_some_and(|context| granted(context.device))
            }
            (User::Kernel(id), _) => context(id).is_some_and(|context| {
                context.device == backing.device || context.peers.contains(&backing.device)
            }),
            (User::Copy(_) | User::PeerCopy, _) => true,
        }
    }

    /// Refuses a copy whose ends share device memory, as two mappings of one handle may.
    pub(crate) fn require_disjoint(&self, user: User, to: u64, from: u64, size: u64) -> Result {
        let targets = self.resolve(user, to, size, READ_WRITE)?;
        for (source, start, length) in self.resolve(user, from, size, READ)? {
            let shared = targets.iter().any(|&(target, at, room)| {
                target.backing == source.backing && at < start + length && start < at + room
            });
            let on_host = source.backing == 0;
            require!(on_host || !shared, INVALID_VALUE, "{to:#x} and {from:#x} share memory");
        }
        Ok(())
    }

    pub(crate) fn read(&self, user: User, address: u64, size: u64) -> Result<Vec<u8>> {
        let parts = self.resolve(user, address, size, READ)?;
        let mut bytes = Vec::with_capacity(size as usize);
        for (span, offset, length) in parts {
            let Some(backing) = self.memory.backings.get(&span.backing) else {
                // SAFETY: `resolve` found all of it inside one live pinned allocation.
                return Ok(unsafe { read_host(address, size) });
            };
            if let Some(shared) = &backing.shared {
                bytes.extend(shared.read(offset, length).map_err(system_failed)?);
                continue;
            }
            for (chunk, within) in chunks(offset, length) {
                match backing.chunks.get(&chunk) {
                    Some(chunk) => bytes.extend_from_slice(&chunk[within]),
                    None => bytes.extend_from_slice(&vec![self.memory.fresh; within.len()]),
                }
            }
        }
        Ok(bytes)
    }

    pub(crate) fn write(&mut self, user: User, address: u64, mut bytes: &[u8]) -> Result {
        for (span, offset, length) in self.resolve(user, address, bytes.len() as u64, READ_WRITE)? {
            let Some(backing) = self.memory.backings.get_mut(&span.backing) else {
                // SAFETY: `resolve` found all of it inside one live pinned allocation.
                unsafe { write_host(address, bytes) };
                return Ok(());
            };
            if let Some(shared) = &backing.shared {
                let (now, later) = bytes.split_at(length as usize);
                shared.write(offset, now).map_err(system_failed)?;
                bytes = later;
                continue;
            }
            for (chunk, within) in chunks(offset, length) {
                let chunk = backing.chunks.entry(chunk);
                let (now, later) = bytes.split_at(within.len());
                chunk.or_insert_with(|| vec![self.memory.fresh; CHUNK as usize])[within]
                    .copy_from_slice(now);
                bytes = later;
            }
        }
        Ok(())
    }
}

fn pinned_layout(size: u64) -> Option<Layout> {
    Layout::from_size_align(size as usize, 4096).ok()
}

/// Each chunk that the bytes lie in, and where in it.
fn chunks(offset: u64, length: u64) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    let end = offset + length;
    (offset / CHUNK..end.div_ceil(CHUNK)).map(move |chunk| {
        let base = chunk * CHUNK;
        (chunk, offset.saturating_sub(base) as usize..(end - base).min(CHUNK) as usize)
    })
}

/// # Safety
/// The host must be able to read these bytes.
pub(crate) unsafe fn read_host(address: u64, size: u64) -> Vec<u8> {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(address as *const u8, size as usize) }.to_vec()
}

/// # Safety
/// The host must be able to write these bytes.
pub(crate) unsafe fn write_host(address: u64, bytes: &[u8]) {
    // SAFETY: the caller's promise; `bytes` is the driver's own buffer, so they do not overlap.
    unsafe { (address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
}
