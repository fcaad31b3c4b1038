//! Tells from a trace whether its steps repeat, so that a warm pool should need no more memory.

use std::fs::File;
use std::io::read_to_string;
use std::path::Path;

use anyhow::Result;
use flate2::read::MultiGzDecoder;

pub(super) fn repeat(trace: &Path) -> Result<bool> {
    Ok(repeat_in(&read_to_string(MultiGzDecoder::new(File::open(trace)?))?))
}

/// Whether each step of the last quarter asks for the same sizes, in order, as the one before it.
fn repeat_in(csv: &str) -> bool {
    let (mut steps, mut sizes) = (Vec::new(), Vec::new());
    for row in csv.lines() {
        let mut cells = row.split(',');
        match cells.next() {
            Some("alloc") => sizes.push(cells.nth(1)),
            Some("step") => steps.push(std::mem::take(&mut sizes)),
            _ => {}
        }
    }
    let steady = steps.len().div_ceil(4);
    steps.len() > 1 && steps.windows(2).rev().take(steady).all(|pair| pair[0] == pair[1])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps_of(sizes: &[u64]) -> String {
        let step = |(id, size)| format!("alloc,{id},{size},0\nfree,{id},,\nstep,,,\n");
        sizes.iter().enumerate().map(step).collect()
    }

    #[test]
    fn a_different_first_step_still_repeats() {
        assert!(repeat_in(&steps_of(&[9, 4, 4, 4])));
    }

    #[test]
    fn changing_or_lone_steps_do_not_repeat() {
        assert!(!repeat_in(&steps_of(&[4, 4, 4, 5])));
        assert!(!repeat_in(&steps_of(&[4, 4, 4, 5, 5])));
        assert!(!repeat_in(&steps_of(&[4])));
    }
}
