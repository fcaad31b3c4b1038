//! A piece in the making.

use crate::piece::{List, Piece, Slot, Want};

/// Addresses set aside for one block while memory is put behind their gaps.
#[derive(Debug)]
#[must_use]
pub(crate) struct Window {
    pub(super) want: Want,
    /// In address order.
    pub(super) parts: Vec<Part>,
    /// The taken piece that it extends.
    pub(super) after: Option<Slot>,
    /// Idle pages move here before the pool grows past this many bytes. It is not a limit.
    pub(crate) ceiling: u64,
}

#[derive(Debug)]
pub(super) struct Part {
    pub(super) piece: Piece,
    /// The list that it was free in, unless it was a gap.
    pub(super) list: Option<List>,
    /// Bytes from its start that have memory behind them.
    pub(super) backed: u64,
}

impl Window {
    /// Bytes that still lack memory.
    pub(crate) fn missing(&self) -> u64 {
        self.parts.iter().map(|part| part.piece.size - part.backed).sum()
    }

    /// The first run of pages that lacks memory.
    pub(crate) fn next_gap(&self) -> Option<Piece> {
        let Part { piece, backed, .. } = self.parts.iter().find(|p| p.backed < p.piece.size)?;
        Some(Piece { offset: piece.offset + backed, size: piece.size - backed, ..*piece })
    }

    /// Notes that the first `bytes` of [`next_gap`](Self::next_gap) now have memory.
    pub(crate) fn advance(&mut self, bytes: u64) {
        if let Some(part) = self.parts.iter_mut().find(|part| part.backed < part.piece.size) {
            part.backed += bytes;
        }
    }
}
