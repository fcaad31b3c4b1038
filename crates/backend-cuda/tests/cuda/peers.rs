//! Kernels and streams of one device, on another's memory.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use millpond::cuda::{Cuda, CudaStorage};
use millpond::*;
use millpond_cuda_test_driver::harness::Session;

use crate::{MIB, Outcome, filled, fragment, holds, is_stitched, start, zero};

const INCREMENT: &str = "
.version 7.0
.target sm_52
.address_size 64

.visible .entry increment(.param .u64 at)
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<3>;

    ld.param.u64 %rd1, [at];
    cvta.to.global.u64 %rd2, %rd1;
    ld.global.u32 %r1, [%rd2];
    add.u32 %r2, %r1, 1;
    st.global.u32 [%rd2], %r2;
    ret;
}
";

struct Pair {
    own: Arc<Cuda>,
    peer: Arc<Cuda>,
    /// The peer's, as is the kernel.
    stream: Arc<CudaStream>,
    kernel: CudaFunction,
}

impl Pair {
    fn open(session: &Session) -> Outcome<Option<Self>> {
        if Cuda::count()? < 2 {
            session.skip("it needs two GPUs");
            return Ok(None);
        }
        let (own, peer) = (Cuda::open(0)?, Cuda::open(1)?);
        let kernel =
            peer.context().load_module(Ptx::from_src(INCREMENT))?.load_function("increment")?;
        Ok(Some(Self { stream: peer.context().new_stream()?, own, peer, kernel }))
    }

    /// Has the peer add one to the last word, and gives that word.
    fn increment(&self, storage: &mut Storage) -> Outcome<u32> {
        let last = storage.len() - 4;
        let mut word = storage.view_mut(last..)?;
        let mut word = word.reinterpret_mut(DType::U32)?;
        let once = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        let mut span = word.cuda_mut_on::<u32>(&self.stream)?;
        // SAFETY: the kernel changes one `u32` through its only parameter.
        unsafe { self.stream.launch_builder(&self.kernel).arg(&mut span).launch(once) }?;
        Ok(word.to_vec::<u32>()?[0])
    }
}

#[test]
fn peer_access_covers_every_page_and_stitch_present_and_future_and_survives_a_pause() -> Outcome {
    let session = start();
    let Some(pair) = Pair::open(&session)? else { return Ok(()) };
    let (pool, on) = (Pool::builder(&pair.own).build()?, Stream::DEFAULT);
    let walls = fragment(&pool, on)?;
    let mut all = vec![filled(&pool, on, 16 * MIB, 1)?];
    assert!(pair.increment(&mut all[0]).is_err_and(|why| why.to_string().contains("enable peer")));
    pair.own.enable_peer_access(&pair.peer)?;
    pair.own.enable_peer_access(&pair.peer)?;
    all.extend([filled(&pool, on, 16 * MIB, 1)?, filled(&pool, on, 64 * MIB, 1)?]);
    assert!(is_stitched(&all[0], &walls)? && is_stitched(&all[1], &walls)?);
    for other in
        [Pool::builder(&pair.own).paging(PagingMode::Off), Pool::builder(&pair.own).shareable()]
    {
        assert_eq!(pair.increment(&mut filled(&other.build()?, on, MIB, 1)?)?, 0x0101_0102);
    }
    for round in 2..4 {
        for storage in &mut all {
            assert_eq!(pair.increment(storage)?, 0x0101_0100 + round);
        }
        let mut late = filled(&pool, on, 2 * MIB, 1)?;
        zero(&pair.stream, &mut late.cuda_mut_on::<u8>(&pair.stream)?)?;
        // SAFETY: there is no other thread, and no kernel argument is kept.
        unsafe { pool.pause(Keep::Contents) }?;
        pool.resume()?;
        assert!(holds(&late, 0)?);
    }
    let mut imported = Storage::import(&pair.own, all[0].export()?.handle(), DType::U8)?;
    assert_eq!(pair.increment(&mut imported)?, 0x0101_0104);
    Ok(())
}

#[test]
fn a_peers_stream_holds_a_block_back_and_its_free_does_not_wait() -> Outcome {
    let session = start();
    let (Some(driver), Some(pair)) = (session.controls_or_skip(), Pair::open(&session)?) else {
        return Ok(());
    };
    pair.own.enable_peer_access(&pair.peer)?;
    pair.peer.enable_peer_access(&pair.own)?;
    let pool = Pool::builder(&pair.own).limit(8 * MIB).build()?;
    driver.hold_stream(pair.stream.cu_stream());
    let mut used = filled(&pool, Stream::DEFAULT, 4 * MIB, 1)?;
    zero(&pair.stream, &mut used.cuda_mut_on::<u8>(&pair.stream)?)?;
    let (address, waits) = (used.address(), driver.waits());
    drop(used);
    let next = filled(&pool, Stream::DEFAULT, 4 * MIB, 2)?;
    assert!(
        next.address() != address && pool.stats().pending == 4 * MIB && driver.waits() == waits
    );
    let last = filled(&pool, Stream::DEFAULT, 4 * MIB, 3)?;
    driver.finish_work();
    assert!(holds(&next, 2)? && holds(&last, 3)?);
    Ok(())
}

#[test]
fn a_lost_peer_does_not_take_the_device_with_it() -> Outcome {
    let session = start();
    let (Some(driver), Some(pair)) = (session.controls_or_skip(), Pair::open(&session)?) else {
        return Ok(());
    };
    pair.own.enable_peer_access(&pair.peer)?;
    let pool = Pool::builder(&pair.own).build()?;
    let used = filled(&pool, Stream::DEFAULT, 4 * MIB, 1)?;
    used.mark_used(pair.own.adopt_stream(&pair.stream)?)?;
    driver.lose_device(1);
    assert!(holds(&used, 1)?);
    drop(used);
    assert_eq!(pool.trim()?, 4 * MIB);
    Ok(())
}
