//! A piece in the making.

use crate::piece::{Area, List, Piece, Slot, Want};

/// Addresses set aside for one block while memory is put behind their gaps.
#[derive(Debug)]
#[must_use]
pub(crate) struct Window {
    pub(super) want: Want,
    /// In the order of the block's bytes.
    pub(super) parts: Vec<Part>,
    /// The taken piece that it extends.
    pub(super) after: Option<Slot>,
    /// For a stitch, whose parts lie apart: the bytes of the first handle before them, and those of
    /// the last after them.
    pub(super) margins: Option<[u64; 2]>,
    /// The range in which they are mapped side by side, once they are.
    pub(crate) stitch: Option<Area>,
    /// The handles that were made for it.
    pub(crate) handles: Vec<Piece>,
    /// Idle pages move here before the pool grows past this many bytes. It is not a limit.
    pub(crate) ceiling: u64,
    /// Likewise, but only those that need no wait.
    pub(crate) move_from: u64,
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
    pub(super) fn new(want: Want) -> Self {
        let (parts, after, margins, stitch, handles) = Default::default();
        Self {
            want,
            parts,
            after,
            margins,
            stitch,
            handles,
            ceiling: u64::MAX,
            move_from: u64::MAX,
        }
    }

    /// Whether it has all its memory, and only needs that mapped side by side.
    pub(crate) fn needs_stitch(&self) -> bool {
        self.margins.is_some() && self.stitch.is_none() && self.missing() == 0
    }

    /// The whole handles that its stitch maps, in order.
    pub(crate) fn mapped(&self) -> Vec<Piece> {
        let mut pieces: Vec<_> = self.parts.iter().map(|part| part.piece).collect();
        let [lead, trail] = self.margins.unwrap_or_default();
        if let Some(first) = pieces.first_mut() {
            (first.offset, first.size) = (first.offset - lead, first.size + lead);
        }
        if let Some(last) = pieces.last_mut() {
            last.size += trail;
        }
        pieces
    }

    /// Whether it has more bytes than its block.
    pub(crate) fn has_rest(&self) -> bool {
        self.parts.iter().map(|part| part.piece.size).sum::<u64>() > self.want.size
    }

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
