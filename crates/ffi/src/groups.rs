//! Graph groups, by the numbers that C programs know them by.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use millpond::cuda::handles::Announced;
use millpond::{Capture, Error, GraphGroup, Result, Stream};
use millpond_alloc_core::CaptureId;
use millpond_alloc_core::internal::lock;

use crate::gpu::Gpu;
use crate::recording::{Held, Recording};
use crate::streams::Handle;

/// A group is `None` once destroyed, for a thread that had just looked it up.
type Slot = Arc<Mutex<Option<Group>>>;

static GROUPS: Mutex<BTreeMap<u64, Slot>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub(crate) struct Group {
    gpu: &'static Gpu,
    graphs: GraphGroup,
    scope: Option<Scope>,
    latest: Option<Capture>,
    launched_on: Vec<Stream>,
    /// Streams whose work, which was run and not recorded, may still touch its scratch.
    ran_on: Vec<Stream>,
    captured_on: Vec<Stream>,
    held: Held,
}

/// The time in which blocks join the group.
#[derive(Debug)]
enum Scope {
    Recording {
        _announced: Announced,
        _listed: Recording,
    },
    /// Work runs as usual, over the group's memory.
    Running,
}

impl Group {
    pub(crate) fn create(gpu: &'static Gpu) -> Result<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        if gpu.is_pinned() {
            return Err(Error::Invalid("pinned memory has no graph groups".into()));
        }
        let (graphs, id) = (GraphGroup::new(&gpu.pool), NEXT.fetch_add(1, Ordering::Relaxed));
        let (scope, latest, launched_on, ran_on, captured_on) = Default::default();
        let held = Arc::new(Mutex::new(Some(Vec::new())));
        let group = Self { gpu, graphs, scope, latest, launched_on, ran_on, captured_on, held };
        lock(&GROUPS).insert(id, Arc::new(Mutex::new(Some(group))));
        Ok(id)
    }

    /// The number of each group that has memory, by the name that its pool knows it by.
    pub(crate) fn numbers() -> HashMap<CaptureId, u64> {
        let all = lock(&GROUPS).clone();
        let named = |(id, slot): (u64, Slot)| Some((lock(&slot).as_ref()?.graphs.id()?, id));
        all.into_iter().filter_map(named).collect()
    }

    pub(crate) fn with<T>(id: u64, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        Self::with_slot(id, |slot| call(slot.as_mut().ok_or_else(|| unknown(id))?))
    }

    fn with_slot<T>(id: u64, call: impl FnOnce(&mut Option<Self>) -> Result<T>) -> Result<T> {
        let slot = lock(&GROUPS).get(&id).cloned().ok_or_else(|| unknown(id))?;
        call(&mut lock(&slot))
    }

    pub(crate) fn begin(&mut self, handle: Handle) -> Result<()> {
        let stream = self.gpu.own_stream(handle)?;
        stream.check_capturable()?;
        let capture = self.open(stream.id())?;
        // SAFETY: the header asks that the stream is alive until the end of the capture.
        let _announced = unsafe { stream.announce() }?;
        let _listed = Recording::begin(self.gpu, stream.id(), &self.held);
        if !self.captured_on.contains(&stream.id()) {
            self.captured_on.push(stream.id());
        }
        (self.scope, self.latest) = (Some(Scope::Recording { _announced, _listed }), Some(capture));
        Ok(())
    }

    fn open(&mut self, stream: Stream) -> Result<Capture> {
        if self.scope.is_none() {
            // The new scope takes all scratch to be idle.
            self.ran_on.iter().try_for_each(|&stream| self.gpu.device.synchronize(stream))?;
            self.ran_on.clear();
        }
        // SAFETY: the header asks that graphs of a group never run at once.
        unsafe { self.graphs.begin(stream) }
    }

    /// Brings a stream into the scope, which is opened if need be.
    pub(crate) fn join(&mut self, handle: Handle) -> Result<&'static Gpu> {
        let stream = self.gpu.own_stream(handle)?;
        if self.scope.is_none() {
            stream.check_not_capturing()?;
            self.latest = Some(self.open(stream.id())?);
            self.scope = Some(Scope::Running);
        }
        self.latest.iter_mut().try_for_each(|capture| capture.join(stream.id()))?;
        if matches!(self.scope, Some(Scope::Running)) && !self.ran_on.contains(&stream.id()) {
            self.ran_on.push(stream.id());
        }
        Ok(self.gpu)
    }

    pub(crate) fn end(&mut self) -> Result<()> {
        let why = || Error::Invalid("no capture of the group has begun".into());
        drop(self.scope.take().ok_or_else(why)?);
        self.latest.iter_mut().for_each(Capture::end);
        Ok(())
    }

    pub(crate) fn record_stream(&mut self, handle: Handle) -> Result<()> {
        let stream = self.gpu.own_stream(handle)?.id();
        if !self.launched_on.contains(&stream) {
            self.launched_on.push(stream);
        }
        Ok(())
    }

    pub(crate) fn destroy(id: u64) -> Result<()> {
        Self::with_slot(id, |slot| {
            if slot.as_ref().is_some_and(|group| group.scope.is_some()) {
                return Err(Error::Invalid("the group is capturing; end that first".into()));
            }
            let Self { latest, mut launched_on, ran_on, captured_on, held, .. } =
                slot.take().ok_or_else(|| unknown(id))?;
            lock(&GROUPS).remove(&id);
            launched_on.extend(ran_on.into_iter().chain(captured_on));
            if let Some(mut capture) = latest {
                launched_on.iter().for_each(|&stream| capture.mark_used(stream));
            }
            let blocks = lock(&held).take().unwrap_or_default();
            let freed = blocks.into_iter().map(|(gpu, live)| gpu.let_go(live, &launched_on));
            freed.fold(Ok(()), Result::and)
        })
    }
}

fn unknown(id: u64) -> Error {
    Error::Invalid(format!("there is no graph group {id}; was it destroyed already?"))
}
