//! Graphs that share their scratch, and streams that fork into a capture.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use millpond::cuda::{Cuda, Graph};
use millpond::*;

use crate::{MIB, Outcome, filled, holds, start};

struct Rig {
    group: GraphGroup,
    pool: Pool,
    stream: Arc<CudaStream>,
    id: Stream,
    device: Arc<Cuda>,
}

impl Rig {
    fn new() -> Outcome<Self> {
        let device = Cuda::open(0)?;
        let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
        let id = device.adopt_stream(&stream)?;
        Ok(Self { group: GraphGroup::new(&pool), pool, stream, id, device })
    }

    /// A graph that passes `byte` through the ends of three blocks, of `peak` bytes in all.
    fn record(&self, peak: u64, byte: u8) -> Result<(Graph, Storage)> {
        let work = || {
            let mut chain = vec![filled(&self.pool, self.id, 256, byte)?];
            for size in [peak / 8, peak / 2, peak / 8 * 3] {
                let builder = Storage::builder(&self.pool).stream(self.id);
                // SAFETY: only the end that is written here is read.
                let mut next = unsafe { builder.uninit(&[size as usize], DType::U8) }?;
                let (last, end) = (&chain[chain.len() - 1], next.len() - 256);
                next.view_mut(end..)?.copy_from(&last.view(last.len() - 256..)?)?;
                chain.push(next);
            }
            let (mut output, last) = (chain.remove(0), &chain[2]);
            output.fill(0u8)?;
            output.copy_from(&last.view(last.len() - 256..)?).map(|()| output)
        };
        // SAFETY: the graphs run on one stream, and each output is read right after its launch.
        unsafe { Graph::capture_in(&self.group, &self.stream, work) }
    }
}

fn gives((graph, output): &mut (Graph, Storage), byte: u8) -> Result<bool> {
    // SAFETY: all its memory is the pool's, and no other stream uses it.
    unsafe { graph.launch() }?;
    holds(output, byte)
}

#[test]
fn thirty_five_graphs_take_what_the_largest_needs_in_any_order() -> Outcome {
    let rising: Vec<u8> = (1..=35).collect();
    let mut orders = [rising.clone(), rising.iter().rev().copied().collect(), rising];
    fastrand::Rng::with_seed(1).shuffle(&mut orders[2]);
    for batches in orders {
        let _session = start();
        let rig = Rig::new()?;
        let record = |&batch: &u8| rig.record(128 * MIB * u64::from(batch) / 35, batch);
        let mut graphs = batches.iter().map(record).collect::<Result<Vec<_>>>()?;
        let (stats, needed) = (rig.pool.stats(), 128 * MIB + 35 * 256);
        assert!(stats.peak_reserved <= needed + needed / 20, "{stats}: {batches:?}");
        rig.pool.trim()?;
        for (graph, &batch) in graphs.iter_mut().zip(&batches).rev() {
            assert!(gives(graph, batch)?);
        }
    }
    Ok(())
}

#[test]
fn a_graph_outlives_its_siblings_and_the_memory_returns_with_the_last() -> Outcome {
    let _session = start();
    let rig = Rig::new()?;
    let (first, mut second) = (rig.record(32 * MIB, 1)?, rig.record(16 * MIB, 2)?);
    let Rig { group, pool, id, .. } = rig;
    drop((group, first));
    pool.trim()?;
    let other = filled(&pool, id, 32 * MIB, 9)?;
    assert!(gives(&mut second, 2)? && holds(&other, 9)? && pool.stats().held >= 16 * MIB);
    // SAFETY: all its memory is the pool's, and no other stream uses it.
    unsafe { second.0.launch() }?;
    drop((second, other));
    pool.trim()?;
    assert_eq!(pool.stats().reserved, 0);
    Ok(())
}

#[test]
fn a_forked_stream_allocates_and_reads_inside_a_capture_and_the_graph_holds_it_all() -> Outcome {
    let _session = start();
    let Rig { pool, stream, id, device, .. } = &Rig::new()?;
    let fork = device.context().new_stream()?;
    let (forked, outside) = (device.adopt_stream(&fork)?, device.create_stream()?);
    let weight = filled(pool, Stream::DEFAULT, 2 * MIB, 7)?;
    let work = || -> Outcome<_> {
        let input = filled(pool, *id, 2 * MIB, 5)?;
        assert!(!device.is_forked(forked, *id));
        fork.join(stream)?;
        assert!(device.is_forked(forked, *id) && !device.is_forked(outside, *id));
        // The origin may still be writing this when the fork starts on its own scratch.
        let freed = filled(pool, *id, 2 * MIB, 0xDD)?.address();
        let scratch = Storage::builder(pool).stream(forked).copy_of(&input)?;
        assert_ne!(scratch.address(), freed);
        let read = Storage::builder(pool).stream(forked).copy_of(&weight)?;
        assert!(matches!(scratch.to_bytes(), Err(Error::Recording(_))));
        let output = Storage::builder(pool).stream(*id).copy_of(&scratch)?;
        stream.join(&fork)?;
        Ok((output, read))
    };
    // SAFETY: the outputs are read after a launch.
    let (mut graph, (output, read)) = unsafe { Graph::capture(pool, stream, work) }?;
    drop(weight);
    pool.trim()?;
    let others = [*id, forked, Stream::DEFAULT].map(|on| filled(pool, on, 2 * MIB, 9));
    // SAFETY: all its memory is the pool's, and only its blocks' own streams use it.
    unsafe { graph.launch() }?;
    assert!(holds(&read, 7)? && holds(&output, 5)?);
    for other in others {
        assert!(holds(&other?, 9)?);
    }
    Ok(())
}
