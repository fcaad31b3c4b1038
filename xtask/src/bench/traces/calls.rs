//! Driver calls in one unit for every allocator, and a model of their time.

use crate::bench::table::thousands;

/// The least and the most microseconds that published measurements give for each CUDA call.
const CREATE: [f64; 2] = [10.0, 193.0];
const MAP: [f64; 2] = [0.4, 3.0];
const SET_ACCESS: [f64; 2] = [36.0, 98.0];
const UNMAP: [f64; 2] = [26.0, 37.0];
const RELEASE: [f64; 2] = [23.0, 91.0];

/// A whole region counts as one handle that is mapped, and in the end unmapped and released.
#[derive(Clone, Copy, Debug)]
pub(super) struct Calls {
    pub(super) handles: f64,
    pub(super) maps: f64,
    set_accesses: f64,
    unmaps: f64,
    releases: f64,
    pub(super) waits: f64,
}

impl Calls {
    /// `count` is asked for each key of a replay's `calls`.
    pub(super) fn read(count: impl Fn(&str) -> Option<f64>) -> Option<Self> {
        let (mallocs, frees) = (count("mallocs")?, count("frees")?);
        Some(Self {
            handles: count("handles")? + mallocs,
            maps: count("maps")? + mallocs,
            set_accesses: count("set_accesses")? + mallocs,
            unmaps: count("unmaps")? + frees,
            releases: count("releases")? + frees,
            waits: count("waits")?,
        })
    }

    /// Handles, maps, unmaps and waits.
    pub(super) fn counts(self) -> String {
        [self.handles, self.maps, self.unmaps, self.waits].map(thousands).join(" / ")
    }

    /// Milliseconds, from least to most. A wait lasts as long as the queued work, so it is left out.
    pub(super) fn modelled_time(self) -> String {
        let priced = [
            (self.handles, CREATE),
            (self.maps, MAP),
            (self.set_accesses, SET_ACCESS),
            (self.unmaps, UNMAP),
            (self.releases, RELEASE),
        ];
        let total = |end: usize| priced.iter().map(|(calls, cost)| calls * cost[end]).sum::<f64>();
        [0, 1].map(|end| thousands(total(end) / 1000.0)).join(" to ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(kinds: &[&str]) -> [String; 2] {
        let calls = Calls::read(|kind| Some(if kinds.contains(&kind) { 1000.0 } else { 0.0 }));
        [calls.unwrap().counts(), calls.unwrap().modelled_time()]
    }

    #[test]
    fn a_whole_region_counts_and_costs_as_one_handle() {
        assert_eq!(shown(&["mallocs"]), ["1,000 / 1,000 / 0 / 0", "46 to 294"]);
        assert_eq!(shown(&["mallocs"]), shown(&["handles", "maps", "set_accesses"]));
        assert_eq!(shown(&["frees", "waits"]), ["0 / 0 / 1,000 / 1,000", "49 to 128"]);
        assert_eq!(shown(&["frees"]), shown(&["unmaps", "releases"]));
    }
}
