//! The first seam: what a device can do.

use std::any::Any;
use std::fmt::Debug;
use std::ptr;
use std::sync::Arc;

use crate::{Error, Facts, Fence, Location, Paging, Region, Result, Sharing, Span, Stream};

/// One device's raw memory, copies and fences.
///
/// A back end for plain host memory needs only [`facts`](Self::facts),
/// [`acquire`](Self::acquire) and [`release`](Self::release): by default, bytes move through the
/// region's host pointer, and no work is ever queued. Sizes and lengths are never zero.
/// Report failures as errors: a panic may leak the memory that the call concerned.
///
/// Transfers, `is_idle`, `record`, `poll` and `wait` are called under no lock, so they may run callbacks that
/// use a pool. A pool makes one call at a time that takes, maps or gives back memory.
///
/// # Safety
/// - The facts are true and never change.
/// - A region is valid until it is released, overlaps no other, and is as large and as aligned as
///   was asked. With [`Facts::host_access`], each has a host pointer.
/// - Transfers touch only the bytes that they name, and take effect in stream order.
/// - A fence passes only when all work queued before it on its stream has finished.
///   `record`, `order`, `synchronize`, `is_idle` and `is_finished` keep their word too.
/// - Once a call has failed with [`Error::DeviceLost`], callers take all queued work to have
///   ended, and release regions without their fences. A back end whose work may go on waits for
///   it, either before it reports the loss or in [`release`](Self::release).
/// - A region made by others, with only an address, is worked on by that address or refused.
pub unsafe trait Backend: Any + Debug + Send + Sync {
    /// The device's fixed facts.
    fn facts(&self) -> &Facts;

    /// The bytes that the device could still give, if it can tell.
    fn free_bytes(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Takes a region of exactly `size` bytes, a multiple of the device's alignment. Its address
    /// and host pointer, if it has them, are multiples of `align`, a power of two.
    ///
    /// Fails with [`Error::DeviceFull`] when the device has no room.
    fn acquire(&self, size: u64, align: u64) -> Result<Region>;

    /// Gives back a region or an address range.
    ///
    /// # Safety
    /// The region came from this back end, and neither the host nor queued work will touch it. A
    /// range has no mappings left, unless the device is lost.
    unsafe fn release(&self, region: Region);

    /// Hears that a pool was trimmed, and has freed so many bytes of its bookkeeping. Memory that lies in
    /// another allocator's cache should now go back to the system.
    fn after_trim(&self, _heap_bytes: u64) {}

    /// The device's virtual memory, if it has any.
    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    /// Its calls for sharing memory with other processes, if it has any.
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }

    /// Copies bytes to the host, after the work queued on `stream`, and waits for them.
    ///
    /// # Safety
    /// The bytes lie in backed memory of this back end, are initialised, and nothing writes them
    /// except work already ordered before this call.
    unsafe fn read(&self, from: Location<'_>, into: &mut [u8], stream: Stream) -> Result<()> {
        let from = host_after(self, from, stream)?;
        // SAFETY: the caller vouches for the source, which an exclusive slice cannot overlap.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Copies bytes from the host, in order on `stream`. `bytes` is not touched after the return.
    ///
    /// # Safety
    /// The target lies in backed memory of this back end, and nothing else touches it except work
    /// ordered before or after this call.
    unsafe fn write(&self, to: Location<'_>, bytes: &[u8], stream: Stream) -> Result<()> {
        let to = host_after(self, to, stream)?;
        // SAFETY: the caller has the target to itself, so `bytes` does not overlap it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Copies `len` bytes within the device, in order on `stream`.
    ///
    /// # Safety
    /// As for [`read`](Self::read) and [`write`](Self::write), and the two ranges are disjoint.
    unsafe fn copy(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        len: u64,
        stream: Stream,
    ) -> Result<()> {
        let from = host_after(self, from, stream)?;
        let to = to.host().ok_or_else(no_host_access)?;
        // SAFETY: the caller vouches for both ranges; host memory's lengths fit `usize`.
        unsafe { ptr::copy_nonoverlapping(from, to.as_ptr(), len as usize) };
        Ok(())
    }

    /// Copies the bytes of another back end's span straight to `to`, after the work on the span's
    /// streams and on `stream`, and waits for them. Returns `false`, having done nothing, if it
    /// has no direct way; the bytes then go through the host.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn copy_from_peer(
        &self,
        _from: &Span<'_>,
        _to: Location<'_>,
        _stream: Stream,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Sets `len` bytes to `byte`, in order on `stream`.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    unsafe fn fill(&self, to: Location<'_>, len: u64, byte: u8, stream: Stream) -> Result<()> {
        let to = host_after(self, to, stream)?;
        // SAFETY: the caller vouches for the target; host memory's lengths fit `usize`.
        unsafe { ptr::write_bytes(to, byte, len as usize) };
        Ok(())
    }

    /// Opens another stream. A device with a single queue returns the default one.
    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream::DEFAULT)
    }

