//! Each device's default pool, with its live blocks by address.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use millpond::cuda::Cuda;
use millpond::cuda::cudarc::driver::sys::CUstream;
use millpond::cuda::handles::{Announced, Named};
use millpond::kit::AddressTable;
use millpond::{Device, Error, Pool, Request, Result, Stream};
use millpond_alloc_core::internal::lock;

use crate::driver::{driver, warn};

/// By ordinal. None if it could not be opened.
static GPUS: [OnceLock<Option<Gpu>>; 64] = [const { OnceLock::new() }; 64];

pub(crate) struct Gpu {
    ordinal: i32,
    cuda: &'static Cuda,
    pub(crate) pool: &'static Pool,
    blocks: AddressTable,
    captures: Mutex<HashMap<Stream, Announced>>,
}

impl Gpu {
    fn open(ordinal: i32) -> Result<Self> {
        let device = &*Box::leak(Box::new(Device::open(&format!("cuda:{ordinal}"))?));
        let (blocks, captures) = Default::default();
        Ok(Self {
            ordinal,
            cuda: Cuda::of(&**device)?,
            pool: device.default_pool()?,
            blocks,
            captures,
        })
    }

    fn opened() -> impl Iterator<Item = &'static Self> {
        GPUS.iter().filter_map(|gpu| gpu.get()?.as_ref())
    }

    /// That of the thread's context, if that is a primary one.
    pub(crate) fn current() -> Option<&'static Self> {
        let (mut context, mut ordinal, mut flags, mut is_active) = (0usize, 0i32, 0u32, 0i32);
        // SAFETY: the pointers are to locals.
        unsafe {
            (driver!(cuCtxGetCurrent(&raw mut context)) == 0 && context != 0).then_some(())?;
            let is_current = |gpu: &&Self| gpu.cuda.context().cu_ctx().addr() == context;
            Self::opened().find(is_current).or_else(|| {
                // Opening a device must not make a primary context that the program does without.
                let asked = driver!(cuCtxGetDevice(&raw mut ordinal)) == 0
                    && driver!(cuDevicePrimaryCtxGetState(
                        ordinal,
                        &raw mut flags,
                        &raw mut is_active
                    )) == 0;
                let slot = GPUS.get(ordinal as usize).filter(|_| asked && is_active != 0)?;
                let off = |why: &Error| {
                    warn(&format_args!("the driver allocates on cuda:{ordinal}: {why}"))
                };
                slot.get_or_init(|| Self::open(ordinal).inspect_err(off).ok())
                    .as_ref()
                    .filter(is_current)
            })
        }
    }

    /// The one that serves in place of this memory pool of the driver's.
    pub(crate) fn in_place_of(pool: usize) -> Option<&'static Self> {
        Self::opened().find(|gpu| {
            let mut default = 0usize;
            // SAFETY: the pointer is to a local.
            unsafe {
                driver!(cuDeviceGetDefaultMemPool(&raw mut default, gpu.ordinal)) == 0
                    && default == pool
            }
        })
    }

    pub(crate) fn holding(address: u64) -> Option<&'static Self> {
        Self::opened().find(|gpu| gpu.blocks.with(address, |_| ()).is_some())
    }

    /// Gives `None` for a stream of another device.
    ///
    /// # Safety
    /// The stream is alive, and this is the [current](Self::current) device.
    pub(crate) unsafe fn allocate(&self, size: usize, stream: CUstream) -> Result<Option<u64>> {
        // SAFETY: the caller vouches for the stream.
        let Some(stream) = unsafe { Named::new(self.cuda, stream) }? else { return Ok(None) };
        let block = self.pool.allocate(&Request::new(size as u64).stream(stream.id()))?;
        self.blocks
            .insert(block)
            .map(Some)
            .map_err(|_| Error::Corrupt("two blocks have one address".into()))
    }

    /// Frees a block once `stream`, if there is one, has come this far.
    ///
    /// # Safety
    /// The stream is alive, and not capturing.
    pub(crate) unsafe fn free(&self, address: u64, stream: Option<CUstream>) -> Result<()> {
        // A default stream is that of the current context, whichever device has the block.
        let is_current = Self::current().is_some_and(|gpu| gpu.ordinal == self.ordinal);
        // SAFETY: the caller vouches for the stream.
        let named = unsafe {
            let named =
                stream.filter(|_| is_current).map(|raw| Named::new(self.cuda, raw)).transpose()?;
            if let (Some(raw), None | Some(None)) = (stream, &named)
                && let code @ 1.. = driver!(cuStreamSynchronize(raw))
            {
                return Err(Error::Device(format!("cuStreamSynchronize failed with code {code}")));
            }
            named.flatten()
        };
        let block = self.blocks.remove(address).ok_or(Error::ForeignBlock)?;
        named.iter().try_for_each(|stream| self.pool.mark_used(&block, stream.id()))?;
        Ok(self.pool.deallocate(block)?)
    }

    /// Returns whether the capture is one that it did not know of.
    ///
    /// # Safety
    /// The stream is alive until [`end_capture`](Self::end_capture).
    pub(crate) unsafe fn begin_capture(&self, stream: CUstream) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let Ok(Some(stream)) = Named::new(self.cuda, stream) else { return false };
            stream
                .announce()
                .is_ok_and(|new| lock(&self.captures).insert(stream.id(), new).is_none())
        }
    }

    /// # Safety
    /// The stream is alive.
    pub(crate) unsafe fn end_capture(&self, stream: CUstream) {
        // SAFETY: the caller's promise is passed on.
        if let Ok(Some(stream)) = unsafe { Named::new(self.cuda, stream) } {
            lock(&self.captures).remove(&stream.id());
        }
    }
}
