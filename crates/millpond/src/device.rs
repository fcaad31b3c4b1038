//! Devices, chosen by name at run time, with their default pools and tags.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::{Arc, Mutex, OnceLock};

use millpond_alloc_core::internal::{Locked, lock};
use millpond_alloc_core::{Backend, Budget, Error, MemoryKind, Result, ToBackend};
use millpond_alloc_pool::Pool;

use crate::Settings;
use crate::kinds::{self, KINDS, Kind};

const SHAREABLE: &str = "shareable";

/// The real devices that were opened, by kind and index. They stay open until the process ends.
fn opened() -> Locked<'static, BTreeMap<(&'static str, usize), Device>> {
    static OPENED: Mutex<BTreeMap<(&str, usize), Device>> = Mutex::new(BTreeMap::new());
    lock(&OPENED)
}

/// An open device. Clones share it, and it derefs to its [`Backend`].
///
/// Two devices are equal if they share a back end.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backend: Arc<dyn Backend>,
    default_pool: OnceLock<Pool>,
    /// The same pool, once it has been asked for.
    lasting_pool: OnceLock<&'static Pool>,
    budget: Budget,
    tags: Mutex<BTreeMap<String, Pool>>,
}

impl Drop for Shared {
    /// The pool may be out of everyone's reach now, and must not hold memory for ever. One that has
    /// not been used yet was asked for in passing, by someone who keeps only the pool.
    fn drop(&mut self) {
        if let Some(pool) = self.lasting_pool.get()
            && self.backend.facts().kind != MemoryKind::Null
            && pool.stats().peak_reserved > 0
        {
            let _ = pool.set_max_cached(Some(0)).and_then(|()| pool.trim());
        }
    }
}

impl Device {
    /// Opens a device by its kind and an optional index, such as `cpu` or `cuda:1`.
    ///
    /// Opening a real device again gives the same one. `null` and `null-fixed`, which hold no
    /// memory and only count bytes, are new each time.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if the device is not on this machine or in this build, and
    /// [`Error::Invalid`] if the name is not a device's. No other device is opened in its place.
    pub fn open(name: &str) -> Result<Self> {
        let (kind, index) = kinds::parse(name)?;
        Self::open_kind(kind, index)
    }

    /// Opens `name`, or the CPU if that is [unavailable](Error::Unavailable), and then also gives
    /// the reason. A misspelt name, or a device that is there and fails, is still an error.
    ///
    /// ```
    /// let (device, fell_back) = millpond::Device::open_or_cpu("cuda:0")?;
    /// if let Some(why) = fell_back {
    ///     eprintln!("running on {device}: {why}");
    /// }
    /// # Ok::<(), millpond::Error>(())
    /// ```
    pub fn open_or_cpu(name: &str) -> Result<(Self, Option<Error>)> {
        match Self::open(name) {
            Err(why @ Error::Unavailable(_)) => Ok((Self::open("cpu")?, Some(why))),
            opened => Ok((opened?, None)),
        }
    }

    /// Opens every device that this machine and this build have.
    pub fn all() -> Vec<Self> {
        let each = KINDS.iter().flat_map(|kind| (0..(kind.count)()).map(move |at| (kind, at)));
        each.filter_map(|(kind, index)| Self::open_kind(kind, index).ok()).collect()
    }

    /// The device of a back end that is already open, such as that of some storage or of a pool.
    ///
    /// If [`open`](Self::open) keeps that back end, this is the same device, with the same default
    /// pool. Any other gets a default pool of its own.
    ///
    /// ```
    /// use millpond::{DType, Device, Storage};
    ///
    /// let cpu = Device::open("cpu")?;
    /// let storage = Storage::zeros(cpu.default_pool()?, &[4], DType::F32)?;
    /// assert_eq!(Device::new(storage.device()), cpu);
    /// # Ok::<(), millpond::Error>(())
    /// ```
    pub fn new(backend: impl ToBackend) -> Self {
        let backend = backend.to_backend();
        let known = opened().values().find(|open| Arc::ptr_eq(&open.0.backend, &backend)).cloned();
        let (default_pool, lasting_pool, budget, tags) = Default::default();
        known.unwrap_or_else(|| {
            Self(Arc::new(Shared { backend, default_pool, lasting_pool, budget, tags }))
        })
    }

    /// The name that opens it.
    pub fn name(&self) -> &str {
        &self.facts().name
    }

