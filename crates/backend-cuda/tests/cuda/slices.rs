//! Copies between spans and cudarc's own slices.

use cudarc::driver::{CudaContext, sys};
use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

const LEN: usize = MIB as usize;

#[test]
fn a_slice_of_another_length_is_refused() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let mut storage = filled(&pool, Stream::DEFAULT, 256, 1)?;
    for len in [255, 512] {
        let mut slice = stream.alloc_zeros::<u8>(len)?;
        let out = storage.cuda_on::<u8>(&stream)?.copy_to(slice.as_view_mut());
        let back = storage.cuda_mut_on::<u8>(&stream)?.copy_from(slice.as_view());
        assert!(matches!((out, back), (Err(Error::Length(_)), Err(Error::Length(_)))));
        assert!(stream.clone_dtoh(&slice)? == vec![0; len] && holds(&storage, 1)?);
    }
    Ok(())
}

/// Copies each way between device 0 and a slice, and overwrites each source at once.
fn sources_may_be_reused_at_once(index: usize, one_stream: bool) -> Outcome {
    let device = Cuda::open(0)?;
    let (pool, ours) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let theirs = if one_stream { ours.clone() } else { CudaContext::new(index)?.new_stream()? };
    let mut slice = theirs.alloc_zeros::<u8>(LEN)?;
    let source = filled(&pool, Stream::DEFAULT, MIB, 1)?;
    source.cuda_on::<u8>(&ours)?.copy_to(slice.as_view_mut())?;
    drop(source);
    let mut next = filled(&pool, Stream::DEFAULT, MIB, 2)?;
    assert!(holds(&next, 2)? && theirs.clone_dtoh(&slice)? == vec![1; LEN]);

    theirs.memcpy_htod(&vec![3u8; LEN], &mut slice)?;
    next.cuda_mut_on::<u8>(&ours)?.copy_from(slice.as_view())?;
    theirs.memset_zeros(&mut slice)?;
    theirs.synchronize()?;
    assert!(holds(&next, 3)?);
    Ok(())
}

#[test]
fn a_copys_source_may_be_reused_at_once_on_any_stream() -> Outcome {
    let _session = start();
    sources_may_be_reused_at_once(0, true)?;
    sources_may_be_reused_at_once(0, false)
}

#[test]
fn a_copys_source_may_be_reused_at_once_between_devices() -> Outcome {
    let session = start();
    if Cuda::count()? < 2 {
        session.skip("it needs two devices");
        return Ok(());
    }
    sources_may_be_reused_at_once(1, false)
}

#[test]
fn safe_code_cannot_record_a_copy_in_cudarcs_graph() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let id = device.adopt_stream(&stream)?;
    let mut storage = filled(&pool, id, MIB, 1)?;
    let slices = [stream.alloc_zeros::<u8>(LEN)?, stream.fork()?.alloc_zeros::<u8>(LEN)?];
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let copies =
        slices.each_ref().map(|slice| storage.cuda_mut::<u8>()?.copy_from(slice.as_view()));
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0))?;
    assert!(matches!(copies, [Err(Error::Unsupported(_)), Err(Error::Recording(_))]), "{copies:?}");
    drop(storage);
    let next = filled(&pool, id, MIB, 2)?;
    graph.as_ref().map_or(Ok(()), |graph| graph.launch())?;
    assert!(holds(&next, 2)?);
    Ok(())
}
