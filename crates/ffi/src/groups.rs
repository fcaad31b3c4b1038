//! Graph groups, by the numbers that C programs know them by.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use millpond::cuda::handles::Announced;
use millpond::{Capture, Error, GraphGroup, Result, Stream};
use millpond_alloc_core::internal::lock;

use crate::gpu::Gpu;
use crate::streams::Handle;

/// A group is `None` once destroyed, for a thread that had just looked it up.
static GROUPS: Mutex<BTreeMap<u64, Arc<Mutex<Option<Group>>>>> = Mutex::new(BTreeMap::new());

#[derive(Debug)]
pub(crate) struct Group {
    gpu: &'static Gpu,
    graphs: GraphGroup,
    /// Set between the start and the end of a capture.
    recording: Option<Announced>,
    latest: Option<Capture>,
    launched_on: Vec<Stream>,
}

impl Group {
    pub(crate) fn create(gpu: &'static Gpu) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (graphs, id) = (GraphGroup::new(&gpu.pool), NEXT.fetch_add(1, Ordering::Relaxed));
        let group = Self { gpu, graphs, recording: None, latest: None, launched_on: Vec::new() };
        lock(&GROUPS).insert(id, Arc::new(Mutex::new(Some(group))));
        id
    }

    pub(crate) fn with(id: u64, call: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        Self::with_slot(id, |slot| call(slot.as_mut().ok_or_else(|| unknown(id))?))
    }

    fn with_slot(id: u64, call: impl FnOnce(&mut Option<Self>) -> Result<()>) -> Result<()> {
        let slot = lock(&GROUPS).get(&id).cloned().ok_or_else(|| unknown(id))?;
        call(&mut lock(&slot))
    }

    pub(crate) fn begin(&mut self, handle: Handle) -> Result<()> {
        let stream = self.gpu.own_stream(handle)?;
        stream.check_capturable()?;
        // SAFETY: the header asks both of the caller: graphs of a group never run at once, and the
        // stream is alive until the end of the capture.
        unsafe {
            let capture = self.graphs.begin(stream.id())?;
            (self.recording, self.latest) = (Some(stream.announce()?), Some(capture));
        }
        Ok(())
    }

    pub(crate) fn end(&mut self) -> Result<()> {
        let why = || Error::Invalid("no capture of the group has begun".into());
        drop(self.recording.take().ok_or_else(why)?);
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
            if slot.as_ref().is_some_and(|group| group.recording.is_some()) {
                return Err(Error::Invalid("the group is capturing; end that first".into()));
            }
            let Self { latest, launched_on, .. } = slot.take().ok_or_else(|| unknown(id))?;
            lock(&GROUPS).remove(&id);
            if let Some(mut capture) = latest {
                launched_on.into_iter().for_each(|stream| capture.mark_used(stream));
            }
            Ok(())
        })
    }
}

fn unknown(id: u64) -> Error {
    Error::Invalid(format!("there is no graph group {id}; was it destroyed already?"))
}
