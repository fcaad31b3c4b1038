//! Loading and running PTX.

use cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::*;

const SCALE: &str = "
.version 7.0
.target sm_52
.address_size 64
// x[i] = a * x[i] + i
.visible .entry scale(.param .u64 x, .param .f32 a, .param .u32 n)
{
    .reg .pred %p;
    .reg .b32 %r<5>;
    .reg .f32 %f<3>;
    .reg .b64 %rd<2>;
    ld.param.u32 %r0, [n];
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.s32 %r4, %r1, %r2, %r3;
    setp.ge.u32 %p, %r4, %r0;
    @%p bra $done;
    ld.param.u64 %rd0, [x];
    cvta.to.global.u64 %rd0, %rd0;
    mul.wide.u32 %rd1, %r4, 4;
    add.s64 %rd0, %rd0, %rd1;
    ld.param.f32 %f0, [a];
    ld.global.f32 %f1, [%rd0];
    cvt.rn.f32.u32 %f2, %r4;
    fma.rn.f32 %f1, %f0, %f1, %f2;
    st.global.f32 [%rd0], %f1;
$done:
    ret;
}";

/// Queues the kernel over `count` floats at `x`, on the default stream.
pub(crate) fn launch_scale(context: &Arc<CudaContext>, x: u64, count: u32) {
    let module = context.load_module(Ptx::from_src(SCALE)).unwrap();
    let (function, stream) = (module.load_function("scale").unwrap(), context.default_stream());
    let mut launch = stream.launch_builder(&function);
    launch.arg(&x).arg(&-1.5_f32).arg(&count);
    // SAFETY: the arguments match, and the test driver checks every access.
    unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }.unwrap();
}

/// Runs the kernel over the first `count` of 1,500 twos.
fn scale(rig: &Rig, count: u32) -> Option<Vec<f32>> {
    let stream = rig.stream();
    let x = stream.clone_htod(&[2.0_f32; 1500]).unwrap();
    launch_scale(&rig.context, x.device_ptr(&stream).0, count);
    stream.clone_dtoh(&x).ok()
}

#[test]
fn an_elementwise_kernel_computes_its_result() {
    let expected = (0..1500).map(|i| if i < 1400 { i as f32 - 3.0 } else { 2.0 }).collect();
    assert_eq!(scale(&Rig::new(), 1400), Some(expected));
}

#[test]
fn a_kernel_that_overruns_fails_the_device() {
    let rig = Rig::new();
    assert_eq!(scale(&rig, 1501), None);
    assert!(rig.controls().take_violations()[0].contains("cuLaunchKernel ran"));
}

#[test]
fn an_unknown_instruction_is_refused_by_name() {
    let rig = Rig::new();
    let text = SCALE.replace("ret;", "bar.sync 0;") + "\0";
    breaks!(rig, 218, "`bar.sync 0`", cuModuleLoadData(&mut null_mut(), text.as_ptr().cast()));
}
