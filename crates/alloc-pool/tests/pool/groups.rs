//! Graphs that share their scratch, and captures on several streams.

use std::num::NonZeroU64;

use millpond_alloc_core::null::NullBuilder;
use millpond_alloc_core::{Block, Capture, Error, GraphGroup, Request, Result, Stream};
use millpond_alloc_pool::{Policy, Pool};

use crate::support::*;

const MAIN: Stream = Stream::DEFAULT;
const FORK: Stream = Stream::new(1);

fn begin(group: &GraphGroup, stream: Stream) -> Result<Capture> {
    // SAFETY: no graph ever runs.
    unsafe { group.begin(stream) }
}

/// Records a few layers whose scratch peaks at `peak` bytes, and keeps a small output.
fn record(pool: &Pool, group: &GraphGroup, peak: u64) -> Result<(Capture, Block)> {
    let (mut capture, eighth) = (begin(group, MAIN)?, peak / 8);
    let mut hidden = take(pool, eighth)?;
    for _ in 0..3 {
        let (wide, scores) = (take(pool, 4 * eighth)?, take(pool, 3 * eighth)?);
        free(pool, [hidden, scores])?;
        hidden = take(pool, eighth)?;
        free(pool, [wide])?;
    }
    let output = take(pool, peak / 1024)?;
    free(pool, [hidden])?;
    capture.end();
    Ok((capture, output))
}

#[test]
fn graphs_of_a_group_take_what_the_largest_needs_in_any_order() -> Result<()> {
    let rising: Vec<u64> = (1..=35).map(|batch| 128 * MIB * batch / 35).collect();
    let mut orders = vec![rising.clone(), rising.iter().rev().copied().collect()];
    for seed in 0..8 {
        orders.push(rising.clone());
        fastrand::Rng::with_seed(seed).shuffle(orders.last_mut().expect("just pushed"));
    }
    for policy in pools().into_iter().filter(|&policy| fits_best(policy)) {
        for peaks in &orders {
            let device = null().manual_fences().build()?;
            let pool = Pool::builder(&device).policy(policy).build()?;
            let group = GraphGroup::new(&pool);
            let graphs = peaks.iter().map(|&peak| record(&pool, &group, peak));
            let (captures, outputs): (Vec<_>, Vec<_>) = graphs.collect::<Result<_>>()?;
            let needed = 128 * MIB + pool.stats().live;
            let reserved = device.counts().peak_reserved;
            assert!(reserved <= needed + needed / 20, "{reserved} for {needed}: {peaks:?}");
            balanced(&pool, &device)?;
            free(&pool, outputs)?;
            drop((captures, group));
            assert_eq!((pool.trim()?, device.counts().mappings), (reserved, 0));
        }
    }
    Ok(())
}

#[test]
fn a_groups_memory_returns_with_its_last_graph() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let group = GraphGroup::new(pool);
        let mut captures = Vec::new();
        for stream in [MAIN, FORK] {
            let mut capture = begin(&group, stream)?;
            free(pool, [take_on(pool, 8 * MIB, stream)?])?;
            capture.end();
            captures.push(capture);
        }
        drop((group, captures.remove(0)));
        assert_eq!((pool.trim()?, pool.stats().held), (0, 8 * MIB));
        drop(captures);
        assert_eq!((pool.trim()?, device.counts().reserved), (8 * MIB, 0));
        Ok(())
    })
}

#[test]
fn what_a_graph_reads_is_no_scratch_for_the_next() -> Result<()> {
    each(Policy::all(), NullBuilder::manual_fences, |pool, device, _| {
        let (group, weight) = (GraphGroup::new(pool), take(pool, 8 * MIB)?);
        let place = Extent::of(&weight);
        let mut first = begin(&group, MAIN)?;
        pool.mark_used(&weight, MAIN)?;
        first.end();
        free(pool, [weight])?;
        let _second = begin(&group, MAIN)?;
        let scratch = take(pool, 8 * MIB)?;
        assert!(!Extent::of(&scratch).collides(place, device));
        free(pool, [scratch])
    })
}

#[test]
fn forked_streams_of_one_graph_share_no_scratch_until_the_next() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, _, _| {
        let group = GraphGroup::new(pool);
        let mut first = begin(&group, MAIN)?;
        first.join(FORK)?;
        for stream in [MAIN, FORK, MAIN, FORK] {
            free(pool, [take_on(pool, 8 * MIB, stream)?])?;
        }
        first.end();
        assert_eq!(pool.stats().held, 16 * MIB);
        let _second = begin(&group, MAIN)?;
        free(pool, take_many(pool, 2, 8 * MIB)?)?;
        assert_eq!(pool.stats().reserved, 16 * MIB);
        Ok(())
    })
}

