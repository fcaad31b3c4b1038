//! Stream capture and graphs.

use cudarc::driver::sys::CUstreamCaptureMode::{
    self, CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as LOCAL,
};

use super::*;

fn end(stream: CUstream) -> u32 {
    raw!(cuStreamEndCapture(stream, &mut null_mut()))
}

fn allocate_in(context: &CudaContext, mut mode: CUstreamCaptureMode) -> u32 {
    context.bind_to_thread().unwrap();
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    let code = raw!(cuMemAlloc_v2(&mut 0, 8));
    ok!(cuThreadExchangeStreamCaptureMode(&mut mode));
    code
}

#[test]
fn captured_work_runs_at_each_launch_and_not_before() {
    let rig = Rig::new();
    ok!(cuStreamBeginCapture_v2(rig.a, GLOBAL));
    rig.fill(1, rig.a);
    let mut graph = null_mut();
    ok!(cuStreamEndCapture(rig.a, &mut graph));
    let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
    ok!(cuGraphDestroy(graph));
    ok!(cuCtxSynchronize());
    assert_eq!(rig.peek(), 0xA5);
    for _ in 0..2 {
        rig.fill(0, rig.b);
        ok!(cuGraphLaunch(executable, rig.b));
        ok!(cuStreamSynchronize(rig.b));
        assert_eq!(rig.peek(), 1);
    }
    ok!(cuMemFree_v2(rig.memory));
    ok!(cuGraphLaunch(executable, rig.b));
    breaks!(rig, 700, "cuGraphLaunch ran", cuStreamSynchronize(rig.b));
}

#[test]
fn the_two_modes_decide_whether_an_unsafe_call_is_forbidden() {
    // The capture's mode, the caller's, and the code on the capturing thread and on another.
    let cases = [
        (GLOBAL, GLOBAL, [900, 900]),
        (GLOBAL, LOCAL, [900, 0]),
        (GLOBAL, RELAXED, [0, 0]),
        (LOCAL, GLOBAL, [900, 0]),
        (LOCAL, LOCAL, [900, 0]),
        (RELAXED, GLOBAL, [0, 0]),
    ];
    let rig = Rig::new();
    for (capture, caller, codes) in cases {
        for (elsewhere, expected) in [false, true].into_iter().zip(codes) {
            ok!(cuStreamBeginCapture_v2(rig.a, capture));
            let call = || allocate_in(&rig.context, caller);
            assert_eq!(if elsewhere { on_another_thread(call) } else { call() }, expected);
            assert_eq!(end(rig.a), if expected == 0 { 0 } else { 901 });
            assert_eq!(rig.controls().take_violations().len(), usize::from(expected != 0));
        }
    }
}

#[test]
fn frees_polls_and_waits_are_unsafe_calls_too() {
    let rig = Rig::new();
    ok!(cuStreamBeginCapture_v2(rig.a, GLOBAL));
    breaks!(rig, 900, "during a capture", cuMemFree_v2(rig.memory));
    breaks!(rig, 900, "during a capture", cuMemHostAlloc(&mut null_mut(), 8, 0));
    breaks!(rig, 900, "during a capture", cuMemAddressReserve(&mut 0, 4096, 0, 0, 0));
    breaks!(rig, 900, "during a capture", cuEventQuery(rig.event));
    breaks!(rig, 900, "during a capture", cuStreamSynchronize(rig.b));
    assert_eq!(raw!(cuMemsetD8Async(rig.memory, 0, 1, rig.a)), 901);
}

#[test]
fn even_a_relaxed_capture_cannot_be_waited_for() {
    let rig = Rig::new();
    ok!(cuStreamBeginCapture_v2(rig.a, RELAXED));
    ok!(cuEventRecord(rig.event, rig.a));
    breaks!(rig, 907, "recorded in a capture", cuEventQuery(rig.event));
    breaks!(rig, 900, "is capturing", cuStreamSynchronize(rig.a));
    breaks!(rig, 900, "is capturing", cuCtxSynchronize());
    assert_eq!(end(rig.a), 901);
}

#[test]
fn a_capture_depends_on_nothing_outside_itself() {
    let rig = Rig::new();
    ok!(cuEventRecord(rig.event, rig.b));
    ok!(cuStreamBeginCapture_v2(rig.a, RELAXED));
    breaks!(rig, 905, "outside its capture", cuStreamWaitEvent(rig.a, rig.event, 0));
    breaks!(rig, 1, "what a graph allocated", cuMemFreeAsync(rig.memory, rig.a));
    ok!(cuStreamBeginCapture_v2(rig.b, RELAXED));
    ok!(cuEventRecord(rig.event, rig.b));
    breaks!(rig, 902, "merge", cuStreamWaitEvent(rig.a, rig.event, 0));
}

#[test]
fn a_forked_stream_must_be_joined() {
    let rig = Rig::new();
    let fork = || {
        ok!(cuStreamBeginCapture_v2(rig.a, GLOBAL));
        ok!(cuEventRecord(rig.event, rig.a));
        ok!(cuStreamWaitEvent(rig.b, rig.event, 0));
        rig.fill(1, rig.b);
    };
    fork();
    breaks!(rig, 904, "not joined", cuStreamEndCapture(rig.a, &mut null_mut()));
    fork();
    ok!(cuEventRecord(rig.event, rig.b));
    ok!(cuStreamWaitEvent(rig.a, rig.event, 0));
    assert_eq!(end(rig.a), 0);
    fork();
    breaks!(rig, 903, "where it began", cuStreamEndCapture(rig.b, &mut null_mut()));
}

#[test]
fn only_a_relaxed_capture_ends_on_another_thread() {
    let rig = Rig::new();
    let stream = rig.a as usize;
    for (mode, code) in [(RELAXED, 0), (LOCAL, 908)] {
        ok!(cuStreamBeginCapture_v2(rig.a, mode));
        assert_eq!(on_another_thread(|| end(stream as CUstream)), code);
    }
    assert_eq!(rig.controls().take_violations().len(), 1);
}

#[test]
fn the_legacy_stream_stays_out_of_captures() {
    let rig = Rig::new();
    breaks!(rig, 900, "cannot be captured", cuStreamBeginCapture_v2(LEGACY, GLOBAL));
    let blocking = get!(cuStreamCreate(0));
    ok!(cuStreamBeginCapture_v2(blocking, RELAXED));
    breaks!(rig, 401, "already capturing", cuStreamBeginCapture_v2(blocking, RELAXED));
    breaks!(rig, 906, "unusable", cuMemsetD8_v2(rig.memory, 0, 1));
}
