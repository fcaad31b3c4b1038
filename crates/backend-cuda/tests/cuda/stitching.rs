//! Blocks whose pages have a second address, and a driver that refuses pages.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use millpond::cuda::{Cuda, CudaStorage, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, fragment, holds, is_stitched, start};

/// The codes of a full device: CUDA's, and that of WSL2.
const FULL: [u32; 2] = [2, 600];

/// `to[i] = to[i] * keep + from[i] * take + (i + 1) * seed` for every `stride`th `i`, after a
/// delay of `spins` turns.
const MIX: &str = "
.version 7.0
.target sm_52
.address_size 64

.visible .entry mix(
    .param .u64 to, .param .u64 from, .param .u32 n, .param .u32 stride,
    .param .u32 keep, .param .u32 take, .param .u32 seed, .param .u32 spins)
{
    .reg .pred %p<3>;
    .reg .b32 %r<16>;
    .reg .b64 %rd<8>;

    ld.param.u64 %rd1, [to];
    ld.param.u64 %rd2, [from];
    ld.param.u32 %r1, [n];
    ld.param.u32 %r2, [stride];
    ld.param.u32 %r3, [keep];
    ld.param.u32 %r4, [take];
    ld.param.u32 %r5, [seed];
    ld.param.u32 %r6, [spins];
    mov.u32 %r7, %ctaid.x;
    mov.u32 %r8, %ntid.x;
    mov.u32 %r9, %tid.x;
    mad.lo.s32 %r10, %r7, %r8, %r9;
    mul.lo.s32 %r10, %r10, %r2;
    setp.ge.u32 %p1, %r10, %r1;
    @%p1 bra DONE;
    mad.lo.s32 %r11, %r10, %r5, %r5;
SPIN:
    setp.eq.u32 %p2, %r6, 0;
    @%p2 bra WORK;
    mad.lo.s32 %r11, %r11, %r11, %r6;
    sub.s32 %r6, %r6, 1;
    bra SPIN;
WORK:
    cvta.to.global.u64 %rd3, %rd1;
    cvta.to.global.u64 %rd4, %rd2;
    mul.wide.u32 %rd5, %r10, 4;
    add.s64 %rd6, %rd3, %rd5;
    add.s64 %rd7, %rd4, %rd5;
    ld.global.u32 %r12, [%rd6];
    ld.global.u32 %r13, [%rd7];
    mad.lo.s32 %r14, %r12, %r3, %r11;
    mad.lo.s32 %r15, %r13, %r4, %r14;
    st.global.u32 [%rd6], %r15;
DONE:
    ret;
}
";

/// A fragmented pool on a stream of its own, with a checksum of all that its blocks have held.
struct Lane {
    kernel: CudaFunction,
    stride: u32,
    stream: Arc<CudaStream>,
    id: Stream,
    sum: Storage,
    expected: Vec<u32>,
    walls: Vec<Storage>,
    pool: Pool,
}

impl Lane {
    const WORDS: usize = 8 << 20;

    fn new(device: &Arc<Cuda>, stride: u32) -> Outcome<Self> {
        let (pool, stream) = (Pool::builder(device).build()?, device.context().new_stream()?);
        let id = device.adopt_stream(&stream)?;
        let kernel = device.context().load_module(Ptx::from_src(MIX))?.load_function("mix")?;
        let sum = Storage::builder(&pool).stream(id).zeros(&[Self::WORDS], DType::U32)?;
        let (walls, expected) = (fragment(&pool, id)?, vec![0; Self::WORDS]);
        Ok(Self { kernel, stride, stream, id, sum, expected, walls, pool })
    }

    fn mix(&self, to: u64, from: u64, words: usize, factors: [u32; 4]) -> Outcome {
        let (n, [keep, take, seed, spins]) = (words as u32, factors);
        let mut launch = self.stream.launch_builder(&self.kernel);
        launch.arg(&to).arg(&from).arg(&n).arg(&self.stride);
        launch.arg(&keep).arg(&take).arg(&seed).arg(&spins);
        // SAFETY: these are its parameters, and both ends are `words` long and on this stream.
        unsafe { launch.launch(LaunchConfig::for_num_elems(n.div_ceil(self.stride))) }?;
        Ok(())
    }