    /// Says that no more work will be queued on `stream`. Its fences stay valid, and
    /// [`record`](Self::record) goes on answering for it without touching the native stream.
    fn close_stream(&self, _stream: Stream) {}

    /// Whether `stream` is closed and known to have finished its work. Makes no driver call.
    fn is_finished(&self, _stream: Stream) -> bool {
        false
    }

    /// Whether all work queued on `stream` so far has finished. It never blocks, and answers `false`
    /// if it cannot tell, or may not touch the stream.
    fn is_idle(&self, _stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// Whether the device records the work of `stream` in the same graph as that of `origin`, as
    /// after a wait for an event of the capture. It is asked only while a capture's scope is open.
    fn is_forked(&self, _stream: Stream, _origin: Stream) -> bool {
        false
    }

    /// A fence after all work queued on `stream` so far, or `None` if that is known to be done.
    fn record(&self, _stream: Stream) -> Result<Option<Fence>> {
        Ok(None)
    }

    /// Whether `fence` has passed. Never blocks.
    fn poll(&self, _fence: Fence) -> Result<bool> {
        Ok(true)
    }

    /// Blocks until `fence` has passed.
    ///
    /// Fails with [`Error::Recording`] if its work is not submitted yet, so that it never could.
    fn wait(&self, _fence: Fence) -> Result<()> {
        Ok(())
    }

    /// Makes later work on `stream` start after `fence`. By default the host waits for it.
    fn order(&self, _stream: Stream, fence: Fence) -> Result<()> {
        self.wait(fence)
    }

    /// Blocks until all work queued on `stream` has finished.
    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.record(stream)?.map_or(Ok(()), |fence| self.wait(fence))
    }
}

/// Anything that holds a back end: an `Arc` of one, or the facade's `Device`.
pub trait ToBackend {
    /// Another handle to the same back end.
    fn to_backend(&self) -> Arc<dyn Backend>;
}

impl<B: Backend> ToBackend for Arc<B> {
    fn to_backend(&self) -> Arc<dyn Backend> {
        self.clone()
    }
}

impl ToBackend for Arc<dyn Backend> {
    fn to_backend(&self) -> Arc<dyn Backend> {
        self.clone()
    }
}

impl<T: ToBackend + ?Sized> ToBackend for &T {
    fn to_backend(&self) -> Arc<dyn Backend> {
        (**self).to_backend()
    }
}

/// The host pointer to `at`, once `stream` has finished with it.
fn host_after<B: Backend + ?Sized>(
    backend: &B,
    at: Location<'_>,
    stream: Stream,
) -> Result<*mut u8> {
    let pointer = at.host().ok_or_else(no_host_access)?;
    backend.synchronize(stream)?;
    Ok(pointer.as_ptr())
}

pub(crate) fn no_host_access() -> Error {
    Error::Unsupported("the host cannot reach this memory directly; copy it instead".into())
}
