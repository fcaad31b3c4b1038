//! What a device says of itself: about what an A100 does.

use super::{Out, ordinal};

/// The size of CUDA 13's `cudaDeviceProp`.
const SIZE: usize = 1008;
const TOTAL_MEMORY: usize = 288;
const BUS: usize = 568;

/// Each `CUdevice_attribute`, its offset in `cudaDeviceProp` if PyTorch reads it there, and its value.
const ATTRIBUTES: [(u32, Option<usize>, i32); 23] = [
    (1, Some(320), 1024),     // Threads in a block.
    (2, Some(324), 1024),     // A block's width,
    (3, Some(328), 1024),     // height
    (4, Some(332), 64),       // and depth.
    (5, Some(336), i32::MAX), // Likewise for a grid.
    (6, Some(340), 65535),
    (7, Some(344), 65535),
    (8, Some(296), 48 << 10),   // Shared memory in a block.
    (10, Some(308), 32),        // The warp size.
    (12, Some(304), 65536),     // Registers in a block.
    (14, None, 512),            // The texture alignment.
    (16, Some(384), 108),       // Multiprocessors.
    (19, None, 1),              // Mapped host memory.
    (38, Some(596), 40 << 20),  // The second-level cache.
    (39, Some(604), 2048),      // Threads in a multiprocessor.
    (41, Some(588), 1),         // Unified addressing.
    (75, Some(360), 8),         // The compute capability's major number.
    (81, Some(624), 164 << 10), // Shared memory in a multiprocessor.
    (82, Some(632), 65536),     // Registers in one.
    (95, None, 1),              // Cooperative launches.
    (97, Some(672), 163 << 10), // Shared memory in a block, on request.
    (106, Some(688), 32),       // Blocks in a multiprocessor.
    (115, None, 1),             // Memory pools.
];

pub(super) fn attribute(number: u32) -> i32 {
    ATTRIBUTES.iter().find(|row| row.0 == number).map_or(0, |row| row.2)
}

export! {
    fn cudaGetDeviceProperties(driver, out: Out<[u8; SIZE]>, device: i32) {
        let mut all = [0; SIZE];
        let mut put = |at: usize, bytes: &[u8]| all[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, format!("millpond test driver {device}").as_bytes());
        put(TOTAL_MEMORY, &driver.devices[ordinal(device)?].capacity.to_ne_bytes());
        put(BUS, &(device + 1).to_ne_bytes());
        for (_, offset, value) in ATTRIBUTES {
            offset.inspect(|&at| put(at, &value.to_ne_bytes()));
        }
        out.set(all)
    }
}
