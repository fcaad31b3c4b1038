//! When queued work runs.

use super::*;

#[test]
fn work_waits_for_a_synchronisation() {
    let rig = Rig::new();
    rig.fill(1, rig.a);
    assert_eq!(rig.peek(), 0xA5);
    ok!(cuStreamSynchronize(rig.a));
    assert_eq!(rig.peek(), 1);
}

#[test]
fn early_reuse_corrupts_data_and_an_event_prevents_it() {
    for (wait, expected) in [(false, 1), (true, 2)] {
        let rig = Rig::new();
        rig.fill(1, rig.a);
        if wait {
            ok!(cuEventRecord(rig.event, rig.a));
            ok!(cuStreamWaitEvent(rig.b, rig.event, 0));
        }
        rig.fill(2, rig.b);
        ok!(cuStreamSynchronize(rig.b));
        ok!(cuStreamSynchronize(rig.a));
        assert_eq!(rig.peek(), expected);
    }
}

#[test]
fn the_third_poll_finishes_only_what_the_event_covers() {
    let rig = Rig::new();
    ok!(cuEventQuery(rig.event));
    rig.fill(1, rig.a);
    ok!(cuEventRecord(rig.event, rig.a));
    rig.fill(2, rig.a);
    assert_eq!([(); 3].map(|()| raw!(cuEventQuery(rig.event))), [NOT_READY, NOT_READY, 0]);
    assert_eq!(rig.peek(), 1);
}

#[test]
fn a_held_stream_holds_those_that_wait_for_it() {
    let rig = Rig::new();
    rig.controls().hold_stream(rig.a);
    ok!(cuEventRecord(rig.event, rig.a));
    ok!(cuStreamWaitEvent(rig.b, rig.event, 0));
    assert!((0..20).all(|_| raw!(cuStreamQuery(rig.b)) == NOT_READY));
    rig.controls().release_stream(rig.a);
    ok!(cuStreamQuery(rig.b));
}

#[test]
fn blocking_streams_take_turns_with_the_legacy_stream() {
    let rig = Rig::new();
    let blocking = get!(cuStreamCreate(0));
    rig.fill(1, LEGACY);
    rig.fill(2, blocking);
    ok!(cuStreamSynchronize(blocking));
    assert_eq!(rig.peek(), 2);
    rig.fill(3, blocking);
    assert_eq!(rig.peek(), 3);
}

#[test]
fn a_destroyed_stream_finishes_its_work_but_takes_no_more() {
    let rig = Rig::new();
    rig.fill(1, rig.a);
    ok!(cuStreamDestroy_v2(rig.a));
    breaks!(rig, 400, "was destroyed", cuStreamSynchronize(rig.a));
    ok!(cuCtxSynchronize());
    assert_eq!(rig.peek(), 1);
}

#[test]
fn a_pageable_source_is_read_at_once_and_a_pinned_one_late() {
    let rig = Rig::new();
    let mut pageable = 1_u8;
    for (source, expected) in [(&raw mut pageable, 1), (get!(cuMemHostAlloc(1, 0)).cast(), 2)] {
        // SAFETY: both sources are one live byte.
        let set = |value: u8| unsafe { source.write(value) };
        set(1);
        ok!(cuMemcpyHtoDAsync_v2(rig.memory, source.cast(), 1, rig.a));
        set(2);
        ok!(cuStreamSynchronize(rig.a));
        assert_eq!(rig.peek(), expected);
    }
}

#[test]
fn a_synchronous_pageable_upload_may_return_before_it_lands() {
    let rig = Rig::new();
    ok!(cuMemcpyHtoD_v2(rig.memory, [7_u8].as_ptr().cast(), 1));
    let mut seen = 0_u8;
    ok!(cuMemcpyDtoHAsync_v2((&raw mut seen).cast(), rig.memory, 1, rig.a));
    assert_eq!((seen, rig.peek()), (0xA5, 7));
}

#[test]
fn a_peer_copy_names_the_right_contexts() {
    let rig = Rig::new();
    rig.fill(9, rig.a);
    let second = CudaContext::new(1).unwrap();
    let (there, near, far) = (get!(cuMemAlloc_v2(16)), rig.context.cu_ctx(), second.cu_ctx());
    breaks!(rig, 1, "not on device", cuMemcpyPeerAsync(there, near, rig.memory, far, 16, rig.a));
    ok!(cuMemcpyPeerAsync(there, far, rig.memory, near, 16, rig.a));
    ok!(cuStreamSynchronize(rig.a));
    assert_eq!(peek(there), 9);
}

#[test]
fn each_thread_has_a_default_stream_that_takes_turns_with_the_legacy_one() {
    let rig = Rig::new();
    let (own, context) = (|| std::ptr::without_provenance_mut(2), &rig.context);
    rig.controls().hold_stream(own());
    rig.fill(1, own());
    let query = || context.bind_to_thread().map_or(1, |()| raw!(cuStreamQuery(own())));
    assert_eq!((query(), on_another_thread(query)), (NOT_READY, 0));
    assert_eq!(rig.peek(), 1);
}

#[test]
fn a_new_stream_can_get_an_old_handle_but_neither_its_id_nor_its_work() {
    let rig = Rig::new();
    rig.controls().reuse_stream_handles();
    let id_of = |stream| {
        let mut id = 0;
        ok!(cuStreamGetId(stream, &mut id));
        id
    };
    let id = id_of(rig.a);
    rig.fill(1, rig.a);
    ok!(cuStreamDestroy_v2(rig.a));
    assert_eq!(get!(cuStreamCreate(1)), rig.a);
    ok!(cuStreamSynchronize(rig.a));
    assert!(id_of(rig.a) != id && rig.peek() == 0xA5);
}

#[test]
fn a_capture_can_begin_between_a_look_and_a_query() {
    let rig = Rig::new();
    rig.controls().race_a_capture(rig.a);
    let mut status = cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    ok!(cuStreamIsCapturing(rig.a, &mut status));
    assert_eq!(status as u32, 0);
    breaks!(rig, 900, "is capturing", cuStreamQuery(rig.a));
    breaks!(rig, 900, "is capturing", cuStreamGetId(rig.a, &mut 0));
}
