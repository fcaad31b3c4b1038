//! The kinds of device in this build, and the reading of their names.

use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, NullDevice, Result};

/// One kind of device. A back end joins the facade by adding a row to [`KINDS`].
#[derive(Debug)]
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    /// Whether all who open a device get the same back end.
    pub(crate) shared: bool,
    /// How many this machine has.
    pub(crate) count: fn() -> usize,
    /// Opens one by index, or fails with [`Error::Unavailable`] if it is not there.
    pub(crate) open: fn(usize) -> Result<Arc<dyn Backend>>,
}

pub(crate) const KINDS: &[Kind] = &[
    Kind {
        name: "null",
        shared: false,
        count: || 1,
        open: |index| Ok(only("null", index).and_then(|()| NullDevice::builder().build())?),
    },
    Kind {
        name: "null-fixed",
        shared: false,
        count: || 1,
        open: |index| {
            only("null-fixed", index)?;
            Ok(NullDevice::builder().fixed().build()?)
        },
    },
    Kind {
        name: "cpu",
        shared: true,
        count: || 1,
        open: |index| only("cpu", index).and_then(|()| millpond_backend_cpu::open()),
    },
    #[cfg(feature = "cuda")]
    Kind {
        name: "cuda",
        shared: true,
        count: || millpond_backend_cuda::Cuda::count().unwrap_or(0),
        open: |index| Ok(millpond_backend_cuda::Cuda::open(index)?),
    },
    #[cfg(feature = "vulkan")]
    Kind {
        name: "vulkan",
        shared: true,
        count: || millpond_backend_vulkan::Vulkan::count().unwrap_or(0),
        open: |index| Ok(millpond_backend_vulkan::Vulkan::open(index)?),
    },
    #[cfg(feature = "wgpu")]
    Kind {
        name: "wgpu",
        shared: true,
        count: || millpond_backend_wgpu::Wgpu::count().unwrap_or(0),
        open: |index| Ok(millpond_backend_wgpu::Wgpu::open(index)?),
    },
];

/// Kinds that have a row only when the feature of the same name is on.
const OPTIONAL: [&str; 3] = ["cuda", "vulkan", "wgpu"];

fn only(kind: &str, index: usize) -> Result<()> {
    match index {
        0 => Ok(()),
        _ => Err(Error::Unavailable(format!("there is no {kind}:{index}; open \"{kind}\""))),
    }
}

/// Reads `kind` or `kind:index`, in any case and with any spacing.
pub(crate) fn parse(name: &str) -> Result<(&'static Kind, usize)> {
    let lower = name.to_ascii_lowercase();
    let (kind, index) = lower.split_once(':').unwrap_or((&lower, "0"));
    let (kind, index) = (kind.trim(), index.trim());
    let index = index.parse().map_err(|_| {
        Error::Invalid(format!("unknown device {name:?}: a number must follow the colon"))
    })?;
    if let Some(kind) = KINDS.iter().find(|row| row.name == kind) {
        return Ok((kind, index));
    }
    let choices = KINDS.iter().map(|row| row.name).collect::<Vec<_>>().join(", ");
    let why = match kind {
        "rocm" | "hip" => "there is no ROCm back end; AMD GPUs open as \"vulkan\"".into(),
        "metal" | "mps" => "there is no Metal back end; Apple GPUs open as \"wgpu\"".into(),
        _ if OPTIONAL.contains(&kind) => {
            format!(
                "this build has no {kind} back end (millpond's `{kind}` feature); it has {choices}"
            )
        }
        _ => return Err(Error::Invalid(format!("unknown device {name:?}: choose from {choices}"))),
    };
    Err(Error::Unavailable(format!("cannot open {name:?}: {why}")))
}
