//! The names of other makers' interfaces, and the devices that serve them here.

/// AMD's number on the PCI bus.
const AMD: u32 = 0x1002;

/// Each name, and the kinds of device that may serve it, the best first.
pub(crate) const ALIASES: [(&str, &[&str]); 4] = [
    ("rocm", &["vulkan"]),
    ("hip", &["vulkan"]),
    ("metal", &["wgpu", "wgpu30"]),
    ("mps", &["wgpu", "wgpu30"]),
];

/// The indexes of AMD's GPUs among Vulkan's devices, given each one's vendor and driver. With two
/// drivers installed each GPU is listed twice, so only the first driver counts.
#[cfg_attr(not(feature = "vulkan"), allow(dead_code))]
pub(crate) fn amd(devices: &[(u32, i32)]) -> Vec<usize> {
    let first = devices.iter().find(|(vendor, _)| *vendor == AMD);
    (0..devices.len()).filter(|&at| Some(&devices[at]) == first).collect()
}

/// The indexes of Metal's adapters among wgpu's, given the name of each one's back end.
#[cfg_attr(not(any(feature = "wgpu", feature = "wgpu30")), allow(dead_code))]
pub(crate) fn metal(adapters: &[&str]) -> Vec<usize> {
    (0..adapters.len()).filter(|&at| adapters[at] == "metal").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amd_gpus_are_numbered_among_themselves_and_once_each() {
        let (nvidia, intel, software) = ((0x10DE, 4), (0x8086, 6), (0x1_0005, 13));
        let (radv, amdvlk) = ((AMD, 3), (AMD, 2));
        assert_eq!(amd(&[nvidia, radv, radv, intel, software]), [1, 2]);
        assert_eq!(amd(&[amdvlk, radv, amdvlk, radv]), [0, 2]);
        assert!(amd(&[nvidia, software]).is_empty());
    }

    #[test]
    fn metal_is_not_the_same_gpu_through_vulkan() {
        assert_eq!(metal(&["vulkan", "metal", "vulkan", "metal"]), [1, 3]);
        assert!(metal(&["vulkan", "dx12"]).is_empty());
    }
}
