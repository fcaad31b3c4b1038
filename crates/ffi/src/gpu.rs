//! The pools in use, of devices' own memory, tagged or pinned, each with its live blocks by address.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::fast::FixedState;
use millpond::cuda::Cuda;
use millpond::cuda::handles::{self, Changes, Named};
use millpond::{Block, Device, Error, Keep, Pool, Request, Result, Stream};
use millpond_alloc_core::internal::lock;

use crate::recording::{Held, Recording};
use crate::sharing::{self, Exported};
use crate::streams::Handle;

/// `MILLPOND_PINNED`.
const PINNED: c_int = 1 << 16;

/// A tag's key is its device's index plus a multiple of this.
const TAG: c_int = PINNED << 1;

/// The head of a list that only grows, so that a lookup takes no lock. Its pools last as long as
/// the process, since tensors are still freed while it exits.
static FIRST: OnceLock<&'static Gpu> = OnceLock::new();

#[derive(Debug)]
pub(crate) struct Gpu {
    /// What C programs pass as `device`.
    key: c_int,
    tag: Option<String>,
    pub(crate) cuda: &'static Cuda,
    pub(crate) device: &'static Device,
    pub(crate) pool: Pool,
    pub(crate) changes: Arc<Changes>,
    blocks: Mutex<HashMap<u64, Live, FixedState>>,
    next: OnceLock<&'static Self>,
}

#[derive(Debug)]
pub(crate) struct Live {
    pub(crate) block: Block,
    pub(crate) exported: Option<Exported>,
    /// Other pools' groups whose graphs use it.
    holders: Vec<Held>,
}

impl Live {
    /// Makes sure that no user which its pool does not know of can touch what it gives up.
    pub(crate) fn before_shrinking(&self) -> Result<()> {
        if self.holders.iter().any(|holder| lock(holder).is_some()) {
            return Err(Error::Unsupported("a graph of another tag holds the block".into()));
        }
        Ok(())
    }

    /// Importers have its pages as they are.
    pub(crate) fn check_unexported(&self) -> Result<()> {
        let why = "an exported block cannot be resized or forked";
        self.exported.as_ref().map_or(Ok(()), |_| Err(Error::Unsupported(why.into())))
    }
}

