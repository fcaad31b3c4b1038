//! Plain, stream-ordered and virtual memory.

use cudarc::driver::sys::{CUdevice_attribute, CUmemPool_attribute};

use super::*;

const PAGE: usize = 2 << 20;
/// `CUmemAllocationProp` for device 0, as words, since its fields differ between CUDA versions.
const PROPERTIES: [u64; 4] = [1, 1, 0, 0];

fn create(size: usize) -> u64 {
    get!(cuMemCreate(size, PROPERTIES.as_ptr().cast(), 0))
}

fn grant(start: u64, size: usize, flags: u32) {
    ok!(cuMemSetAccess(start, size, [1, 0, flags].as_ptr().cast(), 1));
}

/// Four pages of addresses with one handle mapped at the first two.
fn mapped() -> (u64, u64) {
    let (start, handle) = (get!(cuMemAddressReserve(4 * PAGE, 0, 0, 0)), create(2 * PAGE));
    ok!(cuMemMap(start, 2 * PAGE, 0, handle, 0));
    (start, handle)
}

#[test]
fn bytes_survive_a_round_trip_across_chunks() {
    let rig = Rig::new();
    let data: Vec<u32> = (0..50_001).collect();
    let slice = rig.stream().clone_htod(&data).unwrap();
    assert_eq!(rig.stream().clone_dtoh(&slice.slice(3..)).unwrap(), data[3..]);
}

#[test]
fn overruns_and_double_frees_are_violations() {
    let rig = Rig::new();
    breaks!(rig, 1, "overrun", cuMemsetD8_v2(rig.memory, 0, 17));
    ok!(cuMemFree_v2(rig.memory));
    breaks!(rig, 1, "live allocation", cuMemFree_v2(rig.memory));
    breaks!(rig, 1, "nothing is mapped", cuMemsetD8_v2(rig.memory, 0, 1));
}

#[test]
fn nothing_is_freed_or_unmapped_under_queued_work() {
    let rig = Rig::new();
    let ((start, _), pinned) = (mapped(), get!(cuMemHostAlloc(16, 0)));
    grant(start, 2 * PAGE, 3);
    rig.fill(1, rig.a);
    ok!(cuMemcpyHtoDAsync_v2(start, pinned, 16, rig.a));
    breaks!(rig, 1, "queued work", cuMemFree_v2(rig.memory));
    breaks!(rig, 1, "queued work", cuMemFreeHost(pinned));
    breaks!(rig, 1, "queued work", cuMemUnmap(start, 2 * PAGE));
    ok!(cuStreamSynchronize(rig.a));
    ok!(cuMemUnmap(start, 2 * PAGE));
}

#[test]
fn work_that_runs_after_an_ordered_free_fails_the_device() {
    let rig = Rig::new();
    let address = get!(cuMemAllocAsync(16, rig.a));
    ok!(cuMemsetD8Async(address, 0, 16, rig.b));
    ok!(cuMemFreeAsync(address, rig.a));
    ok!(cuStreamSynchronize(rig.a));
    breaks!(rig, 700, "cuMemsetD8Async ran", cuStreamSynchronize(rig.b));
    assert_eq!(raw!(cuMemAlloc_v2(&mut 0, 8)), 700);
}

#[test]
fn capacity_runs_out_but_a_stream_reuses_what_it_freed() {
    let rig = Rig::new();
    rig.controls().set_capacity(0, 116);
    let address = get!(cuMemAllocAsync(100, rig.a));
    ok!(cuMemFreeAsync(address, rig.a));
    assert_eq!(raw!(cuMemAlloc_v2(&mut 0, 1)), 2);
    ok!(cuMemAllocAsync(&mut 0, 100, rig.a));
}

#[test]
fn a_pool_keeps_its_release_threshold() {
    let _rig = Rig::new();
    let (pool, mut set, mut got) = (get!(cuDeviceGetDefaultMemPool(0)), u64::MAX, 0_u64);
    let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    ok!(cuMemPoolSetAttribute(pool, threshold, (&raw mut set).cast()));
    ok!(cuMemPoolGetAttribute(pool, threshold, (&raw mut got).cast()));
    assert_eq!(got, u64::MAX);
}

