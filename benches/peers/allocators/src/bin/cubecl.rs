//! Takes one measurement of CubeCL's memory management, behind a mutex, over a storage that holds
//! no memory. The first argument is its configuration: `adaptive` or `exclusive`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, bail};
use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::relocation::{
    CopyQueue, RelocationNeed, RelocationReason, StorageCopy,
};
use cubecl_server::memory_management::{
    ErrorGraph, ManagedMemoryHandle, MemoryConfiguration, MemoryManagement,
    MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use millpond_benches::{Job, Subject};

/// The largest allocation: a quarter of an 80 GiB device.
const MAX_PAGE: u64 = 20 << 30;

/// Only counts. A page counts as given back at once, where a device would wait for a flush.
#[derive(Default)]
struct NullStorage {
    alignment: usize,
    pages: HashMap<StorageId, u64>,
    held: u64,
    peak: u64,
}

impl ComputeStorage for NullStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        self.alignment
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let id = StorageId::new();
        self.pages.insert(id, size);
        self.held += size;
        self.peak = self.peak.max(self.held);
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.held -= self.pages.remove(&id).unwrap_or(0);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.held
    }
}

/// There are no bytes to move, so a relocation's copies cost nothing.
struct NoCopies;

impl CopyQueue<NullStorage> for NoCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, _: &mut NullStorage, _: &StorageCopy) -> Result<(), IoError> {
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}

type Memory = (MemoryManagement<NullStorage>, ErrorGraph);

struct CubeCl(Mutex<Memory>);

impl CubeCl {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subject for CubeCl {
    type Block = ManagedMemoryHandle;

    /// Does what CubeCL's servers do on a device with room to spare.
    fn take(&self, size: u64) -> Result<ManagedMemoryHandle> {
        let (memory, failures) = &mut *self.memory();
        if memory.relocation_need() == RelocationNeed::ArenaFull {
            memory.relocate(&mut NoCopies, RelocationReason::ArenaFull, failures);
        }
        memory.reserve(size, PageUpdate::Allow, failures).map_err(|error| anyhow!("{error}"))
    }

    /// A slice is free once its last handle is dropped, which takes no lock.
    fn give_back(&self, block: ManagedMemoryHandle) -> Result<()> {
        drop(block);
        Ok(())
    }

    fn reserved(&self, _: &ManagedMemoryHandle, _: u64) -> Option<u64> {
        Some(self.memory().0.storage().peak)
    }
}

fn main() -> Result<()> {
    let configuration = match std::env::args().nth(1).as_deref() {
        Some("adaptive") => MemoryConfiguration::Adaptive,
        Some("exclusive") => MemoryConfiguration::ExclusivePages,
        _ => bail!("usage: cubecl adaptive|exclusive JOB"),
    };
    let job = Job::from_arguments(1)?;
    let memory = MemoryManagement::from_configuration(
        NullStorage { alignment: job.alignment() as usize, ..Default::default() },
        &MemoryDeviceProperties::new(MAX_PAGE, job.alignment()),
        configuration,
        Arc::new(ServerLogger::default()),
        MemoryManagementOptions::new("null"),
    );
    job.run(&CubeCl(Mutex::new((memory, ErrorGraph::default()))))
}
