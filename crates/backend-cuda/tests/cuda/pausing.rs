//! Pause, resume and forks, with real bytes.

use millpond::cuda::{Cuda, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, is_stitched, start};

fn pause(pool: &Pool, keep: Keep) -> Result<()> {
    // SAFETY: there is no other thread, and the tests keep no slice or kernel argument.
    unsafe { pool.pause(keep) }
}

fn pattern(seed: u8, len: u64) -> Vec<u8> {
    (0..=250).map(|byte: u8| byte ^ seed).cycle().take(len as usize).collect()
}

/// Plain, stitched, growable and forked storage, with its writes still queued.
fn assortment(pool: &Pool, stream: Stream) -> Result<Vec<Storage>> {
    let mut all = [2 * MIB; 3]
        .map(|size| filled(pool, stream, size, 1))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    all = vec![all.swap_remove(1)];
    let mut stitched = filled(pool, stream, 4 * MIB, 5)?;
    assert!(is_stitched(&stitched, &all)?);
    stitched.view_mut(1 << 20..3 << 20)?.write(&pattern(5, 2 * MIB))?;
    let mut parent = Storage::builder(pool).stream(stream).growable(64 << 20, DType::U8)?;
    parent.extend_from_slice(&pattern(6, 3 * MIB))?;
    let mut fork = parent.fork()?;
    fork.extend_from(&all[0].view(..100)?)?;
    all.extend([
        stitched,
        parent.into_storage(),
        fork.into_storage(),
        filled(pool, stream, 100, 7)?,
    ]);
    Ok(all)
}

fn contents(all: &[Storage]) -> Result<Vec<(Option<u64>, Vec<u8>)>> {
    all.iter().map(|one| Ok((one.address(), one.to_bytes()?))).collect()
}

#[test]
fn kept_bytes_come_back_and_dropped_ones_are_zeros_whoever_had_the_pages() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let (pool, other) = (Pool::builder(&device).build()?, Pool::builder(&device).build()?);
    let stream = device.create_stream()?;
    let mut all = assortment(&pool, stream)?;
    let mut expected = contents(&all)?;
    all[0].fill(9u8)?;
    expected[0].1.fill(9);
    for keep in [Keep::Contents, Keep::contents_in(Direct::new(device.pinned())), Keep::Nothing] {
        if matches!(keep, Keep::Nothing) {
            expected.iter_mut().for_each(|(_, bytes)| bytes.fill(0));
        }
        pause(&pool, keep)?;
        assert_eq!(session.controls().map_or(0, |controls| controls.used_bytes(0)), 0);
        assert!(matches!(all[0].to_bytes(), Err(Error::Paused)));
        drop(filled(&other, Stream::DEFAULT, 64 * MIB, 0xEE)?);
        other.trim()?;
        pool.resume()?;
        assert!(contents(&all)? == expected);
    }
    assert!(pool.stats().host > 0);
    pool.trim()?;
    assert_eq!(pool.stats().host, 0);
    Ok(())
}

#[test]
fn a_graph_replays_after_its_weights_and_its_own_memory_were_paused() -> Outcome {
    let _session = start();
    let (cuda, device) = Cuda::open(0).map(|cuda| (cuda.clone(), Device::new(cuda)))?;
    let (weights, graphs) = (device.tag("weights")?, device.tag("graphs")?);
    let stream = cuda.context().new_stream()?;
    let id = cuda.adopt_stream(&stream)?;
    let model = filled(&weights, id, 4 * MIB, 3)?;
    let work = || {
        assert!(pause(&weights, Keep::Contents).is_err(), "the device was waited for in a capture");
        let copy = |of: &Storage| Storage::builder(&graphs).stream(id).copy_of(of);
        copy(&copy(&model)?)
    };
    // SAFETY: the output is read only after a launch.
    let (mut graph, output) = unsafe { Graph::capture(&graphs, &stream, work) }?;
    for _ in 0..3 {
        pause(&weights, Keep::Contents)?;
        pause(&graphs, Keep::Nothing)?;
        assert_eq!(device.budget()?.reserved(), 0);
        weights.resume()?;
        // SAFETY: the weights are alive and resumed.
        unsafe {
            assert!(matches!(graph.launch(), Err(Error::Paused)));
            graphs.resume()?;
            assert!(holds(&output, 0)?);
            graph.launch()?;
        }
        assert!(holds(&output, 3)?);
    }
    Ok(())
}

