//! Injected faults, counts, the harness's verdict, and loading from C.

use std::process::Command;

use super::*;

#[test]
fn the_nth_call_fails_once_and_all_are_counted() {
    let rig = Rig::new();
    rig.controls().fail_nth("cuMemAlloc", 2, 2);
    assert_eq!([(); 3].map(|()| raw!(cuMemAlloc_v2(&mut 0, 8))), [0, 2, 0]);
    assert_eq!(rig.controls().count("cuMemAlloc"), 4);
    rig.controls().fail_always("*", 999);
    assert_eq!([raw!(cuCtxSynchronize()), raw!(cuInit(0))], [999, 999]);
    rig.controls().clear_faults();
    ok!(cuCtxSynchronize());
}

#[test]
fn a_lost_device_fails_alone() {
    let rig = Rig::new();
    rig.controls().lose_device(0);
    let error = rig.context.synchronize().unwrap_err();
    assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_ECC_UNCORRECTABLE");
    assert_eq!(error.error_string().unwrap(), c"uncorrectable ECC error encountered");
    CudaContext::new(1).unwrap().synchronize().unwrap();
}

#[test]
fn a_deinitialized_driver_refuses_everything() {
    let rig = Rig::new();
    rig.controls().deinitialize();
    assert_eq!(raw!(cuMemFree_v2(rig.memory)), 4);
    rig.controls().reinitialize();
}

#[test]
#[should_panic(expected = "leaked {\"allocations\": 1}")]
fn a_leak_fails_the_test_even_once_its_context_is_gone() {
    let _session = harness::start_on_test_driver();
    let _context = CudaContext::new(0).unwrap();
    ok!(cuMemAlloc_v2(&mut 0, 8));
}

#[test]
#[should_panic(expected = "cuMemFree: 0x8 is not the start")]
fn a_violation_fails_the_test_even_if_its_code_is_ignored() {
    let _rig = Rig::new();
    raw!(cuMemFree_v2(8));
}

#[test]
fn a_c_program_loads_the_driver_from_the_library_path() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    std::os::unix::fs::symlink(harness::library(), at("libcuda.so")).unwrap();
    let source = "int cuInit(unsigned), cuDeviceTotalMem_v2(unsigned long *, int);
        int main(void) {
            unsigned long bytes = 0;
            if (cuDeviceTotalMem_v2(&bytes, 1) != 3) return 1;
            return cuInit(0) || cuDeviceTotalMem_v2(&bytes, 1) ? 2 : bytes;
        }";
    std::fs::write(at("main.c"), source).unwrap();
    let mut compile = Command::new("cc");
    assert!(
        compile.current_dir(&folder).args(["main.c", "-L.", "-lcuda"]).status().unwrap().success()
    );
    let mut run = Command::new(at("a.out"));
    run.env("LD_LIBRARY_PATH", folder.path()).env("MILLPOND_CUDA_TEST_SETUP", "capacity 1 42");
    let output = run.output().unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cuInit has not been called"));
}
