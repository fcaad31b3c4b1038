//! A driver that fails, made by replacing some of a real one's functions.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use millpond::vulkan::{Adopted, Vulkan, ash, ash::vk};
use millpond::{Backend, Error, Pool, Storage, Stream};

use crate::harness::{Outcome, on};
use crate::work::Work;

/// A second back end on the device of `owner`, with `replaced` in place of the driver's functions.
///
/// # Safety
/// Each function has the signature of its name. `owner` outlives the result, and is not used
/// meanwhile.
unsafe fn with_functions(
    owner: &Vulkan,
    replaced: &[(&CStr, *const c_void)],
) -> Outcome<Arc<Vulkan>> {
    let (instance, handle) = (owner.instance(), owner.device().handle());
    let load = |name: &CStr| match replaced.iter().find(|(known, _)| *known == name) {
        Some(&(_, function)) => function,
        // SAFETY: the device is live, and of this instance.
        None => unsafe { instance.get_device_proc_addr(handle, name.as_ptr()) }
            .map_or(std::ptr::null(), |function| function as *const c_void),
    };
    // SAFETY: the caller vouches for the signatures.
    let device = unsafe { ash::Device::load_with(load, handle) };
    let (physical, family) = (owner.physical_device(), owner.queue_family());
    let handles = Adopted::new(instance, physical, &device, family, owner.with_queue(|q| q)?);
    // SAFETY: the caller vouches for the owner.
    Ok(unsafe { Vulkan::builder().force_staging().adopt(handles) }?)
}

#[test]
fn a_read_fails_when_a_lost_device_ends_its_wait() {
    /// After a loss every wait may succeed, with the timeline at its end or where it stopped.
    unsafe extern "system" fn stuck<const AT: u64>(
        _: vk::Device,
        _: vk::Semaphore,
        to: *mut u64,
    ) -> vk::Result {
        // SAFETY: Vulkan's callers pass a place for the value.
        unsafe { to.write(AT) };
        vk::Result::SUCCESS
    }
    for value in [stuck::<{ u64::MAX }> as *const c_void, stuck::<0> as *const c_void] {
        on([Vulkan::builder()], |owner| {
            // SAFETY: the signature is right, and the owner is left alone. The driver's real wait
            // ends the work on the region before its release.
            let read = unsafe {
                let lost = with_functions(owner, &[(c"vkGetSemaphoreCounterValue", value)])?;
                let region = lost.acquire(1024, 64)?;
                lost.fill(region.at(0), 4, 7, Stream::DEFAULT)?;
                let read = lost.read(region.at(0), &mut [0; 4], Stream::DEFAULT);
                lost.release(region);
                read
            };
            assert!(matches!(read, Err(Error::DeviceLost(_))), "{read:?}");
            Ok(())
        });
    }
}

#[test]
fn a_batch_that_cannot_be_ended_frees_nothing_under_earlier_work() {
    static REAL: std::sync::OnceLock<vk::PFN_vkEndCommandBuffer> = std::sync::OnceLock::new();
    static FAILING: AtomicBool = AtomicBool::new(false);
    unsafe extern "system" fn end(commands: vk::CommandBuffer) -> vk::Result {
        match REAL.get().filter(|_| !FAILING.load(SeqCst)) {
            // SAFETY: the caller's promise is passed on.
            Some(real) => unsafe { real(commands) },
            None => vk::Result::ERROR_OUT_OF_HOST_MEMORY,
        }
    }
    on([Vulkan::builder()], |owner| {
        REAL.get_or_init(|| owner.device().fp_v1_0().end_command_buffer);
        // SAFETY: the signature is right, and the owner's queue is used only after this is dropped.
        let vulkan = unsafe { with_functions(owner, &[(c"vkEndCommandBuffer", end as _)]) }?;
        let (work, pool) = (Work::new(owner)?, Pool::builder(&vulkan).build()?);
        let input = Storage::from_slice(&pool, &[1u8; 64])?;
        let mut gate = vulkan.submission();
        gate.wait_for(work.gate, 1);
        // SAFETY: there are no commands, and the gate is a live timeline.
        unsafe { gate.submit(&[]) }?;
        let output = input.deep_copy()?;
        assert!(!vulkan.poll(vulkan.record(Stream::DEFAULT)?.ok_or("nothing is queued")?)?);
        let mut other = Storage::from_slice(&pool, &[2u8; 64])?;
        FAILING.store(true, SeqCst);
        assert!(matches!(other.to_bytes(), Err(Error::DeviceLost(_))));
        assert!(matches!(other.fill(0u8), Err(Error::DeviceLost(_))));

        // Validation objects if a buffer is destroyed while the gate still holds its copy.
        thread::scope(|scope| {
            scope.spawn(move || drop((input, output, other, pool, vulkan)));
            thread::sleep(Duration::from_millis(200));
            work.open();
        });
        Ok(())
    });
}
