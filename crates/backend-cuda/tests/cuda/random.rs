//! Random streams, marks, graphs and late work: no block's bytes are ever another's.
//!
//! Each block gets its own byte at every multiple of [`GRID`] in it. Its users copy those bytes to
//! a log, in stream order, and the host looks at the log only at the end. Only the program's own
//! dependencies order the streams, so memory that is reused too early shows there.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use fastrand::Rng;
use millpond::cuda::{Cuda, Graph};
use millpond::kit::Location;
use millpond::*;
use millpond_cuda_test_driver::harness::Controls;

use crate::{MIB, Outcome, start};

const GRID: u64 = MIB / 2;
const LOG: u64 = 1 << 16;

struct Tensor {
    block: AllocGuard,
    byte: u8,
}

impl Tensor {
    fn spots(&self) -> impl Iterator<Item = Location<'_>> {
        let start = self.block.address().unwrap_or(0);
        let inside =
            (start.next_multiple_of(GRID) - start..self.block.size()).step_by(GRID as usize);
        inside.filter_map(|by| self.block.location().map(|at| at.region.at(at.offset + by)))
    }
}

/// A graph, its group, and the part of the log that it writes.
struct Recorded(Graph, usize, Range<usize>);

struct Job {
    rng: Rng,
    device: Arc<Cuda>,
    pool: Pool,
    streams: Vec<(Arc<CudaStream>, Stream)>,
    /// The graphs of group `n` are launched on stream `n`, which is never replaced.
    groups: [GraphGroup; 2],
    graphs: Vec<Recorded>,
    live: Vec<Tensor>,
    log: Arc<AllocGuard>,
    /// What each byte of the log should be, if it is ever written.
    expected: Vec<(u8, bool)>,
}

impl Job {
    fn new(seed: u64) -> Outcome<Self> {
        let (mut rng, device) = (Rng::with_seed(seed), Cuda::open(0)?);
        let builder = Pool::builder(&device);
        let pool = match seed % 6 {
            0 => builder.paging(PagingMode::Move),
            1 => builder.paging(PagingMode::Off),
            2 => builder.policy(Policy::Pow2),
            3 => builder.policy(Policy::Planned),
            _ => builder,
        }
        .build()?;
        pool.set_limit((rng.u8(..3) == 0).then_some(96 * MIB))?;
        let context = device.context();
        let mut streams = vec![context.default_stream()];
        for _ in 0..3 {
            streams.push(context.new_stream()?);
        }
        streams.insert(
            2,
            if rng.bool() { context.per_thread_stream() } else { context.new_stream()? },
        );
        let adopt = |stream| device.adopt_stream(&stream).map(|id| (stream, id));
        let streams = streams.into_iter().map(adopt).collect::<Result<_>>()?;
        let logs = Pool::builder(&device).policy(Policy::Direct).build()?;
        let log = Arc::new(AllocGuard::new(&logs, &Request::new(LOG))?);
        let groups = [GraphGroup::new(&pool), GraphGroup::new(&pool)];
        let (graphs, live, expected) = Default::default();
        Ok(Self { rng, device, pool, streams, groups, graphs, live, log, expected })
    }

