//! Current contexts, their lifetime, and forks.

use super::*;

#[test]
fn allocating_needs_a_current_context() {
    let rig = Rig::new();
    assert_eq!(on_another_thread(|| raw!(cuMemAlloc_v2(&mut 0, 8))), 201);
    assert!(rig.controls().take_violations()[0].contains("no context is current"));
}

#[test]
fn contexts_push_and_pop_as_a_stack() {
    let rig = Rig::new();
    let second = CudaContext::new(1).unwrap();
    ok!(cuCtxPushCurrent_v2(rig.context.cu_ctx()));
    assert_eq!(get!(cuCtxPopCurrent_v2()), rig.context.cu_ctx());
    assert_eq!(get!(cuCtxPopCurrent_v2()), second.cu_ctx());
    breaks!(rig, 201, "no context to pop", cuCtxPopCurrent_v2(null_mut()));
}

#[test]
fn an_event_is_recorded_only_in_its_own_context() {
    let rig = Rig::new();
    let _second = CudaContext::new(1).unwrap();
    breaks!(rig, 400, "different contexts", cuEventRecord(rig.event, LEGACY));
}

#[test]
fn a_call_outside_the_owners_context_is_legal_but_counted() {
    let rig = Rig::new();
    let _second = CudaContext::new(1).unwrap();
    ok!(cuMemFree_v2(rig.memory));
    assert_eq!(rig.controls().foreign_context_calls(), [("cuMemFree".into(), 1)].into());
}

#[test]
fn the_last_release_destroys_a_context() {
    let rig = Rig::new();
    drop(CudaContext::new(1).unwrap());
    breaks!(rig, 709, "has been released", cuMemAlloc_v2(&mut 0, 8));
    breaks!(rig, 201, "not retained", cuDevicePrimaryCtxRelease_v2(1));
}

#[test]
fn a_call_in_a_forked_child_fails_and_the_parent_hears_of_it() {
    let rig = Rig::new();
    let mut status = 0;
    // cudarc looks a symbol up at its first call, which takes locks that a child must not need.
    ok!(cuCtxSynchronize());
    // SAFETY: the child makes one call, which takes no lock, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(cudarc::driver::sys::cuCtxSynchronize() as i32);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(libc::WEXITSTATUS(status), 3);
    assert_eq!(rig.controls().take_violations(), ["a forked child made 1 driver calls"]);
}
