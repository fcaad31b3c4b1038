//! Storage over memory that no allocator of ours made.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{
    Allocator, Backend, Block, DType, Element, Error, ForeignBlock, MemoryKind, Owner, Region,
    Request, Result, Reuse, SIMD_ALIGN, Stats, Stream, ToAllocator, ToBackend,
};
use millpond_backend_cpu::Heap;

use crate::Storage;
use crate::deleting::{Dropped, Kept, delete_deferred};
use crate::memory::{Memory, Origin};

/// The device of host memory that came from no pool, and of copies made from it.
static HEAP: LazyLock<Arc<Heap>> = LazyLock::new(|| Arc::new(Heap::aligned()));

/// Someone else's memory, described for [`Storage::from_foreign`]. It starts as borrowed,
/// writable, and on the default stream.
#[must_use]
pub struct ForeignMemory {
    backend: Arc<dyn Backend>,
    region: Region,
    stream: Stream,
    read_only: bool,
    deleter: Option<Box<dyn FnOnce() + Send>>,
    owner: Option<Box<dyn Any + Send>>,
}

impl ForeignMemory {
    /// `size` bytes of host memory.
    pub fn host(start: NonNull<u8>, size: usize) -> Self {
        Self::region(&*HEAP, Region::new(size as u64, ()).with_host(start))
    }

    /// All of `region`, on any device. The region is never released, but dropped when the deleter
    /// would run.
    pub fn region(device: impl ToBackend, region: Region) -> Self {
        let backend = device.to_backend();
        Self {
            backend,
            region,
            stream: Stream::DEFAULT,
            read_only: false,
            deleter: None,
            owner: None,
        }
    }

    /// Sets the stream whose queued work may still touch it, and where its transfers will run.
    pub fn stream(self, stream: Stream) -> Self {
        Self { stream, ..self }
    }

    /// Makes writes fail with `Error::ReadOnly`.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Makes the storage its owner. The last handle's drop waits for the streams that used the
    /// memory, then calls `deleter`. If one is recording, that is put off until the device's next
    /// foreign storage is made or dropped. If a wait fails, the memory leaks.
    pub fn deleter(self, deleter: impl FnOnce() + Send + 'static) -> Self {
        Self { deleter: Some(Box::new(deleter)), ..self }
    }
}

impl fmt::Debug for ForeignMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForeignMemory").field("region", &self.region).finish_non_exhaustive()
    }
}

impl Storage {
    /// Takes over a vector, without a copy.
    pub fn from_vec<T: Element>(mut values: Vec<T>) -> Result<Self> {
        let size = size_of_val(values.as_slice());
        let start = NonNull::new(values.as_mut_ptr()).unwrap_or(NonNull::dangling()).cast();
        let memory =
            ForeignMemory { owner: Some(Box::new(values)), ..ForeignMemory::host(start, size) };
        // SAFETY: moving a vector leaves its elements in place, and dropping it reads none.
        unsafe { Self::from_foreign(memory, T::DTYPE) }
    }

