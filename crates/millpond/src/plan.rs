//! Working out offsets ahead of time: a [`Solver`] for known lifetimes, and the [`Plan`] that a
//! planned pool follows.

#[cfg(feature = "trace")]
use millpond_alloc_core::ToBackend;
pub use millpond_alloc_plan::{
    Buffer, Entry, Packing, Place, Plan, PlanError, Progress, Run, Solver, peak_load,
};
#[cfg(feature = "trace")]
use millpond_alloc_trace::{Event, Trace};

/// Plans a whole run, set-up included, for [`PoolBuilder::plan`](crate::PoolBuilder::plan).
///
/// The plan covers the stream of the first allocation, and suits the alignment and the largest
/// region of `device`. A pool serves all other requests by best fit.
///
/// ```
/// use millpond::{Device, Pool, plan::Solver, trace::Trace};
///
/// let trace = Trace::read("op,id,size\nalloc,1,512\nfree,1,\nalloc,2,256\n".as_bytes(), "run")?;
/// let device = Device::open("null")?;
/// let plan = millpond::plan::from_trace(&trace, &device, Solver::new())?;
/// assert_eq!(plan.size(), 512);
/// let pool = Pool::builder(device).plan(plan).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// If a request is larger than the device's largest region, or there are too many.
#[cfg(feature = "trace")]
pub fn from_trace(
    trace: &Trace,
    device: impl ToBackend,
    solver: Solver<'_>,
) -> Result<Plan, PlanError> {
    let device = device.to_backend();
    let (facts, paged) = (device.facts(), device.paging().is_some());
    let (mut run, mut live, mut stream) = (Run::default(), std::collections::HashMap::new(), None);
    for event in trace.events() {
        match event {
            // Without paging, a pool keeps these in regions of their own.
            Event::Alloc { demand, .. } if demand.long_lived && !paged => {}
            // An empty request never reaches a pool's placement.
            Event::Alloc { id, demand, .. }
                if demand.size > 0 && *stream.get_or_insert(demand.stream) == demand.stream =>
            {
                live.insert(id, run.allocate(demand.size, demand.align.unwrap_or(1)));
            }
            Event::Free { id, .. } => {
                live.remove(&id).into_iter().for_each(|index| run.free(index))
            }
            Event::Step => run.end_step(),
            _ => {}
        }
    }
    run.plan(facts.alignment, solver.max_region(facts.max_region))
}
