//! Runs a PTX kernel on pooled storage, directly and then as a graph.

use std::error::Error;

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use millpond::cuda::{Cuda, CudaStorage, Graph};
use millpond::{DType, Pool, Storage};

/// `y[i] += a * x[i]`
const AXPY: &str = "
.version 7.0
.target sm_52
.address_size 64

.visible .entry axpy(.param .u64 y, .param .u64 x, .param .f32 a, .param .u32 n)
{
    .reg .pred %p<2>;
    .reg .f32 %f<5>;
    .reg .b32 %r<6>;
    .reg .b64 %rd<8>;

    ld.param.u64 %rd1, [y];
    ld.param.u64 %rd2, [x];
    ld.param.f32 %f1, [a];
    ld.param.u32 %r1, [n];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r3, %ntid.x;
    mov.u32 %r4, %tid.x;
    mad.lo.s32 %r5, %r2, %r3, %r4;
    setp.ge.u32 %p1, %r5, %r1;
    @%p1 bra DONE;
    cvta.to.global.u64 %rd3, %rd1;
    cvta.to.global.u64 %rd4, %rd2;
    mul.wide.u32 %rd5, %r5, 4;
    add.s64 %rd6, %rd3, %rd5;
    add.s64 %rd7, %rd4, %rd5;
    ld.global.f32 %f2, [%rd7];
    ld.global.f32 %f3, [%rd6];
    fma.rn.f32 %f4, %f1, %f2, %f3;
    st.global.f32 [%rd6], %f4;
DONE:
    ret;
}
";

fn main() -> Result<(), Box<dyn Error>> {
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let stream = device.context().new_stream()?;
    let kernel = device.context().load_module(Ptx::from_src(AXPY))?.load_function("axpy")?;
    let axpy = |y: &mut Storage, a: f32, x: &Storage| -> Result<(), Box<dyn Error>> {
        let n = u32::try_from(x.len().min(y.len()))?;
        let (mut y, x) = (y.cuda_mut_on::<f32>(&stream)?, x.cuda_on::<f32>(&stream)?);
        let mut launch = stream.launch_builder(&kernel);
        launch.arg(&mut y).arg(&x).arg(&a).arg(&n);
        // SAFETY: these are the kernel's parameters, and it stays inside `n` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(n)) }?;
        Ok(())
    };

    let mut x = Storage::from_slice(&pool, &[1.0f32, 2.0, 3.0])?;
    let mut y = Storage::zeros(&pool, &[3], DType::F32)?;
    axpy(&mut y, 2.0, &x)?;
    println!("directly:   {:?}", y.to_vec::<f32>()?);
    assert_eq!(y.to_vec::<f32>()?, [2.0, 4.0, 6.0]);

    let on_stream = Storage::builder(&pool).stream(device.adopt_stream(&stream)?);
    let step = || {
        let mut scratch = on_stream.zeros(&[3], DType::F32)?;
        axpy(&mut scratch, 10.0, &x)?;
        axpy(&mut y, 1.0, &scratch)
    };
    // SAFETY: the only storage made inside is read by the graph alone.
    let (mut graph, ()) = unsafe { Graph::capture(&pool, &stream, step) }?;
    for value in [1.0f32, 2.0] {
        x.fill(value)?;
        // SAFETY: all its memory is the pool's, and no other stream uses it.
        unsafe { graph.launch() }?;
    }
    println!("as a graph: {:?}", y.to_vec::<f32>()?);
    assert_eq!(y.to_vec::<f32>()?, [32.0, 34.0, 36.0]);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn the_kernel_runs_directly_and_as_a_graph() -> Result<(), Box<dyn Error>> {
    let _session = millpond_cuda_test_driver::harness::start();
    main()
}