impl Gpu {
    #[inline]
    pub(crate) fn open(key: c_int) -> Result<&'static Self> {
        Self::opened().find(|gpu| gpu.key == key).map_or_else(|| Self::add(key), Ok)
    }

    #[cold]
    fn add(key: c_int) -> Result<&'static Self> {
        if key < 0 {
            return Err(Error::Invalid(format!("{key} is not a device's index")));
        } else if key >= TAG && key & PINNED != 0 {
            return Self::open(key % TAG);
        } else if key >= TAG {
            return Err(Error::Invalid(format!("{key} is no device's index, and no open tag")));
        }
        let device = Device::open(&format!("cuda:{}", key & !PINNED))?;
        let device = &*Box::leak(Box::new(device));
        let cuda = Cuda::of(&**device)?;
        let (pool, changes) = if key & PINNED == 0 {
            (device.default_pool()?.clone(), handles::changes(cuda))
        } else {
            let changes = Arc::default();
            (Pool::builder(handles::plain_pinned(cuda, Arc::clone(&changes))).build()?, changes)
        };
        let (blocks, next) = Default::default();
        Ok(Self { key, tag: None, cuda, device, pool, changes, blocks, next }.list())
    }

    /// The key of its device's tag of this name.
    pub(crate) fn open_tag(&self, name: &str) -> Result<c_int> {
        static OPENING: Mutex<()> = Mutex::new(());
        if self.is_pinned() {
            return Err(Error::Invalid("pinned memory has no tags".into()));
        }
        let (_opening, cuda, device) = (lock(&OPENING), self.cuda, self.device);
        let tags = || Self::opened().filter(|gpu| gpu.device == device && gpu.tag.is_some());
        if let Some(known) = tags().find(|gpu| gpu.tag.as_deref() == Some(name)) {
            return Ok(known.key);
        }
        let key = c_int::try_from(tags().count() + 1).ok().and_then(|count| count.checked_mul(TAG));
        let key =
            key.ok_or_else(|| Error::Invalid(format!("{device} has all the tags that it can")))?;
        let (key, tag, pool) = (key + self.key % TAG, Some(name.into()), device.tag(name)?);
        let (changes, (blocks, next)) = (self.changes.clone(), Default::default());
        Ok(Self { key, tag, cuda, device, pool, changes, blocks, next }.list().key)
    }

    fn list(self) -> &'static Self {
        let (key, new, mut place) = (self.key, &*Box::leak(Box::new(self)), &FIRST);
        // Of two threads that race, the first to reach the end is kept.
        loop {
            match *place.get_or_init(|| new) {
                gpu if gpu.key == key => return gpu,
                gpu => place = &gpu.next,
            }
        }
    }

    pub(crate) fn opened() -> impl Iterator<Item = &'static Self> {
        std::iter::successors(FIRST.get().copied(), |gpu| gpu.next.get().copied())
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.key & PINNED != 0
    }

    /// The pool with a live block that starts at `pointer`. Devices share one address space.
    pub(crate) fn holding(pointer: *mut c_void) -> Result<&'static Self> {
        let holds = |gpu: &&Self| lock(&gpu.blocks).contains_key(&(pointer.addr() as u64));
        Self::opened().find(holds).ok_or_else(|| unknown(pointer))
    }

    /// Null for no bytes.
    pub(crate) fn allocate(&self, size: usize, handle: Handle) -> Result<*mut c_void> {
        if size == 0 {
            Ok(ptr::null_mut())
        } else {
            self.on_stream(size, handle, |request| self.serve(request))
        }
    }

    /// Has `serve` make a request, while the pool may touch its stream.
    #[inline]
    pub(crate) fn on_stream<T>(
        &self,
        size: usize,
        handle: Handle,
        serve: impl FnOnce(&Request) -> Result<T>,
    ) -> Result<T> {
        if self.is_pinned() {
            return serve(&Request::new(size as u64));
        }
        let stream = self.own_stream(handle)?;
        if stream.is_in_unknown_capture()? {
            // The graph would go on using the block after its free.
            let why = "the stream is capturing a CUDA graph; call millpond_begin_capture first";
            return Err(Error::Unsupported(why.into()));
        }
        self.check_no_other_capture(stream.id())?;
        serve(&Request::new(size as u64).stream(stream.id()))
    }

    #[inline]
    pub(crate) fn check_no_other_capture(&self, stream: Stream) -> Result<()> {
        let why =
            "the stream is capturing for a group of another tag; allocate from the group's own";
        Recording::of_another(self, stream).map_or(Ok(()), |_| Err(Error::Unsupported(why.into())))
    }

    pub(crate) fn serve(&self, request: &Request) -> Result<*mut c_void> {
        let block = self.pool.allocate(request)?;
        if request.address.is_some_and(|asked| block.address() != Some(asked.get())) {
            self.pool.deallocate(block)?;
            return Err(Error::Unsupported("the pool cannot give that address".into()));
        }
        self.keep(block)
    }

    /// Files a new block under its address.
    pub(crate) fn keep(&self, block: Block) -> Result<*mut c_void> {
        let Some(address) = block.location().and_then(|at| at.address()) else {
            return Ok(self.pool.deallocate(block).map(|()| ptr::null_mut())?);
        };
        lock(&self.blocks).insert(address, Live { block, exported: None, holders: Vec::new() });
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    }

    /// Lends a block under the lock of them all.
    pub(crate) fn with_live<T>(
        &self,
        pointer: *mut c_void,
        call: impl FnOnce(&mut Live) -> Result<T>,
    ) -> Result<T> {
        call(lock(&self.blocks).get_mut(&(pointer.addr() as u64)).ok_or_else(|| unknown(pointer))?)
    }

    /// Lends a block under no lock, since a handler may run. Meanwhile its address is unknown.
    pub(crate) fn with_block<T>(
        &self,
        pointer: *mut c_void,
        call: impl FnOnce(&mut Live) -> Result<T>,
    ) -> Result<T> {
        let address = pointer.addr() as u64;
        let mut live = lock(&self.blocks).remove(&address).ok_or_else(|| unknown(pointer))?;
        let result = call(&mut live);
        lock(&self.blocks).insert(address, live);
        result
    }

    pub(crate) fn free(pointer: *mut c_void) -> Result<()> {
        let address = pointer.addr() as u64;
        let found = Self::opened().find_map(|gpu| Some((gpu, lock(&gpu.blocks).remove(&address)?)));
        let Some((gpu, mut live)) = found else { return sharing::free(pointer) };
        match live.exported.take() {
            Some(exported) => exported.bequeath(live),
            None => gpu.let_go(live, &[])?,
        }
        Ok(())
    }

    /// Passes a freed block, which graphs have used on `streams`, to its next holder or its pool.
    pub(crate) fn let_go(&'static self, mut live: Live, streams: &[Stream]) -> Result<()> {
        streams.iter().for_each(|&stream| live.block.note_stream(stream, &**self.device));
        while let Some(holder) = live.holders.pop() {
            if let Some(held) = &mut *lock(&holder) {
                held.push((self, live));
                return Ok(());
            }
        }
        Ok(self.pool.deallocate(live.block)?)
    }

    /// # Safety
    /// As for `Allocator::pause`.
    pub(crate) unsafe fn pause(&self, keep: bool) -> Result<()> {
        // A pause waits for the devices whose streams it knows. A peer is opened only now, since that
        // makes a context, and only if the program has one there.
        for peer in handles::active_peers(self.cuda)? {
            handles::guest_stream(self.cuda, Self::open(peer)?.cuda, Stream::DEFAULT);
        }
        let pinned = || Self::open(self.key | PINNED).map(|host| Keep::contents_in(&host.pool));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.pool.pause(if keep { pinned()? } else { Keep::Nothing }) }
    }

    /// Marks a block of this pool as used on a stream of the first of `owners` that has it.
    pub(crate) fn record_stream(
        &self,
        pointer: *mut c_void,
        handle: Handle,
        owners: impl Iterator<Item = &'static Self>,
    ) -> Result<()> {
        for owner in owners {
            let Some(stream) = handle.name(owner.cuda)? else { continue };
            let id = match owner.device == self.device {
                true if self.is_pinned() => stream.pinned_id(),
                true => stream.id(),
                false => handles::guest_stream(self.cuda, owner.cuda, stream.id()),
            };
            let holder = Recording::of_another(self, id).filter(|_| !self.is_pinned());
            return self.with_live(pointer, |live| {
                let is_new =
                    |holder: &Held| live.holders.iter().all(|old| !Arc::ptr_eq(old, holder));
                let holder = holder.filter(is_new);
                live.holders.extend(holder);
                self.pool.mark_used(&live.block, id)
            });
        }
        Err(Error::Invalid("the stream is not of the primary context of a device in use".into()))
    }

    pub(crate) fn own_stream(&self, handle: Handle) -> Result<Named<'_>> {
        handle.name(self.cuda)?.ok_or_else(|| {
            Error::Invalid(format!("the stream is not of {}'s primary context", self.device))
        })
    }
}

pub(crate) fn unknown(pointer: *mut c_void) -> Error {
    Error::Invalid(format!("no live block starts at {pointer:p}; was it freed already?"))
}
