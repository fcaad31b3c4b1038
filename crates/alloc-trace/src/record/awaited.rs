//! The streams that freed memory waits for. A program waits for its streams behind any allocator's
//! back, so a recorder learns of it by asking the device about these.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use millpond_alloc_core::Stream;

/// The most streams that one request asks about. Any others have their turn at the next.
const QUESTIONS: usize = 8;

/// Whether a stream has finished, after the free with this number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Question {
    pub(super) stream: Stream,
    last_free: u64,
    /// It used another stream's block, so even its own requests gain when it finishes.
    is_guest: bool,
}

#[derive(Debug, Default)]
pub(super) struct Awaited {
    streams: BTreeMap<Stream, Question>,
    frees: u64,
    last_asked: Stream,
}

impl Awaited {
    pub(super) fn free(&mut self, own: Stream, others: &[Stream]) {
        self.frees += 1;
        for &stream in others.iter().chain([&own]) {
            let new = Question { stream, last_free: 0, is_guest: false };
            let question = self.streams.entry(stream).or_insert(new);
            question.last_free = self.frees;
            question.is_guest |= stream != own;
        }
    }

    /// What matters to a request on `own`. A program with one stream is asked nothing.
    pub(super) fn questions(&mut self, own: Stream) -> Vec<Question> {
        let later = self.streams.range((Excluded(self.last_asked), Unbounded));
        let in_turn = later.chain(self.streams.range(..=self.last_asked)).map(|(_, &asked)| asked);
        let questions: Vec<_> =
            in_turn.filter(|asked| asked.stream != own || asked.is_guest).take(QUESTIONS).collect();
        self.last_asked = questions.last().map_or(self.last_asked, |asked| asked.stream);
        questions
    }

    /// Takes a yes, unless another thread has since freed on the stream, or has had the same answer.
    pub(super) fn finish(&mut self, asked: Question) -> bool {
        self.streams.get(&asked.stream).is_some_and(|now| now.last_free == asked.last_free)
            && self.streams.remove(&asked.stream).is_some()
    }

    pub(super) fn finish_all(&mut self) {
        self.streams.clear();
    }
}