#[test]
fn a_fault_at_any_driver_call_loses_no_byte_and_the_call_can_be_repeated() -> Outcome {
    // One call fails, or all from there on; with "out of memory", or with another code.
    for (lasts, code) in [(false, 2), (false, 999), (true, 999)] {
        let session = start();
        let Some(controls) = session.controls_or_skip() else { return Ok(()) };
        let device = Cuda::open(0)?;
        let pool = Pool::builder(&device).build()?;
        let all = assortment(&pool, device.create_stream()?)?;
        let expected = contents(&all)?;
        for resumes in [false, true] {
            for nth in 1.. {
                if resumes {
                    pause(&pool, Keep::Contents)?;
                }
                let call = || if resumes { pool.resume() } else { pause(&pool, Keep::Contents) };
                let before = controls.total_calls();
                if lasts {
                    controls.fail_from("*", nth, code)
                } else {
                    controls.fail_nth("*", nth, code)
                }
                let result = call();
                controls.clear_faults();
                let was_reached = controls.total_calls() - before >= nth;
                if result.is_err() {
                    assert!(lasts || pool.is_paused() == resumes, "call {nth}: {result:?}");
                    call()?;
                }
                pool.resume()?;
                assert!(contents(&all)? == expected, "call {nth}: {result:?}");
                if !was_reached {
                    assert!(nth > 40, "too few calls to mean much");
                    break;
                }
            }
        }
        // The fault also strikes the driver's own releases, which have no second try.
        controls.allow_leaks();
    }
    Ok(())
}

#[test]
fn forks_share_their_prefix_and_then_go_their_own_ways() -> Outcome {
    let session = start();
    let device = Cuda::open(0)?;
    let pool = Pool::builder(&device).build()?;
    let (prefix, token) = (pattern(1, 5 * MIB), filled(&pool, Stream::DEFAULT, 64, 0)?);
    let round = || -> Result<()> {
        let mut parent = GrowableBuffer::new(&pool, 1 << 30, DType::U8)?;
        parent.extend_from_slice(&prefix)?;
        let mut forks = (0..4).map(|_| parent.fork()).collect::<Result<Vec<_>>>()?;
        assert!(matches!(parent.as_view_mut(), Err(Error::ReadOnly)));
        assert!(matches!(forks[0].view_mut((4 << 20) - 1..), Err(Error::ReadOnly)));
        parent.view_mut(parent.shared_len()..)?.fill(0xFFu8)?;
        drop(parent);
        for (byte, fork) in (0..).zip(&mut forks) {
            fork.extend_from(&token)?;
            fork.view_mut(prefix.len()..)?.fill::<u8>(byte)?;
        }
        forks[0].truncate(3 << 20)?;
        assert_eq!(forks[0].extend_from_slice(&[9u8; 10])?, Growth::Copied);
        assert!(forks[0].as_view().to_bytes()? == [&prefix[..3 << 20], &[9; 10]].concat());
        for (byte, fork) in (0..).zip(&forks).skip(1) {
            assert!(fork.as_view().to_bytes()? == [&prefix[..], &[byte; 64]].concat());
        }
        Ok(())
    };
    round()?;
    assert_eq!(pool.stats().peak_reserved, (1 + 3 + 4 + 1) * 2 * MIB);
    let memory_calls = || {
        session
            .controls()
            .map(|controls| ["cuMemMap", "cuMemUnmap"].map(|call| controls.count(call)))
    };
    round()?;
    let warm = memory_calls();
    round()?;
    assert_eq!(memory_calls(), warm);
    Ok(())
}

#[test]
fn a_fork_keeps_its_bytes_if_its_parent_is_dropped_during_a_pause() -> Outcome {
    let _session = start();
    let pool = Pool::builder(Cuda::open(0)?).build()?;
    let mut parent = GrowableBuffer::new(&pool, 64 << 20, DType::U8)?;
    parent.extend_from_slice(&pattern(6, 5 * MIB))?;
    let fork = parent.fork()?;
    pause(&pool, Keep::Contents)?;
    drop(parent);
    pool.resume()?;
    assert!(fork.into_storage().to_bytes()? == pattern(6, 5 * MIB));
    Ok(())
}

#[test]
fn a_graph_takes_what_a_warm_up_on_its_stream_left_in_another_tag() -> Outcome {
    let _session = start();
    let cuda = Cuda::open(0)?;
    let (device, stream) = (Device::new(&cuda), cuda.context().new_stream()?);
    device.budget()?.set_limit(Some(16 * MIB))?;
    let (graphs, id) = (device.tag("graphs")?, cuda.adopt_stream(&stream)?);
    drop(filled(&device.tag("weights")?, id, 16 * MIB, 3)?);
    // SAFETY: the output is read after the launch, and all the graph's memory is the pool's.
    let output = unsafe {
        let (mut graph, output) =
            Graph::capture(&graphs, &stream, || filled(&graphs, id, 8 * MIB, 4))?;
        graph.launch().map(|()| output)?
    };
    assert!(holds(&output, 4)?);
    Ok(())
}
