//! Spans as the arguments of kernels and of cuBLAS.

use cudarc::cublas::sys::{cublasOperation_t, is_culib_present};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;

use crate::{Outcome, start, zero};

const STORE_SEVEN: &str = "
.version 7.0
.target sm_52
.address_size 64

.visible .entry store_seven(.param .u64 to)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<3>;

    ld.param.u64 %rd1, [to];
    cvta.to.global.u64 %rd2, %rd1;
    mov.u32 %r1, 7;
    st.global.u32 [%rd2], %r1;
    ret;
}
";

#[test]
fn a_kernel_is_waited_for_even_if_its_stream_was_closed_under_its_argument() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let module = device.context().load_module(Ptx::from_src(STORE_SEVEN))?;
    let kernel = module.load_function("store_seven")?;
    let mut storage = Storage::from_slice(&pool, &[0u32])?;
    let mut span = storage.cuda_mut_on::<u32>(&stream)?;
    device.close_stream(device.adopt_stream(&stream)?);
    let once = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the kernel writes one `u32` through its only parameter.
    unsafe { stream.launch_builder(&kernel).arg(&mut span).launch(once) }?;
    assert_eq!(storage.to_vec::<u32>()?, [7]);
    Ok(())
}

#[test]
fn a_kernel_gets_no_address_for_a_span_that_could_not_be_ordered() -> Outcome {
    const UNKNOWN: u32 = 999;
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let module = device.context().load_module(Ptx::from_src(STORE_SEVEN))?;
    let kernel = module.load_function("store_seven")?;
    let mut storage = Storage::from_slice(&pool, &[0u32])?;
    let mut span = storage.cuda_mut_on::<u32>(&stream)?;
    zero(&device.context().default_stream(), &mut span)?;
    let mut launch = stream.launch_builder(&kernel);
    driver.fail_nth("cuEventRecord", 1, UNKNOWN);
    launch.arg(&mut span);
    // Any thread's next call to cudarc takes the error that was meant for the launch.
    assert!(device.context().check_err().is_err());
    let once = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: the kernel writes one `u32` through its only parameter.
    let ran = unsafe { launch.launch(once) }.and_then(|_| stream.synchronize());
    driver.allow_leaks();
    assert!(ran.is_err() && !driver.take_violations().is_empty(), "it ran out of order");
    Ok(())
}

/// Where it is skipped, it still shows that spans meet cuBLAS's bounds.
#[test]
fn cublas_multiplies_pooled_matrices() -> Outcome {
    let session = start();
    // SAFETY: this only loads NVIDIA's library.
    if !session.on_gpu() || !unsafe { is_culib_present() } {
        session.skip("it needs a GPU and cuBLAS");
        return Ok(());
    }
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let blas = CudaBlas::new(stream.clone())?;
    let a = Storage::from_slice(&pool, &[1.0f32, 2.0, 3.0, 4.0])?;
    let mut square = Storage::zeros(&pool, &[4], DType::F32)?;
    let plain = cublasOperation_t::CUBLAS_OP_N;
    let config = GemmConfig {
        transa: plain,
        transb: plain,
        m: 2,
        n: 2,
        k: 2,
        alpha: 1.0f32,
        lda: 2,
        ldb: 2,
        beta: 0.0,
        ldc: 2,
    };
    let a = a.cuda_on::<f32>(&stream)?;
    // SAFETY: all three matrices are 2 by 2, and the stream is not capturing.
    unsafe { blas.gemm(config, a.raw(), a.raw(), square.cuda_mut_on::<f32>(&stream)?.raw_mut()) }?;
    assert_eq!(square.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
    Ok(())
}