    /// Read-only storage over the bytes of any owner, such as a memory map, without a copy.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static, dtype: DType) -> Result<Self> {
        let memory = pinned(owner, |owner| NonNull::from((*owner).as_ref()));
        // SAFETY: the owner lent its bytes for reading, and is left alone until it is dropped.
        unsafe { Self::from_foreign(memory.read_only(), dtype) }
    }

    /// As [`from_owner`](Self::from_owner), but writable.
    pub fn from_owner_mut(owner: impl AsMut<[u8]> + Send + 'static, dtype: DType) -> Result<Self> {
        let memory = pinned(owner, |owner| NonNull::from(owner.as_mut()));
        // SAFETY: the owner lent its bytes exclusively, and is left alone until it is dropped.
        unsafe { Self::from_foreign(memory, dtype) }
    }

    /// Wraps a foreign pointer. If its size or alignment does not suit `dtype`, the deleter runs.
    ///
    /// # Safety
    /// The bytes are initialised memory of the device, and a region is one that its back end can
    /// work on. Until the last handle is dropped they stay valid, and nothing else writes them,
    /// nor reads them while storage writes, except work already queued on the memory's stream.
    pub unsafe fn from_foreign(memory: ForeignMemory, dtype: DType) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Self::foreign_bytes(memory) }.retype(dtype)
    }

    /// Gives foreign memory a pool, where copies and [results](Self::allocator) made from it go. It then
    /// counts as being on that pool's device, and its own bytes stay where they are, in no pool's stats.
    ///
    /// It must be the only handle, and the pool be on the same device, or both be in host memory.
    pub fn set_allocator(&mut self, allocator: impl ToAllocator) -> Result<()> {
        let (pool, own) = (allocator.to_allocator(), self.device().clone());
        let is_host = |device: &Arc<dyn Backend>| {
            device.facts().kind == MemoryKind::Host && device.facts().reuse == Reuse::Immediate
        };
        if !(Arc::ptr_eq(&own, pool.backend()) || is_host(&own) && is_host(pool.backend())) {
            let [own, other] = [&own, pool.backend()].map(|device| &device.facts().name);
            return Err(Error::Invalid(format!(
                "the storage is on {own}, and the pool on {other}"
            )));
        }
        let keeper = Arc::get_mut(&mut self.hold.0).ok_or(Error::Shared)?.keeper();
        match keeper.map(|keeper| keeper.home.set(pool)) {
            Some(Ok(())) => Ok(()),
            _ => Err(Error::Invalid("the storage has a pool already; use `copy_to`".into())),
        }
    }

    /// Storage whose length and dtype the caller has yet to set.
    ///
    /// # Safety
    /// As for [`from_foreign`](Self::from_foreign).
    pub(crate) unsafe fn foreign_bytes(memory: ForeignMemory) -> Self {
        let ForeignMemory { backend, region, stream, read_only, deleter, owner: value } = memory;
        let (size, origin) = (
            region.size(),
            Origin::Foreign { owned: deleter.is_some() || value.is_some(), read_only },
        );
        let (owner, region) = (Owner::unique(), Arc::new(region));
        let block = match size {
            0 => Block::empty(SIMD_ALIGN, stream),
            // SAFETY: the caller vouches for the bytes, and the keeper drops the region's `Arc`
            // only when this block comes back.
            _ => unsafe { Block::new(region.at(0), size, stream, owner, 0) },
        };
        let kept =
            Mutex::new(Some(ManuallyDrop::new(Kept { _region: region, deleter, owner: value })));
        delete_deferred(&backend);
        let keeper = Arc::new(Keeper { backend, home: OnceLock::new(), owner, kept });
        Self::over(Memory::new(keeper, block, origin), size, 0, DType::U8)
    }
}

/// Puts `owner` where it will not move, since its bytes may lie inside it, and borrows them once.
fn pinned<O: Send + 'static>(owner: O, bytes: fn(&mut O) -> NonNull<[u8]>) -> ForeignMemory {
    // Moving a `Box` would invalidate pointers into it; moving a `Vec` does not.
    let mut home = vec![owner];
    let bytes = bytes(&mut home[0]);
    ForeignMemory::host(bytes.cast(), bytes.len()).deleter(move || drop(home))
}

/// The allocator of one foreign block, so that spans work on it as on any other.
pub(crate) struct Keeper {
    backend: Arc<dyn Backend>,
    /// It is set only while nothing borrows the storage, and its back end can do all that ours can.
    pub(crate) home: OnceLock<Arc<dyn Allocator>>,
    owner: Owner,
    /// Leaked, unless the block comes back and its streams finish.
    kept: Mutex<Option<ManuallyDrop<Kept>>>,
}

impl Keeper {
    /// Lends out the value that owns the memory, if that is an `O`.
    pub(crate) fn with_owner<O: Any, R>(&self, use_it: impl FnOnce(&mut O) -> R) -> Option<R> {
        lock(&self.kept).as_mut()?.owner.as_mut()?.downcast_mut().map(use_it)
    }
}

// SAFETY: it hands out nothing, and deletes its one block only when no work can touch it.
unsafe impl Allocator for Keeper {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.home.get().map_or(&self.backend, |pool| pool.backend())
    }

    fn allocate(&self, _: &Request) -> Result<Block> {
        Err(Error::Unsupported("foreign memory has no pool to allocate from".into()))
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        if block.location().is_some() && block.token(self.owner).is_none() {
            return Err(ForeignBlock::new(block));
        }
        delete_deferred(&self.backend);
        let kept = lock(&self.kept).take();
        if let Some(kept) = kept {
            Dropped { block, kept }.delete(&self.backend);
        }
        Ok(())
    }

    fn stats(&self) -> Stats {
        Stats::default()
    }
}

impl fmt::Debug for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keeper").finish_non_exhaustive()
    }
}
