//! The kinds of device in this build, and the reading of their names.

use std::sync::Arc;

use millpond_alloc_core::{Backend, Error, NullDevice, Result};

use crate::aliases::ALIASES;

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
    /// The indexes of those that its [aliases](ALIASES) open.
    pub(crate) aliased: fn() -> Vec<usize>,
}

pub(crate) const KINDS: &[Kind] = &[
    Kind {
        name: "null",
        shared: false,
        count: || 1,
        aliased: Vec::new,
        open: |index| Ok(only("null", index).and_then(|()| NullDevice::builder().build())?),
    },
    Kind {
        name: "null-fixed",
        shared: false,
        count: || 1,
        aliased: Vec::new,
        open: |index| {
            only("null-fixed", index)?;
            Ok(NullDevice::builder().fixed().build()?)
        },
    },
    Kind {
        name: "cpu",
        shared: true,
        count: || 1,
        aliased: Vec::new,
        open: |index| only("cpu", index).and_then(|()| millpond_backend_cpu::open()),
    },
    #[cfg(feature = "cuda")]
    Kind {
        name: "cuda",
        shared: true,
        count: || millpond_backend_cuda::Cuda::count().unwrap_or(0),
        aliased: Vec::new,
        open: |index| Ok(millpond_backend_cuda::Cuda::open(index)?),
    },
    #[cfg(feature = "vulkan")]
    Kind {
        name: "vulkan",
        shared: true,
        count: || millpond_backend_vulkan::Vulkan::count().unwrap_or(0),
        aliased: || {
            crate::aliases::amd(&millpond_backend_vulkan::Vulkan::vendors().unwrap_or_default())
        },
        open: |index| Ok(millpond_backend_vulkan::Vulkan::open(index)?),
    },
    #[cfg(feature = "wgpu")]
    Kind {
        name: "wgpu",
        shared: true,
        count: || millpond_backend_wgpu::Wgpu::count().unwrap_or(0),
        aliased: || {
            let all = millpond_backend_wgpu::Wgpu::adapters();
            crate::aliases::metal(&all.iter().map(|one| one.backend.to_str()).collect::<Vec<_>>())
        },
        open: |index| Ok(millpond_backend_wgpu::Wgpu::open(index)?),
    },
    #[cfg(feature = "wgpu30")]
    Kind {
        name: "wgpu30",
        shared: true,
        count: || millpond_backend_wgpu30::Wgpu::count().unwrap_or(0),
        aliased: || {
            let all = millpond_backend_wgpu30::Wgpu::adapters();
            crate::aliases::metal(&all.iter().map(|one| one.backend.to_str()).collect::<Vec<_>>())
        },
        open: |index| Ok(millpond_backend_wgpu30::Wgpu::open(index)?),
    },
];

/// Kinds that have a row only when the feature of the same name is on.
const OPTIONAL: [&str; 4] = ["cuda", "vulkan", "wgpu", "wgpu30"];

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
    let lacking = |feature| {
        format!(
            "this build has no {feature} back end (millpond's `{feature}` feature); it has {choices}"
        )
    };
    let why = match ALIASES.iter().find(|(alias, _)| *alias == kind) {
        Some(&(_, servers)) => match server(servers).map(|row| (row, (row.aliased)())) {
            Some((row, found)) if index < found.len() => return Ok((row, found[index])),
            Some((row, found)) => {
                format!("it opens through \"{}\", which finds {} such GPUs", row.name, found.len())
            }
            None => format!("it opens through \"{}\", and {}", servers[0], lacking(servers[0])),
        },
        None if OPTIONAL.contains(&kind) => lacking(kind),
        None => {
            return Err(Error::Invalid(format!("unknown device {name:?}: choose from {choices}")));
        }
    };
    Err(Error::Unavailable(format!("cannot open {name:?}: {why}")))
}

/// The first of these kinds that is in this build.
fn server(names: &[&str]) -> Option<&'static Kind> {
    KINDS.iter().find(|row| names.contains(&row.name))
}

/// The other names that open a device.
pub(crate) fn aliases_of(name: &str) -> Vec<String> {
    let Ok((kind, index)) = parse(name) else { return Vec::new() };
    let is_its = |servers| server(servers).is_some_and(|row| row.name == kind.name);
    let nth = (kind.aliased)().iter().position(|&at| at == index);
    let all = ALIASES.iter().filter(|(_, servers)| is_its(servers));
    all.filter_map(|(alias, _)| Some(format!("{alias}:{}", nth?))).collect()
}