    /// A new tensor, unless the pool is full.
    fn make(&mut self, stream: Stream) -> Result<Option<Tensor>> {
        let request = Request::new(self.rng.u64(GRID..7 * MIB)).stream(stream);
        let tensor = match AllocGuard::new(&self.pool, &request) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            block => Tensor { block: block?, byte: self.rng.u8(..) },
        };
        for at in tensor.spots() {
            // SAFETY: the byte is in the block, which is new on this stream.
            unsafe { self.device.fill(at, 1, tensor.byte, stream) }?;
        }
        Ok(Some(tensor))
    }

    /// Queues a copy of one byte to the end of the log.
    fn note(&mut self, from: Location<'_>, byte: u8, stream: Stream) -> Outcome {
        assert!((self.expected.len() as u64) < LOG);
        let to = self.log.location().ok_or("no log")?.region.at(self.expected.len() as u64);
        self.expected.push((byte, true));
        // SAFETY: both bytes are alive, and `stream` follows the source's last write.
        Ok(unsafe { self.device.copy(from, to, 1, stream) }?)
    }

    fn read(&mut self, tensor: &Tensor, stream: Stream) -> Outcome {
        self.pool.mark_used(&tensor.block, stream)?;
        tensor.spots().try_for_each(|at| self.note(at, tensor.byte, stream))
    }

    /// Reads a tensor on its own stream, and frees it. An unmarked free takes the fast path.
    fn retire(&mut self, tensor: Tensor) -> Outcome {
        tensor.spots().try_for_each(|at| self.note(at, tensor.byte, tensor.block.stream()))
    }

    fn capture(&mut self) -> Outcome {
        let first = self.rng.usize(1..self.streams.len());
        let second = 1 + first % (self.streams.len() - 1);
        let [(origin, id), (fork, forked)] = [first, second].map(|at| self.streams[at].clone());
        let (index, start) = (self.rng.usize(..2), self.expected.len());
        let group = self.groups[index].clone();
        let work = || -> Outcome {
            let streams =
                if self.rng.bool() { fork.join(&origin).map(|()| [id, forked])? } else { [id; 2] };
            let mut scratch = Vec::new();
            for _ in 0..self.rng.usize(1..6) {
                let stream = streams[self.rng.usize(..2)];
                scratch.extend(self.make(stream)?);
                if !scratch.is_empty() && self.rng.bool() {
                    self.retire(scratch.remove(0))?;
                }
            }
            // A weight, which the job may free long before the graph's last launch.
            if let Some(at) =
                self.live.iter().position(|live| streams.contains(&live.block.stream()))
            {
                let weight = self.live.swap_remove(at);
                self.read(&weight, weight.block.stream())?;
                self.live.push(weight);
            }
            scratch.into_iter().try_for_each(|tensor| self.retire(tensor))?;
            if streams[1] == forked {
                origin.join(&fork)?;
            }
            Ok(())
        };
        // SAFETY: a group's graphs run on one stream, and no block outlives its capture.
        let (graph, ()) = unsafe { Graph::capture_in(&group, &origin, work) }?;
        self.expected[start..].iter_mut().for_each(|(_, is_checked)| *is_checked = false);
        self.graphs.push(Recorded(graph, index, start..self.expected.len()));
        Ok(())
    }

    fn launch(&mut self, index: usize) -> Outcome {
        let Recorded(graph, group, written) = &mut self.graphs[index];
        let ((stream, id), written) = (self.streams[*group].clone(), written.clone());
        // SAFETY: the log outlives every launch, and all else is the pool's.
        unsafe { graph.launch_on(&stream) }?;
        let log = Arc::clone(&self.log);
        let region = log.location().ok_or("no log")?.region;
        written
            .into_iter()
            .try_for_each(|at| self.note(region.at(at as u64), self.expected[at].0, id))
    }

    fn step(&mut self, driver: Option<&Controls>) -> Outcome {
        let which = self.rng.usize(..self.streams.len());
        let (stream, id) = self.streams[which].clone();
        let tensor = self.rng.choice(0..self.live.len());
        let graph = self.rng.choice(0..self.graphs.len());
        match (self.rng.u8(..100), tensor, graph) {
            (0..35, ..) if self.live.len() < 8 => {
                let made = self.make(id)?;
                self.live.extend(made);
            }
            (0..62, Some(at), _) => {
                let tensor = self.live.swap_remove(at);
                self.retire(tensor)?;
            }
            (62..68, Some(at), _) => {
                let tensor = self.live.swap_remove(at);
                if let Some(written) = self.device.record(tensor.block.stream())? {
                    self.device.order(id, written)?;
                }
                self.read(&tensor, id)?;
                self.live.push(tensor);
            }
            (68..78, ..) => stream.synchronize()?,
            (78..84, ..) => _ = driver.inspect(|driver| driver.hold_stream(stream.cu_stream())),
            (84..87, ..) => _ = driver.inspect(|driver| driver.release_stream(stream.cu_stream())),
            (87..89, ..) => self.capture()?,
            (89..94, _, Some(at)) => self.launch(at)?,
            (94..96, _, Some(at)) => {
                let Recorded(_, group, _) = self.graphs.swap_remove(at);
                self.groups[group] = GraphGroup::new(&self.pool);
            }
            (96, ..) if which >= self.groups.len() => {
                let new = self.device.context().new_stream()?;
                self.streams[which] = (new.clone(), self.device.adopt_stream(&new)?);
            }
            (97, ..) => _ = self.pool.trim()?,
            (98, ..) => self.pool.end_step(),
            _ => {}
        }
        Ok(())
    }

    /// How many bytes of the log are wrong.
    fn finish(mut self) -> Outcome<usize> {
        std::mem::take(&mut self.live).into_iter().try_for_each(|tensor| self.retire(tensor))?;
        self.pool.verify()?;
        self.device.context().synchronize()?;
        let (mut log, at) = (vec![0; self.expected.len()], self.log.location().ok_or("no log")?);
        // SAFETY: the bytes are the log's, and all work has ended.
        unsafe { self.device.read(at, &mut log, Stream::DEFAULT) }?;
        let pairs = self.expected.iter().copied().zip(log);
        Ok(pairs.filter(|&((byte, is_checked), found)| is_checked && byte != found).count())
    }
}

#[test]
fn random_streams_marks_and_graphs_never_damage_a_byte() -> Outcome {
    let seeds = std::env::var("MILLPOND_TEST_SEEDS").map_or(Ok(24), |count| count.parse())?;
    for seed in 0..seeds {
        let session = start();
        let run = || {
            let mut job = Job::new(seed)?;
            (0..300).try_for_each(|_| job.step(session.controls()))?;
            job.finish()
        };
        let damaged = run().map_err(|why| format!("seed {seed}: {why}"))?;
        assert_eq!(damaged, 0, "damaged bytes with seed {seed}");
    }
    Ok(())
}
