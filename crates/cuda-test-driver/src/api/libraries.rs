//! The calls of cuBLAS, cuDNN, NCCL and NVML whose answers PyTorch reads. No arithmetic is done, and
//! nothing is sent. The tests generate stubs that succeed for the other calls of these libraries.

use std::ffi::c_char;

use super::copy::cuMemcpyAsync;
use crate::driver::{DEVICES, Handle};

/// Exports functions that only set their results, and succeed.
macro_rules! answer {
    ($($($name:ident),+: fn $parameters:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> u32 {
            $body
            0
        }
    )+)*};
}

/// An argument that is not looked at.
type Any = usize;

/// What a convolution asks for, so that the allocator sees a workspace.
const WORKSPACE: u64 = 8 << 20;

/// `cudnnConvolutionFwdAlgoPerf_t`: algorithm 1, which took a millisecond and is deterministic.
const ALGORITHM: [u32; 12] = [1, 0, 1f32.to_bits(), 0, WORKSPACE as u32, 0, 1, 0, 0, 0, 0, 0];

/// `ncclUniqueId`.
#[repr(C)]
struct Id([u8; 128]);

/// `ncclComm_t`, which here is its own contents.
#[derive(Clone, Copy)]
#[repr(C)]
struct Communicator {
    ranks: u32,
    rank: u32,
}

answer! {
    cublasCreate_v2, cublasLtMatmulDescCreate, cudnnCreate: fn(out: &mut usize) { *out = 1; }
    cublasGetPointerMode_v2, cublasGetMathMode, ncclCommGetAsyncError,
    nvmlDeviceGetComputeRunningProcesses: fn(_: Any, out: &mut u32) { *out = 0; }
    cublasLtMatmulAlgoGetHeuristic: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any,
        out: &mut [u64; 12], count: &mut u32,
    ) { (*out, *count) = ([0; 12], 1); }

    cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionBackwardDataAlgorithm_v7,
    cudnnGetConvolutionBackwardFilterAlgorithm_v7: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, count: &mut u32, out: &mut [u32; 12],
    ) { (*count, *out) = (1, ALGORITHM); }
    cudnnFindConvolutionForwardAlgorithmEx, cudnnFindConvolutionBackwardDataAlgorithmEx,
    cudnnFindConvolutionBackwardFilterAlgorithmEx: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any,
        count: &mut u32, out: &mut [u32; 12],
    ) { (*count, *out) = (1, ALGORITHM); }
    cudnnGetConvolutionForwardWorkspaceSize, cudnnGetConvolutionBackwardDataWorkspaceSize,
    cudnnGetConvolutionBackwardFilterWorkspaceSize: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, out: &mut u64,
    ) { *out = WORKSPACE; }
    cudnnGetBatchNormalizationTrainingExReserveSpaceSize: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, out: &mut u64,
    ) { *out = 0; }
    cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, out: &mut u64,
    ) { *out = 0; }
    cudnnGetBatchNormalizationBackwardExWorkspaceSize: fn(
        _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any, _: Any,
        out: &mut u64,
    ) { *out = 0; }

    nvmlDeviceGetCount_v2: fn(out: &mut u32) { *out = DEVICES as u32; }

    ncclGetUniqueId: fn(out: &mut Id) { out.0 = [1; 128]; }
    ncclCommInitRank, ncclCommInitRankConfig: fn(
        out: &mut Communicator, ranks: u32, _: Id, rank: u32,
    ) { *out = Communicator { ranks, rank }; }
    ncclCommSplit: fn(parent: Communicator, _: Any, _: Any, out: &mut Communicator) {
        *out = parent;
    }
    ncclCommCount: fn(of: Communicator, out: &mut u32) { *out = of.ranks; }
    ncclCommUserRank: fn(of: Communicator, out: &mut u32) { *out = of.rank; }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}

/// Takes every rank to hold what this one does, which satisfies the checks that PyTorch makes.
///
/// # Safety
/// As for `ncclAllGather`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: u64,
    dtype: u32,
    among: Communicator,
    on: Handle,
) -> u32 {
    let size = count * [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(dtype as usize).unwrap_or(&1);
    let targets =
        (0..among.ranks.into()).map(|rank: u64| to + rank * size).filter(|&to| to != from);
    // SAFETY: the caller gave room for every rank's share.
    let failed =
        targets.map(|to| unsafe { cuMemcpyAsync(to, from, size, on) }).any(|code| code != 0);
    failed.into()
}

/// # Safety
/// As for `ncclAllGather`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclAllGatherConfig(
    from: u64,
    to: u64,
    count: u64,
    dtype: u32,
    among: Communicator,
    on: Handle,
) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { ncclAllGather(from, to, count, dtype, among, on) }
}
