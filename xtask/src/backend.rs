//! The back ends, and what `test` and `gpu-bundle` need to know of each.

/// A back end. To add one, give it a row in [`BACKENDS`].
pub(crate) struct Backend {
    pub(crate) name: &'static str,
    /// The package that holds its tests and examples.
    pub(crate) package: &'static str,
    /// One that builds the same source against another version of its library.
    pub(crate) twin: Option<&'static str>,
    /// The package of a driver that stands in for the hardware, and the name it is loaded by.
    pub(crate) test_driver: Option<(&'static str, &'static str)>,
    /// For a GPU back end, the feature of the program and of the benchmarks that turns it on.
    pub(crate) gpu_feature: Option<&'static str>,
    /// Its benchmarks in `millpond-benches`.
    pub(crate) benchmarks: &'static [&'static str],
}

pub(crate) const BACKENDS: &[Backend] = &[
    Backend {
        name: "cpu",
        package: "millpond-backend-cpu",
        twin: None,
        test_driver: None,
        gpu_feature: None,
        benchmarks: &[],
    },
    Backend {
        name: "cuda",
        package: "millpond-backend-cuda",
        twin: None,
        test_driver: Some(("millpond-cuda-test-driver", "libcuda.so")),
        gpu_feature: Some("cuda"),
        benchmarks: &["cuda"],
    },
    Backend {
        name: "vulkan",
        package: "millpond-backend-vulkan",
        twin: None,
        test_driver: None,
        gpu_feature: Some("vulkan"),
        // Its benchmark needs a C++ compiler, and so is a package apart.
        benchmarks: &[],
    },
    Backend {
        name: "wgpu",
        package: "millpond-backend-wgpu",
        twin: Some("millpond-backend-wgpu30"),
        test_driver: None,
        gpu_feature: Some("wgpu"),
        benchmarks: &["wgpu"],
    },
];
