//! `tracing` events, which compile to nothing without the feature.
//!
//! A subscriber is user code, so no event is sent under a lock. The core has the same macro, and
//! keeps it private: exporting it would make it part of the API.

macro_rules! event {
    ($level:ident, $name:literal, $($field:ident = $value:expr),*) => {{
        #[cfg(feature = "tracing")]
        tracing::event!(name: $name, target: "millpond", tracing::Level::$level, $($field = $value,)* $name);
        #[cfg(not(feature = "tracing"))]
        if false {
            let _ = ($name, $(&$value),*);
        }
    }};
}

pub(crate) use event;
