//! The functions that show where a pool's bytes are.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use millpond::PagingMode;
use millpond_alloc_core::ExtentState;

use crate::api::required;
use crate::gpu::Gpu;
use crate::groups::Group;
use crate::status::{Status, report};

/// `millpond_extent`.
#[derive(Debug)]
#[repr(C)]
struct Extent {
    address: u64,
    size: u64,
    state: u64,
    group: u64,
}

/// `millpond_change`.
#[derive(Debug)]
#[repr(C)]
struct Change {
    address: u64,
    bytes: i64,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_get_stats(device: c_int, stats: *mut u64, size: usize) -> Status {
    report(|| {
        let into = required(stats, "stats")?.cast::<u8>();
        let gpu = Gpu::open(device)?;
        let stats = gpu.pool.stats();
        // The fields of `millpond_stats`, which grows only at its end.
        let fields = [
            stats.reserved,
            stats.live,
            stats.padding,
            stats.pending,
            stats.held,
            stats.cached,
            stats.peak_reserved,
            stats.peak_live,
            stats.active,
            stats.allocations,
            stats.frees,
            stats.hits,
            stats.failures,
            stats.device_calls,
            stats.planned,
            stats.limit.unwrap_or(u64::MAX),
            match stats.paging {
                PagingMode::Stitch => 1,
                PagingMode::Move => 2,
                _ => 3,
            },
            if gpu.is_pinned() { stats.reserved } else { gpu.device.budget()?.reserved() },
            stats.paused.is_some().into(),
            stats.paused.unwrap_or(0),
            stats.host,
        ];
        let known = size.min(size_of_val(&fields));
        // SAFETY: the caller lends `size` bytes, and `fields` has at least `known`.
        unsafe {
            into.write_bytes(0, size);
            into.copy_from_nonoverlapping(NonNull::from(&fields).cast(), known);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_reset_peaks(device: c_int) -> Status {
    report(|| Gpu::open(device).map(|gpu| gpu.pool.reset_peaks()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_list_freed(
    device: c_int,
    visit: Option<unsafe extern "C" fn(*mut c_void, &Extent)>,
    user: *mut c_void,
) -> Status {
    report(|| {
        let visit = visit.ok_or_else(|| millpond::Error::Invalid("`visit` is null".into()))?;
        let (snapshot, groups) = (Gpu::open(device)?.pool.snapshot()?, Group::numbers());
        for region in &snapshot.regions {
            for extent in &region.extents {
                let state = match extent.state {
                    ExtentState::Live => continue,
                    ExtentState::Pending => 1,
                    ExtentState::Held => 2,
                    _ => 3,
                };
                let group = extent.capture.and_then(|id| groups.get(&id).copied()).unwrap_or(0);
                let address = region.address.unwrap_or(0) + extent.offset;
                // SAFETY: the caller vouches for the function and its argument.
                unsafe { visit(user, &Extent { address, size: extent.size, state, group }) };
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_next_change(device: c_int, change: *mut Change) -> Status {
    report(|| {
        let into = required(change, "change")?;
        let next = Gpu::open(device)?.changes.pop();
        let (address, bytes) = next.map_or((0, 0), |change| {
            (change.address, change.size.cast_signed() * if change.is_taken { 1 } else { -1 })
        });
        // SAFETY: the caller lends it for writing.
        unsafe { into.write(Change { address, bytes }) };
        Ok(())
    })
}
