//! Virtual memory.

use cudarc::driver::sys::CUdevice_attribute;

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

/// A new range with these handles of one page side by side, open to device 0.
fn side_by_side(handles: &[u64]) -> u64 {
    let size = handles.len() * PAGE;
    let start = get!(cuMemAddressReserve(size, 0, 0, 0));
    for (at, &handle) in (start..).step_by(PAGE).zip(handles) {
        ok!(cuMemMap(at, PAGE, 0, handle, 0));
    }
    grant(start, size, 3);
    start
}

fn read<const N: usize>(address: u64) -> [u8; N] {
    let mut bytes = [0; N];
    ok!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, N));
    bytes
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
fn a_mapping_is_granular_at_offset_zero_in_free_reserved_addresses() {
    let rig = Rig::new();
    let (start, handle) = mapped();
    let spare = start + 2 * PAGE as u64;
    breaks!(rig, 1, "multiple", cuMemCreate(&mut 0, 4096, PROPERTIES.as_ptr().cast(), 0));
    breaks!(rig, 1, "multiple", cuMemMap(spare + 4096, PAGE, 0, handle, 0));
    breaks!(rig, 1, "offset", cuMemMap(spare, PAGE, PAGE, handle, 0));
    breaks!(rig, 1, "already mapped", cuMemMap(start + PAGE as u64, 2 * PAGE, 0, handle, 0));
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
fn a_released_handle_lasts_until_its_last_mapping_goes() {
    let rig = Rig::new();
    let handle = create(PAGE);
    let (first, second) = (side_by_side(&[handle]), side_by_side(&[handle]));
    ok!(cuMemRelease(handle));
    breaks!(rig, 400, "memory handle", cuMemRelease(handle));
    ok!(cuMemsetD8_v2(first, 5, 1));
    ok!(cuCtxSynchronize());
    ok!(cuMemUnmap(first, PAGE));
    breaks!(rig, 400, "memory handle", cuMemMap(first, PAGE, 0, handle, 0));
    assert_eq!((peek(second), rig.controls().used_bytes(0)), (5, 16 + PAGE as u64));
    ok!(cuMemUnmap(second, PAGE));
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
fn a_map_covers_a_whole_handle() {
    let rig = Rig::new();
    let (start, handle) = (get!(cuMemAddressReserve(4 * PAGE, 0, 0, 0)), create(2 * PAGE));
    breaks!(rig, 1, "whole handle", cuMemMap(start, PAGE, 0, handle, 0));
    breaks!(rig, 1, "whole handle", cuMemMap(start, 3 * PAGE, 0, handle, 0));
}

#[test]
fn fills_and_copies_cross_mappings_and_show_at_every_address_of_a_handle() {
    let _rig = Rig::new();
    let [a, b, c, d] = [PAGE; 4].map(create);
    let (home, stitch) = (side_by_side(&[a, b, c, d]), side_by_side(&[c, a]));
    let page = |index: u64| home + index * PAGE as u64;
    let seam = stitch + PAGE as u64;
    ok!(cuMemsetD8_v2(seam - 2, 7, 4));
    assert_eq!((read(page(3) - 3), read(page(0))), ([0xA5, 7, 7, 0xA5], [7, 7, 0xA5]));
    ok!(cuMemcpyHtoD_v2(page(2) - 2, [1u8, 2, 3, 4].as_ptr().cast(), 4));
    ok!(cuMemcpyDtoD_v2(seam - 2, page(2) - 2, 4));
    assert_eq!((read(page(3) - 2), read(page(0))), ([1, 2], [3, 4]));
    assert_eq!((read(seam - 2), read(stitch)), ([1, 2, 3, 4], [3, 4]));
}

#[test]
fn a_copy_between_two_addresses_of_the_same_bytes_is_a_violation() {
    let rig = Rig::new();
    let handle = create(PAGE);
    let (first, second) = (side_by_side(&[handle]), side_by_side(&[handle]));
    breaks!(rig, 1, "share memory", cuMemcpyDtoD_v2(second + 15, first, 16));
    ok!(cuMemcpyDtoD_v2(second + 16, first, 16));
}

#[test]
fn each_mapping_of_a_handle_has_its_own_rights_and_its_own_queued_work() {
    let rig = Rig::new();
    let handle = create(PAGE);
    let (open, closed) = (side_by_side(&[handle]), get!(cuMemAddressReserve(PAGE, 0, 0, 0)));
    ok!(cuMemsetD8Async(open, 1, 1, rig.a));
    ok!(cuMemMap(closed, PAGE, 0, handle, 0));
    breaks!(rig, 1, "no access right", cuMemsetD8_v2(closed, 0, 1));
    ok!(cuMemUnmap(closed, PAGE));
    breaks!(rig, 1, "queued work", cuMemUnmap(open, PAGE));
}

#[test]
fn a_released_number_comes_back_while_its_old_memory_is_still_mapped() {
    let rig = Rig::new();
    let handle = create(PAGE);
    let old = side_by_side(&[handle]);
    ok!(cuMemsetD8_v2(old, 5, 1));
    ok!(cuMemRelease(handle));
    assert_eq!(create(PAGE), handle);
    assert_eq!((peek(old), peek(side_by_side(&[handle]))), (5, 0xA5));
    assert_eq!(rig.controls().used_bytes(0), 16 + 2 * PAGE as u64);
}

#[test]
fn a_peer_needs_a_right_of_its_own_except_for_a_peer_copy() {
    let rig = Rig::new();
    let start = side_by_side(&[create(PAGE)]);
    let (owner, peer) = (rig.context.cu_ctx(), CudaContext::new(1).unwrap());
    ok!(cuCtxEnablePeerAccess(owner, 0));
    let local = get!(cuMemAlloc_v2(16));
    breaks!(rig, 1, "no access right", cuMemsetD8_v2(start, 0, 1));
    breaks!(rig, 1, "no access right", cuMemcpyDtoD_v2(local, start, 1));
    ok!(cuMemcpyPeer(local, peer.cu_ctx(), start, owner, 1));
    ok!(cuMemSetAccess(start, PAGE, [1, 1, 3].as_ptr().cast(), 1));
    ok!(cuMemsetD8_v2(start, 9, 1));
    assert_eq!(peek(start), 9);
}

#[test]
fn a_kernel_faults_on_a_mapping_that_is_not_open_to_its_device() {
    for (device, granted, code) in [(0, 0, 0), (1, 1, 0), (0, 1, 700), (1, 0, 700)] {
        let rig = Rig::new();
        let (start, _) = mapped();
        ok!(cuMemSetAccess(start, 2 * PAGE, [1, granted, 3].as_ptr().cast(), 1));
        let context = CudaContext::new(device).unwrap();
        if device == 1 {
            ok!(cuCtxEnablePeerAccess(rig.context.cu_ctx(), 0));
        }
        kernels::launch_scale(&context, start, 4);
        assert_eq!(raw!(cuCtxSynchronize()), code, "device {device}, open to {granted}");
        let violations = rig.controls().take_violations();
        assert_eq!(violations.iter().any(|line| line.contains("no access right")), code != 0);
    }
}

#[test]
fn each_kind_of_call_is_counted_and_so_are_waits() {
    let rig = Rig::new();
    let handles = [PAGE; 2].map(create);
    let start = side_by_side(&[handles[0], handles[1], handles[0]]);
    ok!(cuStreamSynchronize(rig.a));
    ok!(cuEventSynchronize(rig.event));
    ok!(cuCtxSynchronize());
    ok!(cuStreamQuery(rig.a));
    ok!(cuMemUnmap(start, 3 * PAGE));
    ok!(cuMemRelease(handles[0]));
    let calls = ["AddressReserve", "Create", "Map", "SetAccess", "Unmap", "Release", "AddressFree"];
    let counts = calls.map(|call| rig.controls().count(&format!("cuMem{call}")));
    assert_eq!((counts, rig.controls().waits()), ([1, 2, 3, 1, 1, 1, 0], 3));
}