    /// Queues a kernel that takes a while, so that all that follows waits in the stream.
    fn keep_busy(&self, spins: u32) -> Outcome {
        let scratch = filled(&self.pool, self.id, 4, 0)?;
        let at = scratch.address().ok_or("no address")?;
        self.mix(at, at, 1, [0, 0, 1, spins])
    }

    /// Writes `count` blocks, which together fill the holes, adds them to the sum and frees them.
    fn turn(&mut self, count: usize, seed: u32) -> Outcome {
        let (words, sum) = (Self::WORDS / count, self.sum.address().ok_or("no address")?);
        let take = |_| filled(&self.pool, self.id, 4 * words as u64, 0xEE);
        for (index, block) in (0..count).map(take).collect::<Result<Vec<_>>>()?.iter().enumerate() {
            assert_eq!(is_stitched(block, &self.walls)?, count == 1);
            let (at, seed) = (block.address().ok_or("no address")?, seed + index as u32);
            self.mix(at, at, words, [0, 0, seed, 0])?;
            self.mix(sum + (4 * words * index) as u64, at, words, [31, 1, 0, 0])?;
            for word in (0..words).step_by(self.stride as usize) {
                let expected = &mut self.expected[words * index + word];
                let written = (word as u32 + 1).wrapping_mul(seed);
                *expected = expected.wrapping_mul(31).wrapping_add(written);
            }
        }
        Ok(())
    }
}

#[test]
fn kernels_on_busy_streams_write_through_a_stitch_and_at_home_in_turn() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    if device.paging().is_none_or(|paging| paging.page_size() > 2 * MIB) {
        session.skip("it needs virtual memory with pages of at most 2 MiB");
        return Ok(());
    }
    // The test driver runs a kernel's threads one by one, and all work as late as it may.
    let (stride, spins, rounds) =
        if session.on_gpu() { (1, 200_000_000, 16) } else { (4096, 3, 3) };
    let mut lanes = [Lane::new(&device, stride)?, Lane::new(&device, stride)?];
    let waits = || session.controls().map(|driver| driver.waits());
    let before = waits();
    lanes.iter().try_for_each(|lane| lane.keep_busy(spins))?;
    for (turn, count) in (1..).zip([1, 4].repeat(rounds)) {
        for (index, lane) in (0..).zip(&mut lanes) {
            lane.turn(count, 1000 * turn + 100 * index)?;
        }
    }
    assert_eq!(waits(), before);
    for lane in &lanes {
        assert_eq!(lane.pool.stats().peak_reserved, 72 * MIB);
        assert!(lane.sum.to_vec::<u32>()? == lane.expected, "a kernel saw another's bytes");
        assert!(walls_stand(&lane.walls)?);
    }
    Ok(())
}

fn walls_stand(walls: &[Storage]) -> Result<bool> {
    (1..).zip(walls).try_fold(true, |all, (byte, wall)| Ok(all && holds(wall, byte)?))
}

/// 32 MiB in a stitch, in which no two pages hold the same bytes.
fn patterned(pool: &Pool, walls: &[Storage]) -> Outcome<(Storage, Vec<u8>)> {
    let bytes: Vec<u8> = (0..32).flat_map(|byte| vec![byte; MIB as usize]).collect();
    let storage = Storage::from_slice(pool, &bytes)?;
    assert!(is_stitched(&storage, walls)?);
    Ok((storage, bytes))
}

#[test]
fn every_kind_of_copy_reaches_all_of_a_stitched_block() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let walls = fragment(&pool, Stream::DEFAULT)?;
    let (mut stitched, bytes) = patterned(&pool, &walls)?;
    let across = 7 * MIB as usize..25 * MIB as usize;
    assert!(stitched.view(across.clone())?.to_bytes()? == bytes[across]);

    let mut targets = vec![pool.clone(), Pool::builder(device.pinned()).build()?];
    match Cuda::open(1) {
        Ok(peer) => targets.push(Pool::builder(peer).build()?),
        Err(_) => session.skip("the copy to a peer needs two devices"),
    }
    for target in &targets {
        let copy = stitched.copy_to(target)?;
        stitched.fill(0xEEu8)?;
        stitched.copy_from(&copy)?;
        assert!(copy.to_bytes()? == bytes && stitched.to_bytes()? == bytes, "{target:?}");
    }

    let pinned = Storage::zeros(&targets[1], &[bytes.len()], DType::U8)?;
    let pinned = stitched.download(pinned, &stream)?.wait()?;
    stitched.fill(0xEEu8)?;
    stitched.upload(pinned, &stream)?;
    let mut slice = stream.alloc_zeros::<u8>(bytes.len())?;
    stitched.cuda_on::<u8>(&stream)?.copy_to(slice.as_view_mut())?;
    assert!(stream.clone_dtoh(&slice)? == bytes && walls_stand(&walls)?);
    Ok(())
}

