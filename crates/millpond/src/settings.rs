//! Pool settings as text, and the environment variable that holds them.

use std::env::{self, VarError};
use std::path::PathBuf;
use std::str::FromStr;

use millpond_alloc_core::{Bytes, Error, Facts, PagingMode, Result, ToBackend};
use millpond_alloc_pool::{Policy, Pool, PoolBuilder};

/// Settings for a pool, written as `limit=80%,max_cached=2GiB,pool=best-fit`.
///
/// What is not set is left to the pool.
///
/// ```
/// use millpond::{Device, Settings};
///
/// let settings: Settings = "limit=1GiB, pool=direct".parse()?;
/// let pool = settings.pool(Device::open("cpu")?)?;
/// assert_eq!(pool.stats().limit, Some(1 << 30));
/// # Ok::<(), millpond::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The bound on bytes taken from the device.
    pub limit: Option<Amount>,
    /// The bound on bytes kept in whole idle regions or pages.
    pub max_cached: Option<Amount>,
    /// The policy. `pool=default` leaves it unset.
    pub pool: Option<Policy>,
    /// How best fit and the planned pool use virtual memory. Other pools have no use for it.
    pub paging: Option<PagingMode>,
    /// A file to record the pool's trace in. Further pools add their device and tag to its name, and
    /// further processes their rank or id.
    pub record: Option<PathBuf>,
    /// Keeps only this many of the last events, and writes the file when memory runs out.
    pub record_last: Option<usize>,
}

/// Some of a device's memory: a size such as `2GiB`, or a share such as `80%`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Amount {
    /// This many bytes.
    Bytes(u64),
    /// This share of all the device's memory, from 0 to 100.
    Percent(f64),
}

impl Amount {
    /// Its bytes on a device. A share fails where the device does not know its total.
    pub fn bytes(self, facts: &Facts) -> Result<u64> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Percent(percent) if !(0.0..=100.0).contains(&percent) => {
                Err(Error::Invalid(format!("{percent}% is not a share from 0% to 100%")))
            }
            Self::Percent(percent) if facts.total == u64::MAX => Err(Error::Invalid(format!(
                "{} has no known capacity to take {percent}% of; give a size",
                facts.name
            ))),
            Self::Percent(percent) => Ok((facts.total as f64 * percent / 100.0) as u64),
        }
    }
}

impl FromStr for Amount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(|Bytes(bytes)| Self::Bytes(bytes));
        };
        let percent = number.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share));
        let bad = || Error::Invalid(format!("{text:?} is not a share from 0% to 100%"));
        percent.map(Self::Percent).ok_or_else(bad)
    }
}

type Setter = fn(&mut Settings, &str) -> Result<()>;

const KEYS: &[(&str, Setter)] = &[
    ("limit", |settings, value| value.parse().map(|amount| settings.limit = Some(amount))),
    ("max_cached", |settings, value| {
        value.parse().map(|amount| settings.max_cached = Some(amount))
    }),
    ("pool", |settings, value| {
        let name = value.to_ascii_lowercase();
        settings.pool = (name != "default").then(|| name.parse()).transpose()?;
        Ok(())
    }),
    ("paging", |settings, value| {
        value.to_ascii_lowercase().parse().map(|mode| settings.paging = Some(mode))
    }),
    ("record", |settings, value| {
        settings.record = Some(value.into());
        if value.is_empty() { Err(Error::Invalid("it needs a file name".into())) } else { Ok(()) }
    }),
    ("record_last", |settings, value| {
        let bad = |_| Error::Invalid(format!("{value:?} is not a count of events"));
        value.parse().map(|events| settings.record_last = Some(events)).map_err(bad)
    }),
];

fn in_key(key: &str, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("setting {key:?}: {why}"))
}

impl Settings {
    /// The environment variable that [`from_env`](Self::from_env) reads.
    pub const VARIABLE: &str = "MILLPOND_CONF";

    /// Reads `MILLPOND_CONF`. If it is unset or empty, nothing is set.
    pub fn from_env() -> Result<Self> {
        match env::var(Self::VARIABLE) {
            Ok(text) => text.parse().map_err(Self::in_variable),
            Err(VarError::NotPresent) => Ok(Self::default()),
            Err(error) => Err(Self::in_variable(error)),
        }
    }

    pub(crate) fn in_variable(why: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{}: {why}", Self::VARIABLE))
    }

    /// Makes a pool on `device` with these settings.
    pub fn pool(&self, device: impl ToBackend) -> Result<Pool> {
        self.recorded(self.builder(device)?.build()?)
    }

    pub(crate) fn recorded(&self, pool: Pool) -> Result<Pool> {
        match (&self.record, self.record_last) {
            #[cfg(not(feature = "trace"))]
            (Some(_), _) => Err(in_key("record", "this build lacks millpond's `trace` feature")),
            #[cfg(feature = "trace")]
            (Some(path), last) => {
                crate::recording::wrap(pool, path, last).map_err(|why| in_key("record", why))
            }
            (None, Some(_)) => Err(in_key("record_last", "it needs record=FILE beside it")),
            (None, None) => Ok(pool),
        }
    }

    /// Starts a pool on `device` with these settings, all but the recording.
    pub fn builder(&self, device: impl ToBackend) -> Result<PoolBuilder> {
        let backend = device.to_backend();
        let bytes = |key, amount: Amount| amount.bytes(backend.facts()).map_err(|e| in_key(key, e));
        let mut builder = Pool::builder(&backend);
        if let Some(policy) = self.pool {
            builder = builder.policy(policy);
        }
        let policy = self.pool.unwrap_or_else(|| Policy::default_for(backend.facts()));
        if let Some(mode) = self.paging.filter(|_| policy.has_paging()) {
            builder = builder.paging(mode);
        }
        if let Some(amount) = self.limit {
            builder = builder.limit(bytes("limit", amount)?);
        }
        if let Some(amount) = self.max_cached {
            builder = builder.max_cached(bytes("max_cached", amount)?);
        }
        Ok(builder)
    }
}

impl FromStr for Settings {
    type Err = Error;

    /// Reads `key=value` pairs between commas. An unknown or repeated key is an error.
    fn from_str(text: &str) -> Result<Self> {
        let mut settings = Self::default();
        let mut seen = [false; KEYS.len()];
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or_else(|| in_key(pair, "write it as key=value"))?;
            let key = key.trim();
            let Some(row) = KEYS.iter().position(|(name, _)| name.eq_ignore_ascii_case(key)) else {
                let names: Vec<_> = KEYS.iter().map(|&(name, _)| name).collect();
                return Err(in_key(key, format!("no such key; choose from {}", names.join(", "))));
            };
            if std::mem::replace(&mut seen[row], true) {
                return Err(in_key(key, "it is given twice"));
            }
            KEYS[row].1(&mut settings, value.trim()).map_err(|why| in_key(key, why))?;
        }
        Ok(settings)
    }
}
