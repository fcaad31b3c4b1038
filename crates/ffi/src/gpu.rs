//! The pools in use, of devices' own memory or pinned, each with its live blocks by address.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::fast::FixedState;
use millpond::cuda::Cuda;
use millpond::cuda::handles::{self, Changes, Named};
use millpond::{Block, Device, Error, Pool, Request, Result, Stream};
use millpond_alloc_core::internal::lock;

use crate::streams::Handle;

/// `MILLPOND_PINNED`.
const PINNED: c_int = 1 << 16;

/// The head of a list that only grows, so that a lookup takes no lock. Its pools last as long as
/// the process, since tensors are still freed while it exits.
static FIRST: OnceLock<&'static Gpu> = OnceLock::new();

#[derive(Debug)]
pub(crate) struct Gpu {
    /// What C programs pass as `device`.
    key: c_int,
    pub(crate) cuda: &'static Cuda,
    pub(crate) device: &'static Device,
    pub(crate) pool: Pool,
    pub(crate) changes: Arc<Changes>,
    blocks: Mutex<HashMap<u64, Live, FixedState>>,
    next: OnceLock<&'static Self>,
}

#[derive(Debug)]
struct Live {
    block: Block,
    /// Other devices' streams that use it. Its pool cannot fence those, so its free waits.
    guests: Vec<(&'static Device, Stream)>,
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
        let gpu = Self { key, cuda, device, pool, changes, blocks, next };
        let (new, mut place) = (&*Box::leak(Box::new(gpu)), &FIRST);
        // Of two threads that race, the first to reach the end is kept.
        loop {
            match *place.get_or_init(|| new) {
                gpu if gpu.key == key => return Ok(gpu),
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
            return Ok(ptr::null_mut());
        } else if self.is_pinned() {
            return self.serve(&Request::new(size as u64));
        }
        let stream = self.own_stream(handle)?;
        if stream.is_in_unknown_capture()? {
            // The graph would go on using the block after its free.
            let why = "the stream is capturing a CUDA graph; call millpond_begin_capture first";
            return Err(Error::Unsupported(why.into()));
        }
        self.serve(&Request::new(size as u64).stream(stream.id()))
    }

    pub(crate) fn serve(&self, request: &Request) -> Result<*mut c_void> {
        let block = self.pool.allocate(request)?;
        let asked = |&address: &u64| request.address.map_or(address, NonZeroU64::get) == address;
        let Some(address) = block.address().filter(asked) else {
            self.pool.deallocate(block)?;
            return Err(Error::Unsupported("the pool cannot give that address".into()));
        };
        lock(&self.blocks).insert(address, Live { block, guests: Vec::new() });
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    }

    pub(crate) fn free(pointer: *mut c_void) -> Result<()> {
        let address = pointer.addr() as u64;
        let found = Self::opened().find_map(|gpu| Some((gpu, lock(&gpu.blocks).remove(&address)?)));
        let (gpu, live) = found.ok_or_else(|| unknown(pointer))?;
        match live.guests.iter().try_for_each(|&(device, stream)| device.synchronize(stream)) {
            Ok(()) => Ok(gpu.pool.deallocate(live.block)?),
            Err(error) => {
                lock(&gpu.blocks).insert(address, live);
                Err(error)
            }
        }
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
            let mut blocks = lock(&self.blocks);
            let live = blocks.get_mut(&(pointer.addr() as u64)).ok_or_else(|| unknown(pointer))?;
            if owner.device == self.device {
                let id = if self.is_pinned() { stream.pinned_id() } else { stream.id() };
                return self.pool.mark_used(&live.block, id);
            } else if !live.guests.contains(&(owner.device, stream.id())) {
                live.guests.push((owner.device, stream.id()));
            }
            return Ok(());
        }
        Err(Error::Invalid("the stream is not of the primary context of a device in use".into()))
    }

    pub(crate) fn own_stream(&self, handle: Handle) -> Result<Named<'_>> {
        handle.name(self.cuda)?.ok_or_else(|| {
            Error::Invalid(format!("the stream is not of {}'s primary context", self.device))
        })
    }
}

fn unknown(pointer: *mut c_void) -> Error {
    Error::Invalid(format!("no live block starts at {pointer:p}; was it freed already?"))
}