#[test]
fn a_stitched_block_goes_through_dlpack_at_the_address_of_its_stitch() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.create_stream()?);
    let walls = fragment(&pool, Stream::DEFAULT)?;
    let (stitched, bytes) = patterned(&pool, &walls)?;
    let (address, tensor) = (stitched.address(), stitched.into_dlpack(&[bytes.len()], stream)?);
    pool.trim()?;
    let imported = Storage::from_dlpack(tensor, &device, stream)?;
    assert!(imported.address() == address && imported.to_bytes()? == bytes);
    drop(imported);
    assert_eq!(pool.trim()?, 32 * MIB);
    Ok(())
}

#[test]
fn a_capture_stitches_and_grows_whatever_its_mode_forbids() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let id = device.adopt_stream(&stream)?;
    let walls = fragment(&pool, id)?;
    let asked = || session.controls().map(|driver| driver.count("cuMemGetInfo"));
    let before = asked();
    let work = || -> Outcome<_> {
        let scratch = filled(&pool, id, 32 * MIB, 9)?;
        assert!(is_stitched(&scratch, &walls)?);
        Ok(Storage::builder(&pool).stream(id).copy_of(&scratch)?)
    };
    // SAFETY: the output is read after a launch.
    let (mut graph, output) = unsafe { Graph::capture(&pool, &stream, work) }?;
    assert!(asked() > before || session.on_gpu());
    pool.trim()?;
    // SAFETY: all its memory is the pool's, and no other stream uses it.
    unsafe { graph.launch() }?;
    assert!(holds(&output, 9)? && walls_stand(&walls)?);
    Ok(())
}

/// The test driver objects to an unmap under queued work, and to whatever is left over.
#[test]
fn a_stitch_with_queued_work_is_undone_by_trim_a_lower_limit_or_a_drop() -> Outcome {
    let ways: [fn(&Pool) -> Result<()>; 3] =
        [|pool| pool.trim().map(drop), |pool| pool.set_limit(Some(8 * MIB)), |_| Ok(())];
    for (way, release) in ways.into_iter().enumerate() {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        let device = Cuda::open(0)?;
        let (pool, id) = (Pool::builder(&device).build()?, device.create_stream()?);
        driver.hold_stream(device.native_stream(id)?.cu_stream());
        let walls = fragment(&pool, id)?;
        assert!(is_stitched(&filled(&pool, id, 32 * MIB, 9)?, &walls)?);
        release(&pool)?;
        if way < 2 {
            assert_eq!((driver.used_bytes(0), driver.leaks()["mappings"]), (8 * MIB, 4));
            assert!(walls_stand(&walls)?);
        }
        drop((walls, pool));
        assert_eq!((driver.used_bytes(0), driver.leaks().get("ranges")), (0, None));
    }
    Ok(())
}

#[test]
fn a_run_of_handles_is_opened_by_one_call_and_a_stitch_is_made_once() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let counts = || ["cuMemCreate", "cuMemMap", "cuMemSetAccess"].map(|call| driver.count(call));
    let _walls = fragment(&pool, Stream::DEFAULT)?;
    assert_eq!(counts(), [20, 20, 8]);
    pool.deallocate(pool.allocate(&Request::new(32 * MIB))?)?;
    assert_eq!(counts(), [20, 36, 9]);
    let before = driver.total_calls();
    pool.deallocate(pool.allocate(&Request::new(32 * MIB))?)?;
    assert_eq!((driver.total_calls(), driver.waits()), (before, 0));
    Ok(())
}

