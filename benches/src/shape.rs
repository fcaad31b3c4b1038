//! What a trace asks of any allocator. It decides which targets apply.

use millpond_alloc_trace::{Event, InvalidEvent, Trace, TraceBuilder};

/// Whether each step of the last quarter asks for the same sizes, in order, as the one before it.
/// A warm pool should then need no more memory.
pub fn steps_repeat(trace: &Trace) -> bool {
    let (mut steps, mut sizes) = (Vec::new(), Vec::new());
    for event in trace.events() {
        match event {
            Event::Alloc { demand, .. } => sizes.push(demand.size),
            Event::Step => steps.push(std::mem::take(&mut sizes)),
            _ => {}
        }
    }
    let steady = steps.len().div_ceil(4);
    steps.len() > 1 && steps.windows(2).rev().take(steady).all(|pair| pair[0] == pair[1])
}

/// The sum of each stream's peak within a step, plus what uses hold back. Unlike
/// [`Trace::floor`], it does not expect a pool to hear of the program's own syncs.
pub fn step_floor(trace: &Trace) -> Result<u64, InvalidEvent> {
    let mut unsynced = TraceBuilder::new();
    for event in trace.events().filter(|event| !matches!(event, Event::Sync(_))) {
        unsynced.push(event)?;
    }
    Ok(unsynced.finish().floor())
}

#[cfg(test)]
mod tests {
    use millpond_alloc_trace::Demand;

    use super::*;

    fn steps_of(sizes: &[u64]) -> Trace {
        let mut trace = TraceBuilder::new();
        for &size in sizes {
            for event in [Event::alloc(0, Demand::new(size)), Event::free(0), Event::Step] {
                trace.push(event).unwrap();
            }
        }
        trace.finish()
    }

    #[test]
    fn a_sync_lowers_only_the_strict_floor() {
        let (mut trace, mut other) = (TraceBuilder::new(), Demand::new(3));
        other.stream = 1;
        let first = Event::alloc(0, Demand::new(5));
        for event in [first, Event::free(0), Event::Sync(Some(0)), Event::alloc(1, other)] {
            trace.push(event).unwrap();
        }
        let trace = trace.finish();
        assert_eq!((step_floor(&trace).unwrap(), trace.floor()), (8, 5));
    }

    #[test]
    fn a_different_first_step_still_repeats() {
        assert!(steps_repeat(&steps_of(&[9, 4, 4, 4])));
    }

    #[test]
    fn changing_or_lone_steps_do_not_repeat() {
        assert!(!steps_repeat(&steps_of(&[4, 4, 4, 5])));
        assert!(!steps_repeat(&steps_of(&[4, 4, 4, 5, 5])));
        assert!(!steps_repeat(&steps_of(&[4])));
    }
}
