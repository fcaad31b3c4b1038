//! What a trace asks of any allocator. It decides which targets apply.

use millpond_alloc_trace::{Event, Trace};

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

#[cfg(test)]
mod tests {
    use millpond_alloc_trace::{Demand, TraceBuilder};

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
