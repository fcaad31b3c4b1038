//! What a file tells of the allocator that made it, beside the program's requests.

/// Bytes as they changed: each pair is a count of events, and the bytes from then on.
pub type Changes = Vec<(u64, u64)>;

/// The recorded allocator's own figures. Those that a file does not give are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recorded {
    /// Its name, such as `cuda:1`.
    pub device: Option<String>,
    /// How many of the first events only stand for blocks that were live when the recording began.
    pub earlier: u64,
    /// The bytes that it had from the device.
    pub reserved: Changes,
    /// The bytes that were freed, and still waited for another stream.
    pub waiting: Changes,
    /// The bytes that were idle in private pools, such as those that CUDA graphs replay in.
    pub in_graphs: Changes,
    /// For each request that failed on a full device, its event and the most that could then be reserved.
    pub room: Vec<(u64, u64)>,
}
