//! Live blocks, grouped by who asked for them.

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{Bytes, Label};

/// What is remembered of one live block.
#[derive(Clone, Debug)]
pub(super) struct Origin {
    /// Its bytes, but for those that it shares with the block that it was forked from.
    pub(super) size: u64,
    pub(super) inherited: u64,
    pub(super) label: Option<Label>,
    pub(super) backtrace: Option<Arc<Backtrace>>,
}

/// Live blocks that share a label and a backtrace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leak {
    /// The label of their requests.
    pub label: Option<Label>,
    /// Where they were allocated, if backtraces were asked for.
    pub backtrace: Option<String>,
    /// How many there are.
    pub blocks: u64,
    /// Their requested bytes.
    pub bytes: u64,
}

/// The blocks that have not come back to a [`Tracking`](crate::Tracking) adaptor.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// The groups, with the most bytes first.
    pub leaks: Vec<Leak>,
}

impl LeakReport {
    pub(super) fn new(origins: Vec<Origin>) -> Self {
        let mut groups = BTreeMap::new();
        for Origin { size, label, backtrace, .. } in origins {
            let backtrace = backtrace.map(|backtrace| backtrace.to_string());
            let key = (label.as_deref().map(str::to_owned), backtrace.clone());
            let leak = groups.entry(key).or_insert(Leak { label, backtrace, blocks: 0, bytes: 0 });
            leak.blocks += 1;
            leak.bytes += size;
        }
        let mut leaks: Vec<_> = groups.into_values().collect();
        leaks.sort_by_key(|leak| std::cmp::Reverse(leak.bytes));
        Self { leaks }
    }

    /// Whether every block has come back.
    pub fn is_empty(&self) -> bool {
        self.leaks.is_empty()
    }

    /// The bytes of all groups.
    pub fn bytes(&self) -> u64 {
        self.leaks.iter().map(|leak| leak.bytes).sum()
    }
}

fn amount(bytes: u64, blocks: u64) -> String {
    format!("{} in {blocks} block{}", Bytes(bytes), if blocks == 1 { "" } else { "s" })
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blocks = self.leaks.iter().map(|leak| leak.blocks).sum();
        write!(f, "{} not freed", amount(self.bytes(), blocks))?;
        for leak in &self.leaks {
            let label = leak.label.as_ref().map_or("no label".into(), |label| format!("{label:?}"));
            write!(f, "\n  {label}: {}", amount(leak.bytes, leak.blocks))?;
            for line in leak.backtrace.iter().flat_map(|backtrace| backtrace.lines()) {
                write!(f, "\n    {line}")?;
            }
        }
        Ok(())
    }
}