#[test]
fn a_group_records_one_graph_at_a_time() -> Result<()> {
    each(Policy::all(), NullBuilder::manual_fences, |pool, _, _| {
        let group = GraphGroup::new(pool);
        let mut first = begin(&group, MAIN)?;
        assert!(matches!(begin(&group, FORK), Err(Error::Invalid(_))));
        assert!(matches!(Capture::begin(pool, MAIN), Err(Error::Recording(MAIN))));
        first.end();
        assert!(matches!(first.join(FORK), Err(Error::Invalid(_))));
        begin(&group, FORK).map(drop)
    })
}

/// The graph may be launched on another stream, while that work still runs.
#[test]
fn a_graph_takes_nothing_that_earlier_work_on_its_streams_may_touch() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let earlier = [take(pool, 8 * MIB)?, take_on(pool, 8 * MIB, FORK)?];
        let places = earlier.each_ref().map(Extent::of);
        [MAIN, FORK].into_iter().for_each(|stream| device.queue_work(stream));
        let mut capture = Capture::begin(pool, MAIN)?;
        free(pool, earlier)?;
        capture.join(FORK)?;
        let scratch = [take(pool, 8 * MIB)?, take_on(pool, 8 * MIB, FORK)?];
        for place in scratch.iter().map(Extent::of) {
            assert!(places.iter().all(|earlier| !earlier.collides(place, device)));
        }
        free(pool, scratch)
    })
}

fn take_again(pool: &Pool, (address, size): (u64, u64)) -> Result<Block> {
    pool.allocate(&Request::new(size).at(NonZeroU64::new(address).expect("an address")))
}

fn place(block: &Block) -> (u64, u64) {
    (block.address().expect("an address"), block.size())
}

#[test]
fn the_outputs_of_any_earlier_graph_can_be_taken_again_where_they_were() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let (group, mut random) = (GraphGroup::new(pool), fastrand::Rng::with_seed(3));
        let mut graphs: Vec<Vec<(u64, u64)>> = vec![Vec::new()];
        for _ in 0..40 {
            let _capture = begin(&group, MAIN)?;
            let parent = &graphs[random.usize(..graphs.len())];
            let mut live: Vec<_> =
                parent.iter().map(|&at| take_again(pool, at)).collect::<Result<_>>()?;
            assert_eq!(live.iter().map(place).collect::<Vec<_>>(), *parent);
            for _ in 0..6 {
                let most = [4096, 3 * MIB, 24 * MIB][random.usize(..3)];
                let block = take(pool, random.u64(1..most))?;
                assert!(live.iter().all(|b| !Extent::of(b).collides(Extent::of(&block), device)));
                live.push(block);
                if live.len() > 4 {
                    free(pool, [live.swap_remove(random.usize(..live.len()))])?;
                }
            }
            graphs.push(live.iter().map(place).collect());
            free(pool, live)?;
            balanced(pool, device)?;
        }
        let held = pool.snapshot()?.regions.into_iter().flat_map(|region| region.extents);
        let held: u64 = held.filter(|e| e.capture == group.id()).map(|e| e.size).sum();
        assert_eq!(held, pool.stats().held);
        Ok(())
    })
}

#[test]
fn only_a_groups_own_scratch_can_be_taken_by_its_address() -> Result<()> {
    each(pools(), NullBuilder::manual_fences, |pool, device, _| {
        let (group, cached) = (GraphGroup::new(pool), take(pool, 4 * MIB)?);
        let capture = begin(&group, MAIN)?;
        let (live, freed) = (take(pool, 4 * MIB)?, take(pool, 4 * MIB)?);
        let [was_cached, is_live, scratch] = [&cached, &live, &freed].map(place);
        free(pool, [cached, freed])?;
        let refused = |at| matches!(take_again(pool, at), Err(Error::Invalid(_)));
        assert!(refused(was_cached) && refused(is_live) && refused((256, MIB)));
        assert!(refused((scratch.0, 9 * MIB)) && refused((scratch.0 + 1, MIB)));
        drop(capture);
        assert!(refused(scratch));
        let _other = Capture::begin(pool, MAIN)?;
        assert!(refused(scratch));
        free(pool, [live])?;
        balanced(pool, device)
    })
}