    /// The other names that open it, such as `rocm:0` for an AMD GPU.
    pub fn aliases(&self) -> Vec<String> {
        let is_opened = opened().values().any(|open| open == self);
        if is_opened { kinds::aliases_of(self.name()) } else { Vec::new() }
    }

    /// The pool that all users of this device share. The first call makes it, with the
    /// [`Settings`] in `MILLPOND_CONF`. Its limit is that of the device's [budget](Self::budget).
    ///
    /// It lasts until the process ends, and so then does its back end. If that came from
    /// [`new`](Self::new), a pool that has been used caches nothing once the device is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], naming the key, if the settings have a mistake.
    pub fn default_pool(&self) -> Result<&'static Pool> {
        let pool = self.own_pool()?;
        Ok(self.0.lasting_pool.get_or_init(|| Box::leak(Box::new(pool.clone()))))
    }

    fn own_pool(&self) -> Result<&Pool> {
        if let Some(pool) = self.0.default_pool.get() {
            return Ok(pool);
        }
        // A second pool, made by a racing thread and dropped, would leave a recording behind.
        static MAKING: Mutex<()> = Mutex::new(());
        let _making = lock(&MAKING);
        if let Some(pool) = self.0.default_pool.get() {
            return Ok(pool);
        }
        let pool = self.pool_in_budget(None)?;
        Ok(self.0.default_pool.get_or_init(|| pool))
    }

    /// The one limit over the default pool and the tags. Other pools may [join](crate::PoolBuilder::budget) it.
    ///
    /// # Errors
    ///
    /// As for [`default_pool`](Self::default_pool).
    pub fn budget(&self) -> Result<&Budget> {
        self.own_pool().map(|_| &self.0.budget)
    }

    /// The pool of this name in the device's budget, which has pages of its own and so can be
    /// [paused](crate::Allocator::pause) alone. The first call makes it, as the default pool is made.
    ///
    /// # Errors
    ///
    /// As for [`default_pool`](Self::default_pool), and [`Error::Invalid`] for an empty name.
    pub fn tag(&self, name: &str) -> Result<Pool> {
        if name.is_empty() {
            return Err(Error::Invalid("a tag needs a name".into()));
        }
        self.own_pool()?;
        let mut tags = lock(&self.0.tags);
        if !tags.contains_key(name) {
            tags.insert(name.into(), self.pool_in_budget(Some(name))?);
        }
        Ok(tags[name].clone())
    }

    /// The tag `"shareable"`, whose blocks each have [pages of their own](crate::PoolBuilder::shareable).
    /// It caches nothing, and cannot be paused.
    ///
    /// # Errors
    ///
    /// As for [`default_pool`](Self::default_pool), and [`Error::Unsupported`] if the device cannot share.
    pub fn shareable_pool(&self) -> Result<Pool> {
        self.tag(SHAREABLE)
    }

    fn pool_in_budget(&self, tag: Option<&str>) -> Result<Pool> {
        let mut settings = Settings::from_env()?;
        settings.limit = settings.limit.filter(|_| tag.is_none());
        if tag == Some(SHAREABLE) {
            let pool =
                Pool::builder(self).budget(&self.0.budget).tag(SHAREABLE).shareable().build()?;
            return settings.recorded(pool).map_err(Settings::in_variable);
        }
        let builder = settings.builder(self).map(|builder| match tag {
            Some(name) => builder.budget(&self.0.budget).tag(name),
            None => builder.budget(&self.0.budget).leading(),
        });
        builder
            .and_then(|builder| settings.recorded(builder.build()?))
            .map_err(Settings::in_variable)
    }

    fn open_kind(kind: &Kind, index: usize) -> Result<Self> {
        if !kind.shared {
            return (kind.open)(index).map(Self::new);
        }
        if let Some(device) = opened().get(&(kind.name, index)) {
            return Ok(device.clone());
        }
        // A driver may take seconds to start, so no lock is held. The first to finish is kept.
        let device = Self::new((kind.open)(index)?);
        Ok(opened().entry((kind.name, index)).or_insert_with(|| device.clone()).clone())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.backend, &other.0.backend)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}

impl ToBackend for Device {
    fn to_backend(&self) -> Arc<dyn Backend> {
        Arc::clone(&self.0.backend)
    }
}

impl Deref for Device {
    type Target = dyn Backend;

    fn deref(&self) -> &dyn Backend {
        &*self.0.backend
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::open(name)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
