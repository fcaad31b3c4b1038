//! Reads, writes, fills and copies of any size at any offset, in order on the queue.

use std::sync::Arc;

use millpond_alloc_core::{Error, Location, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder};

use crate::gpu::WORD;
use crate::merge::{Merge, Source};
use crate::readback::Readback;
use crate::timeline::Timeline;

/// The most bytes that one step stages or merges.
const PIECE: u64 = 8 << 20;
/// What an upload and a submission count as at least, which bounds how many are unfinished.
const UPLOAD_COST: u64 = 16 << 10;
const SUBMISSION_COST: u64 = 256 << 10;

/// A byte of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct At<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) offset: u64,
}

impl<'a> At<'a> {
    pub(crate) fn new(at: Location<'a>) -> Result<Self> {
        // SAFETY: this crate touches only the bytes that it is asked to, and destroys a buffer only
        // when its region is released. Users reach the buffer only through `unsafe` calls.
        let buffer = unsafe { at.region.native() };
        let buffer = buffer.ok_or_else(|| Error::Invalid("the region is not wgpu's".into()))?;
        Ok(Self { buffer, offset: at.offset })
    }

    fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// The offset and size of the whole words that hold `len` bytes from here.
    pub(crate) fn words_around(self, len: u64) -> (u64, u64) {
        let lead = self.offset % WORD;
        (self.offset - lead, (lead + len).next_multiple_of(WORD))
    }

    /// Divides `len` bytes from here into a part of a word, whole words, and another part.
    fn split(self, len: u64) -> (u64, u64, u64) {
        let head = len.min(self.offset.next_multiple_of(WORD) - self.offset);
        let tail = (len - head) % WORD;
        (head, len - head - tail, tail)
    }
}

#[derive(Debug)]
pub(crate) struct Transfers {
    timeline: Arc<Timeline>,
    merge: Merge,
    piece: u64,
}

impl Transfers {
    /// `binding_limit` is a multiple of `alignment`, and at least twice it.
    pub(crate) fn new(timeline: Arc<Timeline>, alignment: u64, binding_limit: u64) -> Self {
        Self { timeline, merge: Merge::new(alignment), piece: PIECE.min(binding_limit - alignment) }
    }

    pub(crate) fn read(&self, from: At<'_>, into: &mut [u8]) -> Result<()> {
        self.pieces(into.len() as u64).try_for_each(|(start, len)| {
            let into = &mut into[start as usize..][..len as usize];
            let _staging = self.timeline.reserve(len)?;
            Readback::start(&self.timeline, Some(from.plus(start)), len)?.wait_into(into)
        })
    }

    pub(crate) fn write(&self, to: At<'_>, bytes: &[u8]) -> Result<()> {
        let gpu = &self.timeline.gpu;
        let (head, body, tail) = to.split(bytes.len() as u64);
        let part = |start: u64, len: u64| &bytes[start as usize..][..len as usize];
        for (start, len) in self.pieces(body) {
            self.timeline.staging(len.max(UPLOAD_COST), || {
                let start = head + start;
                gpu.queue.write_buffer(to.buffer, to.offset + start, part(start, len));
                Ok(None)
            })?;
        }
        if head + tail == 0 {
            return Ok(());
        }
        self.submit(0, |commands| {
            [(0, head), (head + body, tail)].into_iter().try_for_each(|(start, len)| {
                let (to, mut word) = (to.plus(start), [0; 4]);
                word[(to.offset % WORD) as usize..][..len as usize]
                    .copy_from_slice(part(start, len));
                self.merge.encode(gpu, commands, Source::Pattern(word), to, len)
            })
        })
    }

    pub(crate) fn fill(&self, to: At<'_>, len: u64, byte: u8) -> Result<()> {
        let merge = |commands: &mut _, start, len| {
            let pattern = Source::Pattern([byte; 4]);
            self.merge.encode(&self.timeline.gpu, commands, pattern, to.plus(start), len)
        };
        if byte != 0 {
            let mut pieces = self.pieces(len);
            return pieces.try_for_each(|(start, len)| self.submit(0, |c| merge(c, start, len)));
        }
        let (head, body, tail) = to.split(len);
        self.submit(0, |commands| {
            if body != 0 {
                commands.clear_buffer(to.buffer, to.offset + head, Some(body));
            }
            merge(commands, 0, head)?;
            merge(commands, head + body, tail)
        })
    }

    pub(crate) fn copy(&self, from: At<'_>, to: At<'_>, len: u64) -> Result<()> {
        if from.buffer != to.buffer && from.offset % WORD == to.offset % WORD {
            return self.submit(0, |commands| self.encode_copy(commands, from, to, len));
        }
        self.pieces(len).try_for_each(|(start, len)| {
            let (from, to) = (from.plus(start), to.plus(start));
            if from.buffer != to.buffer {
                return self.submit(0, |commands| self.encode_copy(commands, from, to, len));
            }
            // wgpu refuses to read and write one buffer in one command.
            let (first, size) = from.words_around(len);
            self.submit(size, |commands| {
                let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
                let buffer = &self.timeline.gpu.buffer("millpond detour", size, usage)?;
                commands.copy_buffer_to_buffer(from.buffer, first, buffer, 0, size);
                self.encode_copy(commands, At { buffer, offset: from.offset - first }, to, len)
            })
        })
    }

    /// Copies between two buffers: at most a piece, unless their words line up.
    fn encode_copy(
        &self,
        commands: &mut CommandEncoder,
        from: At<'_>,
        to: At<'_>,
        len: u64,
    ) -> Result<()> {
        let merge = |commands: &mut _, start, len| {
            let from = Source::Buffer(from.plus(start));
            self.merge.encode(&self.timeline.gpu, commands, from, to.plus(start), len)
        };
        if from.offset % WORD != to.offset % WORD {
            return merge(commands, 0, len);
        }
        let (head, body, tail) = to.split(len);
        if body != 0 {
            let (source, target) = (from.offset + head, to.offset + head);
            commands.copy_buffer_to_buffer(from.buffer, source, to.buffer, target, body);
        }
        merge(commands, 0, head)?;
        merge(commands, head + body, tail)
    }

    /// Submits commands at once: held back, they would be overtaken by the next upload.
    fn submit(
        &self,
        staging: u64,
        encode: impl FnOnce(&mut CommandEncoder) -> Result<()>,
    ) -> Result<()> {
        self.timeline.staging(staging.max(SUBMISSION_COST), || {
            let mut commands = self.timeline.gpu.device.create_command_encoder(&Default::default());
            encode(&mut commands)?;
            Ok(Some(commands.finish()))
        })
    }

    /// The start and length of each piece of `len` bytes.
    fn pieces(&self, len: u64) -> impl Iterator<Item = (u64, u64)> {
        (0..len).step_by(self.piece as usize).map(move |start| (start, self.piece.min(len - start)))
    }
}
