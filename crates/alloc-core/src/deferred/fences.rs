//! Frees in the order of the fences that they wait for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Free;
use crate::{Fence, Stream};

#[derive(Debug)]
pub(super) struct Fences<T> {
    /// Those with a stream that has no fence yet, each with its age.
    unfenced: Vec<(u64, Free<T>)>,
    /// The others, by the next fence that each waits for, and then by age.
    fenced: BTreeMap<(Fence, u64), Free<T>>,
    clock: u64,
}

impl<T> Default for Fences<T> {
    fn default() -> Self {
        Self { unfenced: Vec::new(), fenced: BTreeMap::new(), clock: 0 }
    }
}

impl<T> Fences<T> {
    /// Keeps `free`, or gives it back if it waits for nothing.
    pub(super) fn file(&mut self, mut free: Free<T>) -> Option<Free<T>> {
        self.clock += 1;
        if !free.streams.is_empty() {
            self.unfenced.push((self.clock, free));
            return None;
        }
        // Streams are polled in rising order, so one sweep can pass all of a free's fences.
        free.fences.sort_unstable_by_key(|&fence| Reverse(fence));
        let Some(next) = free.fences.pop() else { return Some(free) };
        self.fenced.insert((next, self.clock), free);
        None
    }

    /// The first stream from `from` on that lacks a fence, and the age up to which a fence that is
    /// recorded from now on will do.
    pub(super) fn next_unfenced(
        &self,
        from: Stream,
        allowed: impl Fn(Stream) -> bool,
    ) -> Option<(Stream, u64)> {
        let streams = self.unfenced.iter().flat_map(|(_, free)| free.streams.iter().copied());
        Some((streams.filter(|&stream| stream >= from && allowed(stream)).min()?, self.clock))
    }

    /// Gives the frees up to `age` their fence on `stream`, and returns those that are now ready.
    pub(super) fn recorded(
        &mut self,
        stream: Stream,
        age: u64,
        fence: Option<Fence>,
    ) -> Vec<Free<T>> {
        let complete = self.unfenced.extract_if(.., |(born, free)| {
            if *born <= age && free.streams.contains(&stream) {
                free.streams.retain(|&other| other != stream);
                free.fences.extend(fence);
            }
            free.streams.is_empty()
        });
        let complete = complete.map(|(_, free)| free).collect();
        self.refile(complete)
    }

    /// The earliest fence of the first stream from `from` on that anything waits for.
    pub(super) fn first_from(&self, from: Stream) -> Option<Fence> {
        self.fenced.range((Fence::new(from, 0), 0)..).next().map(|(&(fence, _), _)| fence)
    }

    /// Returns the frees that waited for nothing but `fence`.
    pub(super) fn passed(&mut self, fence: Fence) -> Vec<Free<T>> {
        let passed = self.fenced.extract_if((fence, 0)..=(fence, u64::MAX), |_, _| true);
        let passed = passed.map(|(_, free)| free).collect();
        self.refile(passed)
    }

    fn refile(&mut self, frees: Vec<Free<T>>) -> Vec<Free<T>> {
        frees.into_iter().filter_map(|free| self.file(free)).collect()
    }

    /// For each stream, its earliest fence that frees `bytes`, or else its last; the best first.
    pub(super) fn freeing(&self, bytes: u64) -> Vec<Fence> {
        let mut choices: Vec<(u64, u64, Fence)> = Vec::new();
        for (&(fence, age), free) in &self.fenced {
            match choices.last_mut() {
                Some(choice) if choice.2.stream() == fence.stream() => {
                    if choice.0 < bytes {
                        *choice = (choice.0 + free.bytes, age, fence);
                    }
                }
                _ => choices.push((free.bytes, age, fence)),
            }
        }
        choices.sort_unstable_by_key(|&(freed, age, _)| (Reverse(freed.min(bytes)), age));
        choices.into_iter().map(|(.., fence)| fence).collect()
    }

    pub(super) fn last_of_each_stream(&self) -> Vec<Fence> {
        let mut last = BTreeMap::new();
        for ((next, _), free) in &self.fenced {
            for &fence in free.fences.iter().chain([next]) {
                last.entry(fence.stream()).and_modify(|f| *f = fence.max(*f)).or_insert(fence);
            }
        }
        last.into_values().collect()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Free<T>> {
        self.fenced.values().chain(self.unfenced.iter().map(|(_, free)| free))
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Free<T>> {
        self.fenced.into_values().chain(self.unfenced.into_iter().map(|(_, free)| free))
    }
}
