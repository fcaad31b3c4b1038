//! Plain, stream-ordered and registered memory.

use cudarc::driver::sys::CUmemPool_attribute;

use super::*;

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