#[test]
fn a_mapping_is_granular_at_offset_zero_in_free_reserved_addresses() {
    let rig = Rig::new();
    let (start, handle) = mapped();
    let spare = start + 2 * PAGE as u64;
    breaks!(rig, 1, "multiple", cuMemCreate(&mut 0, 4096, PROPERTIES.as_ptr().cast(), 0));
    breaks!(rig, 1, "multiple", cuMemMap(spare + 4096, PAGE, 0, handle, 0));
    breaks!(rig, 1, "offset", cuMemMap(spare, PAGE, PAGE, handle, 0));
    breaks!(rig, 1, "already mapped", cuMemMap(start + PAGE as u64, PAGE, 0, handle, 0));
    breaks!(rig, 1, "reserved range", cuMemMap(spare + PAGE as u64, 2 * PAGE, 0, handle, 0));
}

#[test]
fn mappings_and_ranges_go_whole() {
    let rig = Rig::new();
    let (start, _) = mapped();
    breaks!(rig, 1, "whole mappings", cuMemUnmap(start, PAGE));
    breaks!(rig, 1, "whole mappings", cuMemUnmap(start, 3 * PAGE));
    breaks!(rig, 1, "still has mappings", cuMemAddressFree(start, 4 * PAGE));
    ok!(cuMemUnmap(start, 2 * PAGE));
    breaks!(rig, 1, "whole range", cuMemAddressFree(start, 2 * PAGE));
    ok!(cuMemAddressFree(start, 4 * PAGE));
}

#[test]
fn a_moved_page_keeps_its_bytes_but_not_its_rights() {
    let rig = Rig::new();
    let (start, handle) = mapped();
    grant(start, 2 * PAGE, 3);
    ok!(cuMemsetD8_v2(start, 5, 1));
    ok!(cuCtxSynchronize());
    ok!(cuMemUnmap(start, 2 * PAGE));
    let moved = start + PAGE as u64;
    ok!(cuMemMap(moved, 2 * PAGE, 0, handle, 0));
    breaks!(rig, 1, "no access right", cuMemcpyDtoD_v2(rig.memory, moved, 1));
    grant(moved, 2 * PAGE, 1);
    breaks!(rig, 1, "no access right", cuMemsetD8_v2(moved, 0, 1));
    assert_eq!(peek(moved), 5);
}

#[test]
fn a_released_handle_lasts_until_it_is_unmapped() {
    let rig = Rig::new();
    let (start, handle) = mapped();
    ok!(cuMemRelease(handle));
    breaks!(rig, 400, "memory handle", cuMemRelease(handle));
    assert_eq!(rig.controls().used_bytes(0), 16 + 2 * PAGE as u64);
    ok!(cuMemUnmap(start, 2 * PAGE));
    assert_eq!(rig.controls().used_bytes(0), 16);
}

#[test]
fn a_device_can_lack_virtual_memory() {
    let rig = Rig::new();
    rig.controls().set_virtual_memory(0, false);
    let has = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    assert_eq!([0, 1].map(|device| get!(cuDeviceGetAttribute(has, device))), [0, 1]);
    assert_eq!(raw!(cuMemCreate(&mut 0, PAGE, PROPERTIES.as_ptr().cast(), 0)), 801);
}

#[test]
fn registered_memory_is_read_late_and_stays_until_its_work_is_done() {
    let rig = Rig::new();
    let mut bytes = [1u8; 16];
    let host = bytes.as_mut_ptr();
    ok!(cuMemHostRegister_v2(host.cast(), 16, 0));
    breaks!(rig, 712, "pinned already", cuMemHostRegister_v2(host.add(8).cast(), 8, 0));
    ok!(cuMemcpyHtoDAsync_v2(rig.memory, host.cast(), 16, rig.a));
    breaks!(rig, 1, "queued work", cuMemHostUnregister(host.cast()));
    // SAFETY: the array is alive.
    unsafe { host.write(2) };
    ok!(cuStreamSynchronize(rig.a));
    assert_eq!(rig.peek(), 2);
    ok!(cuMemHostUnregister(host.cast()));
}