#[test]
fn a_driver_that_refuses_paging_gives_whole_regions_and_the_stats_say_why() -> Outcome {
    let calls = ["cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"];
    for (call, code) in calls.into_iter().flat_map(|call| [2, 600, 801].map(|code| (call, code))) {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        driver.fail_always(call, code);
        let pool = Pool::builder(Cuda::open(0)?).build()?;
        let walls = fragment(&pool, Stream::DEFAULT)?;
        assert!(holds(&filled(&pool, Stream::DEFAULT, 32 * MIB, 9)?, 9)? && walls_stand(&walls)?);
        let stats = pool.stats();
        assert_eq!((stats.paging, stats.failures), (PagingMode::Off, 0), "{call}, {code}");
        let why = stats.paging_refused.ok_or("no reason")?;
        assert!(code != 801 || why.contains(call) && why.contains("801"), "{why}");
        assert_eq!(driver.used_bytes(0), stats.reserved, "{call}, {code}");
    }
    Ok(())
}

#[test]
fn a_request_beyond_what_the_device_has_free_fails_within_ten_calls() -> Outcome {
    for mode in [PagingMode::Stitch, PagingMode::Move, PagingMode::Off] {
        let session = start();
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        driver.set_capacity(0, 80 << 30);
        let device = Cuda::open(0)?;
        let others = Pool::builder(&device).policy(Policy::Direct).build()?;
        let _taken = AllocGuard::new(&others, &Request::new(40 << 30))?;
        let pool = Pool::builder(&device).paging(mode).build()?;
        // As in any CUDA program. A thread without one pays for setting and restoring it.
        device.context().bind_to_thread()?;
        let before = driver.total_calls();
        let refused = pool.allocate(&Request::new(41 << 30));
        assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{refused:?}");
        assert!(driver.total_calls() - before <= 10, "{mode}: {:?}", driver.calls());
        assert_eq!(pool.stats().paging, mode);
        pool.deallocate(pool.allocate(&Request::new(40 << 30))?)?;
    }
    Ok(())
}

#[test]
fn a_device_that_fills_during_a_stitch_or_a_move_is_retried_and_then_out_of_memory() -> Outcome {
    let faults = [("cuMemMap", 1), ("cuMemMap", 3), ("cuMemSetAccess", 1), ("cuMemCreate", 2)];
    let cases = faults.into_iter().flat_map(|fault| FULL.map(|code| (fault, code)));
    for ((call, nth), code) in cases {
        for (mode, for_good) in
            [PagingMode::Stitch, PagingMode::Move].into_iter().flat_map(|m| [(m, false), (m, true)])
        {
            let session = start();
            let Some(driver) = session.controls_or_skip() else { return Ok(()) };
            driver.set_capacity(0, 44 * MIB);
            let pool = Pool::builder(Cuda::open(0)?).paging(mode).build()?;
            let walls = fragment(&pool, Stream::DEFAULT)?;
            let case = format!("{mode}, {call} {nth}, code {code}, for good: {for_good}");
            if for_good {
                driver.fail_from(call, nth, code);
                let refused = filled(&pool, Stream::DEFAULT, 36 * MIB, 8);
                assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{case}: {refused:?}");
                assert_eq!(driver.used_bytes(0), pool.stats().reserved, "{case}");
                pool.verify()?;
                driver.clear_faults();
            } else {
                driver.fail_nth(call, nth, code);
            }
            let large = filled(&pool, Stream::DEFAULT, 36 * MIB, 9);
            let large = large.map_err(|why| format!("{case}: {why}"))?;
            assert!(holds(&large, 9)? && walls_stand(&walls)?, "{case}");
            assert_eq!(pool.stats().paging, mode, "{case}");
        }
    }
    Ok(())
}

#[test]
fn mappings_and_ranges_stay_bounded_over_random_large_sizes() -> Outcome {
    let session = start();
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let (mut rng, mut live) = (fastrand::Rng::with_seed(3), Vec::new());
    for step in 0..100_000 {
        if live.len() == 24 {
            drop(live.swap_remove(rng.usize(..24)));
        }
        live.push(AllocGuard::new(&pool, &Request::new(rng.u64(MIB..48 * MIB)))?);
        if step % 2000 == 0 {
            let alive = driver.leaks();
            assert!(alive["mappings"] < 12_000 && alive["ranges"] < 1200, "{alive:?}");
        }
    }
    assert!(driver.count("cuMemUnmap") > 0 && driver.waits() == 0, "{:?}", driver.calls());
    Ok(())
}
