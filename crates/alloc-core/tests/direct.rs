//! The direct allocator and the null device, when work is queued or the device fails.

use millpond_alloc_core::null::Call;
use millpond_alloc_core::{
    Allocator, Backend, Direct, Error, ExtentState, Handle, NullDevice, Paging, Request, Result,
    Stream,
};

const PAGE: u64 = 2 << 20;

#[test]
fn a_freed_region_waits_for_every_stream_that_used_it() -> Result<()> {
    let device = NullDevice::builder().manual_fences().build()?;
    let (direct, other) = (Direct::new(&device), device.create_stream()?);
    let block = direct.allocate(&Request::new(1024))?;
    direct.mark_used(&block, other)?;
    direct.deallocate(block)?;
    assert_eq!((device.counts().reserved, device.counts().waits), (0, 2));
    Ok(())
}

#[test]
fn a_full_device_waits_for_no_more_fences_than_it_needs() -> Result<()> {
    let device = NullDevice::builder().manual_fences().capacity(2048).build()?;
    let (direct, request) = (Direct::new(&device), Request::new(1024));
    let blocks = [direct.allocate(&request)?, direct.allocate(&request)?];
    // Regions freed during a freeze are left pending when it ends.
    direct.freeze()?;
    for block in blocks {
        direct.deallocate(block)?;
    }
    direct.unfreeze();
    let _live = direct.allocate(&request)?;
    assert_eq!((device.counts().waits, direct.stats().pending), (1, 1024));
    Ok(())
}

#[test]
fn a_failed_zeroing_leaks_nothing() -> Result<()> {
    let fail = |call| match call {
        Call::Transfer(_) => Err(Error::Device("no".into())),
        _ => Ok(()),
    };
    let device = NullDevice::builder().on_call(fail).build()?;
    let direct = Direct::new(&device);
    assert!(matches!(direct.allocate_zeroed(&Request::new(64)), Err(Error::Device(_))));
    assert_eq!((direct.stats().active, device.counts().reserved), (0, 0));
    Ok(())
}

#[test]
fn a_lost_device_is_not_out_of_memory_and_still_takes_frees() -> Result<()> {
    let device = NullDevice::builder().manual_fences().build()?;
    let direct = Direct::new(&device);
    let block = direct.allocate(&Request::new(64))?;
    device.lose();
    assert!(matches!(direct.allocate(&Request::new(64)), Err(Error::DeviceLost(_))));
    direct.deallocate(block)?;
    drop(direct);
    assert_eq!(device.counts().reserved, 0);
    Ok(())
}

#[test]
fn the_null_device_holds_its_users_to_the_rules_of_handles() -> Result<()> {
    let device =
        NullDevice::builder().anonymous(false).capacity(3 * PAGE).max_regions(1).build()?;
    let range = device.reserve(8 * PAGE)?;
    assert!(matches!(device.reserve(PAGE), Err(Error::DeviceFull(_))));
    let handle = device.create(2 * PAGE)?;
    assert!(device.create(1).is_err());
    assert!(matches!(device.create(2 * PAGE), Err(Error::DeviceFull(_))));
    // SAFETY: the null device touches no memory.
    unsafe {
        let fill = |offset, len| device.fill(range.at(offset), len, 0, Stream::DEFAULT);
        device.map(range.at(0), handle)?;
        assert!(fill(0, 1).is_err(), "it is not accessible yet");
        assert!(device.set_access(range.at(0), 3 * PAGE).is_err());
        device.set_access(range.at(0), 2 * PAGE)?;
        assert!(fill(PAGE, PAGE).is_ok() && fill(PAGE, PAGE + 1).is_err());
        assert!(device.map(range.at(PAGE), handle).is_err());
        assert!(device.map(range.at(4 * PAGE), Handle::new(handle.id, PAGE)).is_err());
        assert!(device.unmap(range.at(PAGE), PAGE).is_err());
        device.destroy(handle);
        assert_eq!(device.counts().reserved, 2 * PAGE, "a mapping keeps it");
        device.unmap(range.at(0), 2 * PAGE)?;
    }
    assert_eq!((device.counts().reserved, device.create(PAGE)?.id), (0, handle.id));
    Ok(())
}

#[test]
fn anonymous_pages_of_the_null_device_can_be_divided() -> Result<()> {
    let device = NullDevice::builder().anonymous(true).build()?;
    let range = device.reserve(8 * PAGE)?;
    // SAFETY: the null device touches no memory.
    unsafe {
        device.map(range.at(0), device.create(2 * PAGE)?)?;
        assert!(device.unmap(range.at(PAGE), 2 * PAGE).is_err());
        device.remap(range.at(0), range.at(5 * PAGE), PAGE)?;
    }
    let backed = [0, 1, 4, 5].map(|page| device.is_backed(range.id(), page * PAGE, PAGE));
    assert_eq!((backed, device.counts().reserved), ([false, true, false, true], 2 * PAGE));
    Ok(())
}

#[test]
fn a_snapshot_and_a_report_show_labels() -> Result<()> {
    let direct = Direct::new(NullDevice::builder().capacity(4096).build()?);
    let kept = direct.allocate(&Request::new(3000).label("weights"))?;
    let freed = direct.allocate(&Request::new(1024))?;
    let Err(Error::OutOfMemory(report)) = direct.allocate(&Request::new(1)) else {
        panic!("it fitted");
    };
    assert_eq!(report.largest_label, Some(("weights".into(), 3000)));
    direct.freeze()?;
    direct.deallocate(freed)?;
    let extents = direct.snapshot()?.regions.into_iter().flat_map(|region| region.extents);
    let found: Vec<_> = extents.map(|extent| (extent.size, extent.state, extent.label)).collect();
    let expected =
        [(3072, ExtentState::Live, Some("weights".into())), (1024, ExtentState::Held, None)];
    assert_eq!(found, expected);
    Ok(direct.deallocate(kept)?)
}
