//! The functions that share blocks between processes, and the blocks that only they make.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock};

use millpond::kit::Span;
use millpond::share::{Export, Import};
use millpond::{AllocGuard, Device, Error, Request, Result};
use millpond_alloc_core::internal::{lock, pausing};

use crate::api::{answer, required};
use crate::gpu::{Gpu, Live, unknown};
use crate::status::{Status, report};
use crate::streams::Handle;

/// `MILLPOND_SHAREABLE_HOST`.
pub(crate) const HOST: c_int = 1 << 15;

/// The blocks that are in no GPU's pool, by address.
static OTHERS: Mutex<BTreeMap<usize, Other>> = Mutex::new(BTreeMap::new());

enum Other {
    Host(Arc<AllocGuard>, Option<Export>),
    Imported { device: Device, _import: Import },
}

/// A GPU block's export, and where the block goes at its free.
#[derive(Debug)]
pub(crate) struct Exported(Export, Arc<Heir>);

#[derive(Debug)]
struct Heir(&'static Gpu, OnceLock<Live>);

impl Exported {
    /// Keeps a freed block until the last importer is gone.
    pub(crate) fn bequeath(self, live: Live) {
        self.1.1.get_or_init(|| live);
    }
}

impl Drop for Heir {
    fn drop(&mut self) {
        // A pool refuses only a block that is not its own.
        self.1.take().map(|live| self.0.let_go(live, &[]));
    }
}

fn keep(address: Option<u64>, other: Other) -> *mut c_void {
    let Some(address) = address else { return ptr::null_mut() };
    lock(&OTHERS).insert(address as usize, other);
    ptr::with_exposed_provenance_mut(address as usize)
}

pub(crate) fn allocate_on_host(size: usize) -> Result<*mut c_void> {
    let block =
        AllocGuard::new(Device::open("cpu")?.shareable_pool()?, &Request::new(size as u64))?;
    Ok(keep(block.location().and_then(|at| at.address()), Other::Host(Arc::new(block), None)))
}

pub(crate) fn has(pointer: *mut c_void) -> bool {
    lock(&OTHERS).contains_key(&pointer.addr())
}

pub(crate) fn free(pointer: *mut c_void) -> Result<()> {
    let other = lock(&OTHERS).remove(&pointer.addr()).ok_or_else(|| unknown(pointer))?;
    // Nobody says which streams use an import, and its pages are about to be unmapped.
    let waited = match &other {
        Other::Imported { device, .. } if Gpu::opened().any(|gpu| gpu.device == device) => {
            pausing(&**device).and_then(|device| device.synchronize_all())
        }
        _ => Ok(()),
    };
    match waited {
        Ok(()) | Err(Error::DeviceLost(_)) => Ok(()),
        failed => {
            lock(&OTHERS).insert(pointer.addr(), other);
            failed
        }
    }
}

fn handle_of(export: &Export, outlasts_free: bool) -> Result<String> {
    outlasts_free.then(|| export.expect_import()).transpose().map(|_| export.handle().into())
}

fn export(pointer: *mut c_void, stream: Handle, outlasts_free: bool) -> Result<String> {
    match lock(&OTHERS).get_mut(&pointer.addr()) {
        Some(Other::Host(block, export)) => {
            // SAFETY: the pool made the block, which its owner keeps. No byte is read through the span.
            let new =
                || unsafe { Export::new(&Span::new(&**block.allocator(), block), block.clone()) };
            let one = export.take().map_or_else(new, Ok)?;
            return handle_of(export.insert(one), outlasts_free);
        }
        Some(Other::Imported { .. }) => {
            let why = "an imported block cannot be exported; pass its handle on, or copy it";
            return Err(Error::Unsupported(why.into()));
        }
        None => {}
    }
    let gpu = Gpu::holding(pointer)?;
    let stream = gpu.own_stream(stream)?;
    stream.check_not_capturing()?;
    gpu.with_live(pointer, |Live { block, exported, .. }| {
        // SAFETY: the pool made the block, and no byte is read through the span.
        let span = unsafe { Span::new(&*gpu.pool, block) };
        let Exported(export, _) = match exported {
            Some(exported) => exported,
            None => {
                let heir = Arc::new(Heir(gpu, OnceLock::new()));
                // SAFETY: the heir gets the block at its free, and it is not resized from now on.
                exported.insert(Exported(unsafe { Export::new(&span, heir.clone()) }?, heir))
            }
        };
        gpu.pool.mark_used(block, stream.id())?;
        export.follow(&span).and_then(|()| handle_of(export, outlasts_free))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_export(
    pointer: *mut c_void,
    stream: Handle,
    outlasts_free: c_int,
    handle: *mut c_char,
) -> Status {
    report(|| {
        let out = required(handle, "handle")?;
        // SAFETY: the caller lends room for a handle, which is shorter than the header says.
        let set = |text: &str| unsafe {
            out.copy_from_nonoverlapping(NonNull::from(text).cast(), text.len());
            out.add(text.len()).write(0);
        };
        set("");
        export(pointer, stream, outlasts_free != 0).map(|text| set(&text))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_import(
    device: c_int,
    handle: *const c_char,
    pointer: *mut *mut c_void,
    size: *mut usize,
) -> Status {
    let text = || -> Result<_> {
        // SAFETY: the caller lends a C string.
        Ok(unsafe { CStr::from_ptr(required(handle.cast_mut(), "handle")?.as_ptr()) }
            .to_string_lossy())
    };
    if pointer.is_null() {
        return report(|| Import::acknowledge(&text()?));
    }
    let import = || {
        let device =
            if device == HOST { Device::open("cpu")? } else { Gpu::open(device)?.device.clone() };
        // SAFETY: a free waits for the device.
        let import = unsafe { Import::new(&device, &text()?) }?;
        // SAFETY: the caller lends it for writing.
        NonNull::new(size).inspect(|size| unsafe { size.write(import.size() as usize) });
        let address = import.location().and_then(|at| at.address());
        Ok(keep(address, Other::Imported { device, _import: import }))
    };
    // SAFETY: the caller lends it for writing.
    unsafe { answer(pointer, "pointer", import) }
}
