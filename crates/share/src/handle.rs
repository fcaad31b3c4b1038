//! The text that names an export.

use std::fmt;
use std::str::FromStr;

use millpond_alloc_core::{Error, Result};

/// The number is the version of the messages too.
const PREFIX: &str = "millpond:1:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    /// Names the exporter's socket, which any user can list.
    pub(crate) server: u64,
    pub(crate) secret: u128,
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{:016x}:{:032x}", self.server, self.secret)
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let parse = || {
            let (server, secret) = text.strip_prefix(PREFIX)?.split_once(':')?;
            let server = u64::from_str_radix(server, 16).ok()?;
            Some(Self { server, secret: u128::from_str_radix(secret, 16).ok()? })
        };
        parse().filter(|handle| handle.to_string() == text).ok_or_else(|| {
            let whole = Self { server: 0, secret: 0 }.to_string().len();
            Error::Invalid(format!(
                "this is not a whole handle of this release: one is `{PREFIX}` and two \
                 hexadecimal numbers, {whole} characters in all; this has {}",
                text.chars().count()
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_handle_parses_with_or_without_its_line_end() {
        let handle = Handle { server: 7, secret: u128::MAX - 9 };
        let text = handle.to_string();
        assert_eq!(format!(" {text}\r\n").parse::<Handle>().ok(), Some(handle));
        let cut = (0..text.len()).flat_map(|at| [text[..at].to_owned(), text[at + 1..].to_owned()]);
        for bad in
            cut.chain([format!("{text}0"), text.replace(":0", ":+"), text.replace(":1:", ":2:")])
        {
            assert!(bad.parse::<Handle>().is_err(), "{bad}");
        }
    }
}
