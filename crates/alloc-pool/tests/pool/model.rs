//! An account, kept apart from any pool's, of which bytes are spoken for.
//!
//! Work on a block is stood for by a fence that the model records itself, so the device alone says
//! when it has finished.

use std::collections::BTreeSet;

use millpond_alloc_core::{Backend, Block, Capture, Fence, GraphGroup, Reuse, Stream};

use crate::support::{Device, Extent};

/// Bytes, and all that has a claim on them.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub(crate) place: Extent,
    pub(crate) work: Vec<Fence>,
    graphs: Vec<Branch>,
    /// The group in whose scope it was allocated.
    made_in: Option<u32>,
    /// The block that shrank away from these bytes, and may grow into them again.
    left_by: Option<Extent>,
}

/// One stream of one graph. Only its own work is in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Branch {
    group: u32,
    graph: usize,
    stream: Stream,
}

pub(crate) struct Group {
    pub(crate) id: u32,
    pub(crate) handle: GraphGroup,
    pub(crate) captures: Vec<Capture>,
    /// The streams that the last capture is recording, if it still is.
    pub(crate) recording: Vec<Stream>,
}

pub(crate) struct Model {
    pub(crate) device: Device,
    pub(crate) live: Vec<(Block, Claim)>,
    pub(crate) freed: Vec<Claim>,
    pub(crate) groups: Vec<Group>,
}

impl Model {
    pub(crate) fn new(device: Device) -> Self {
        Self { device, live: Vec::new(), freed: Vec::new(), groups: Vec::new() }
    }

    pub(crate) fn recording_on(&self, stream: Stream) -> Option<Branch> {
        let group = self.groups.iter().find(|group| group.recording.contains(&stream))?;
        Some(Branch { group: group.id, graph: group.captures.len(), stream })
    }

    pub(crate) fn add(&mut self, block: Block) {
        let (place, stream) = (Extent::of(&block), block.stream());
        self.check_available(place, stream, None);
        let made_in = self.recording_on(stream).map(|branch| branch.group);
        let (work, graphs) = Default::default();
        self.live.push((block, Claim { place, work, graphs, made_in, left_by: None }));
        self.touch(self.live.len() - 1, stream);
    }

    pub(crate) fn grown(&mut self, index: usize) {
        let (block, claim) = &self.live[index];
        let (old, new, stream) = (claim.place, Extent::of(block), block.stream());
        assert_eq!((new.region, new.start), (old.region, old.start), "the block moved");
        let (made_in, own) = (claim.made_in, Some((old.region, old.start)));
        let is_own = |claim: &mut Claim| claim.left_by.map(|by| (by.region, by.start)) == own;
        let own: Vec<_> = self.freed.extract_if(.., is_own).collect();
        self.check_available(Extent { start: old.end, ..new }, stream, made_in);
        self.freed.extend(own);
        self.live[index].1.place = new;
    }

    /// The bytes that a block gave up keep its claims.
    pub(crate) fn shrunk(&mut self, index: usize) {
        let (block, claim) = &mut self.live[index];
        let (old, new) = (claim.place, Extent::of(block));
        assert_eq!((new.region, new.start), (old.region, old.start), "the block moved");
        claim.place = new;
        let place = Extent { start: new.end, ..old };
        let left = Claim { place, left_by: Some(new), ..claim.clone() };
        self.freed.push(left);
    }

    /// Queues work on a live block, or records it in the stream's graph.
    pub(crate) fn touch(&mut self, index: usize, stream: Stream) {
        match self.recording_on(stream) {
            Some(graph) => self.live[index].1.graphs.push(graph),
            None => self.live[index].1.work.extend(self.device.record(stream).expect("no fault")),
        }
    }

    /// Launches a group's graphs on `stream` for the last time, and returns it.
    pub(crate) fn retire(&mut self, index: usize, stream: Stream) -> Group {
        let mut group = self.groups.swap_remove(index);
        let mut launch = None;
        if let (None, Some(capture)) = (self.recording_on(stream), group.captures.first_mut()) {
            capture.mark_used(stream);
            launch = self.device.record(stream).expect("no fault");
        }
        for claim in self.live.iter_mut().map(|(_, claim)| claim).chain(&mut self.freed) {
            if claim.graphs.extract_if(.., |branch| branch.group == group.id).count() > 0 {
                claim.work.extend(launch);
            }
        }
        group
    }

    fn forget_finished_work(&mut self) {
        self.freed.retain_mut(|claim| {
            claim.work.retain(|&fence| !self.device.poll(fence).expect("no fault"));
            !claim.work.is_empty() || !claim.graphs.is_empty()
        });
    }

    /// A block that was `made_in` a graph shares its padding, like its other bytes, with the
    /// graph's temporaries.
    fn check_available(&mut self, place: Extent, stream: Stream, made_in: Option<u32>) {
        self.forget_finished_work();
        assert!(
            !self.live.iter().any(|(_, claim)| claim.place.collides(place, &self.device)),
            "two owners"
        );
        let (scope, reuse) = (self.recording_on(stream), self.device.facts().reuse);
        let others =
            self.freed.iter().filter(|claim| made_in.is_none() || claim.made_in != made_in);
        for claim in others.filter(|claim| claim.place.collides(place, &self.device)) {
            let ordered = |fence: &Fence| reuse == Reuse::SameStream && fence.stream() == stream;
            assert!(claim.work.iter().all(ordered), "{stream} got {place:?} from under {claim:?}");
            let inside = |branch: &Branch| {
                scope.is_some_and(|scope| {
                    (branch.group, claim.made_in) == (scope.group, Some(scope.group))
                        && (branch.graph < scope.graph || *branch == scope)
                })
            };
            assert!(claim.graphs.iter().all(inside), "{place:?} is held by {claim:?}");
        }
    }

    pub(crate) fn check_backed(&mut self) {
        self.forget_finished_work();
        for claim in self.live.iter().map(|(_, claim)| claim).chain(&self.freed) {
            assert!(claim.place.is_backed(&self.device), "no memory is behind {claim:?}");
        }
    }

    /// The bytes of the pages that live blocks touch.
    pub(crate) fn pinned(&self, page: u64) -> u64 {
        let runs = self.live.iter().flat_map(|(_, claim)| claim.place.memory(&self.device));
        let pages =
            runs.flat_map(|run| run.start / u128::from(page)..run.end.div_ceil(page.into()));
        pages.collect::<BTreeSet<_>>().len() as u64 * page
    }
}
