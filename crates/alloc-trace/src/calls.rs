//! Driver calls, by kind.

use serde::Serialize;

/// The calls that reached a device, failed ones included. The names in brackets are CUDA's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Calls {
    /// Whole regions taken (`cuMemAlloc`).
    pub mallocs: u64,
    /// Whole regions given back (`cuMemFree`).
    pub frees: u64,
    /// Address ranges reserved or given back (`cuMemAddressReserve`, `cuMemAddressFree`).
    pub ranges: u64,
    /// Handles created (`cuMemCreate`).
    pub handles: u64,
    /// Handles mapped (`cuMemMap`).
    pub maps: u64,
    /// Runs of mappings made accessible (`cuMemSetAccess`).
    pub set_accesses: u64,
    /// Mappings undone (`cuMemUnmap`).
    pub unmaps: u64,
    /// Handles given back (`cuMemRelease`).
    pub releases: u64,
    /// Runs of the CPU's pages moved to other addresses.
    pub remaps: u64,
    /// Fences recorded or polled, and streams asked whether they are idle (`cuEventRecord`,
    /// `cuEventQuery`, `cuStreamQuery`).
    pub queries: u64,
    /// Times that the host, or a stream, was made to wait for a stream.
    pub waits: u64,
}

impl Calls {
    /// Those that took, mapped or gave back memory or addresses: all but queries and waits.
    pub(crate) fn for_memory(&self) -> u64 {
        let paging = self.handles + self.maps + self.set_accesses + self.unmaps + self.releases;
        self.mallocs + self.frees + self.ranges + paging + self.remaps
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            mallocs: self.mallocs + other.mallocs,
            frees: self.frees + other.frees,
            ranges: self.ranges + other.ranges,
            handles: self.handles + other.handles,
            maps: self.maps + other.maps,
            set_accesses: self.set_accesses + other.set_accesses,
            unmaps: self.unmaps + other.unmaps,
            releases: self.releases + other.releases,
            remaps: self.remaps + other.remaps,
            queries: self.queries + other.queries,
            waits: self.waits + other.waits,
        }
    }
}
