//! The devices in use, each with its pool and its live blocks by address.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Mutex, RwLock};

use millpond::cuda::Cuda;
use millpond::cuda::handles::Named;
use millpond::kit::AddressTable;
use millpond::{Device, Error, Pool, Request, Result, Stream};
use millpond_alloc_core::internal::{lock, unpoisoned};

use crate::streams::Handle;

/// They last as long as the process, since tensors are still freed while it exits.
static OPENED: RwLock<BTreeMap<c_int, &'static Gpu>> = RwLock::new(BTreeMap::new());

#[derive(Debug)]
pub(crate) struct Gpu {
    device: Device,
    pub(crate) pool: Pool,
    blocks: AddressTable,
    /// Other devices' streams that use a block. Its pool cannot fence those, so its free waits.
    guests: Mutex<BTreeMap<u64, Vec<(&'static Gpu, Stream)>>>,
}

impl Gpu {
    pub(crate) fn open(index: c_int) -> Result<&'static Self> {
        if let Some(gpu) = unpoisoned(OPENED.read()).get(&index) {
            return Ok(gpu);
        } else if index < 0 {
            return Err(Error::Invalid(format!("{index} is not a device's index")));
        }
        let device = Device::open(&format!("cuda:{index}"))?;
        let pool = device.default_pool()?.clone();
        let (blocks, guests) = Default::default();
        let gpu = Self { device, pool, blocks, guests };
        Ok(unpoisoned(OPENED.write()).entry(index).or_insert_with(|| Box::leak(Box::new(gpu))))
    }

    pub(crate) fn opened() -> Vec<&'static Self> {
        unpoisoned(OPENED.read()).values().copied().collect()
    }

    /// The device with a live block that starts at `pointer`. Devices share one address space.
    pub(crate) fn holding(pointer: *mut c_void) -> Result<&'static Self> {
        let holds = |gpu: &&Self| gpu.blocks.with(pointer.addr() as u64, |_| ()).is_some();
        unpoisoned(OPENED.read()).values().copied().find(holds).ok_or_else(|| unknown(pointer))
    }

    /// Null for no bytes.
    pub(crate) fn allocate(&self, size: usize, handle: Handle) -> Result<*mut c_void> {
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        let stream = self.own_stream(handle)?;
        if stream.is_in_unknown_capture()? {
            // The graph would go on using the block after its free.
            let why = "the stream is capturing a CUDA graph; call millpond_begin_capture first";
            return Err(Error::Unsupported(why.into()));
        }
        let request = Request::new(size as u64).stream(stream.id());
        match self.blocks.insert(self.pool.allocate(&request)?) {
            Ok(address) => Ok(ptr::without_provenance_mut(address as usize)),
            Err(block) => {
                self.pool.deallocate(block)?;
                Err(Error::Device("the block has no address of its own".into()))
            }
        }
    }

    pub(crate) fn free(&self, pointer: *mut c_void) -> Result<()> {
        let address = pointer.addr() as u64;
        let guests = lock(&self.guests).get(&address).cloned();
        if let Some(guests) = guests {
            guests.iter().try_for_each(|&(gpu, stream)| gpu.device.synchronize(stream))?;
            lock(&self.guests).remove(&address);
        }
        Ok(self.pool.deallocate(self.blocks.remove(address).ok_or_else(|| unknown(pointer))?)?)
    }

    pub(crate) fn record_stream(&self, pointer: *mut c_void, handle: Handle) -> Result<()> {
        let address = pointer.addr() as u64;
        if let Some(stream) = self.stream(handle)? {
            let marked = self.blocks.with(address, |block| self.pool.mark_used(block, stream.id()));
            return marked.ok_or_else(|| unknown(pointer))?;
        }
        for gpu in Self::opened() {
            let Some(stream) = gpu.stream(handle)?.map(|stream| stream.id()) else { continue };
            let mut guests = lock(&self.guests);
            let guests = guests.entry(address).or_default();
            if !guests.iter().any(|&(other, known)| ptr::eq(other, gpu) && known == stream) {
                guests.push((gpu, stream));
            }
            return Ok(());
        }
        Err(Error::Invalid("the stream is not of the primary context of a device in use".into()))
    }

    pub(crate) fn close_stream(&self, handle: Handle) -> Result<()> {
        handle.close(Cuda::of(&*self.device)?)
    }

    pub(crate) fn own_stream(&self, handle: Handle) -> Result<Named<'_>> {
        self.stream(handle)?.ok_or_else(|| {
            Error::Invalid(format!("the stream is not of {}'s primary context", self.device))
        })
    }

    fn stream(&self, handle: Handle) -> Result<Option<Named<'_>>> {
        handle.name(Cuda::of(&*self.device)?)
    }
}

fn unknown(pointer: *mut c_void) -> Error {
    Error::Invalid(format!("no live block starts at {pointer:p}; was it freed already?"))
}
