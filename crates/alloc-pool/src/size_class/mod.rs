//! Size classes: whole regions, cached by their rounded size.
#![forbid(unsafe_code)]

mod class;
mod loans;
mod recency;

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};

use millpond_alloc_core::Facts;

pub use class::SizeClass;
pub(crate) use class::{Classifier, Rounding};
pub(crate) use loans::Kind;
use recency::Recency;

use crate::placement::{Area, Lane, Piece, Placement, RegionIndex, Slot, Survey, Want};

/// A size and an alignment.
type Key = (u64, u64);

#[derive(Debug, Default)]
struct Class {
    key: Key,
    /// Free or not. The class is forgotten with its last one, which bounds the bookkeeping.
    regions: u64,
    /// Whether it ever had a hit. Only then do threads keep it, since they do not age its blocks.
    reused: bool,
    /// By lane.
    stocks: Vec<Stock>,
}

#[derive(Debug, Default)]
struct Stock {
    /// Oldest first.
    free: VecDeque<Slot>,
    /// Blocks that threads may keep, which count as free.
    lent: usize,
}

impl Class {
    #[inline]
    fn stock(&mut self, lane: Lane) -> &mut Stock {
        if self.stocks.len() <= lane as usize {
            std::hint::cold_path();
            self.stocks.resize_with(lane as usize + 1, Stock::default);
        }
        &mut self.stocks[lane as usize]
    }

    fn lent(&self) -> u64 {
        self.stocks.iter().map(|stock| stock.lent as u64).sum()
    }
}

/// A region's slot is its index.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// Whether a region has this index now.
    present: bool,
    class: u32,
    /// The lane that it was last freed in.
    lane: Lane,
}

#[derive(Debug)]
pub(crate) struct SizeClasses {
    pub(crate) classifier: Classifier,
    max_blocks: usize,
    by_key: HashMap<Key, u32, BuildHasherDefault<KeyHasher>>,
    classes: Vec<Class>,
    unused_classes: Vec<u32>,
    entries: Vec<Entry>,
    recency: Recency,
    idle: u64,
    /// Classes and lanes that have gone over `max_blocks`.
    crowded: Vec<(u32, Lane)>,
}

impl SizeClasses {
    pub(crate) fn new(facts: &Facts, rounding: Rounding, max_blocks: usize) -> Self {
        Self {
            classifier: Classifier::new(facts, rounding),
            max_blocks,
            by_key: HashMap::default(),
            classes: Vec::new(),
            unused_classes: Vec::new(),
            entries: Vec::new(),
            recency: Recency::default(),
            idle: 0,
            crowded: Vec::new(),
        }
    }

    /// Takes the newest free region of a kind.
    #[inline(always)]
    pub(crate) fn pop(&mut self, kind: Kind) -> Option<Piece> {
        let class = &mut self.classes[kind.class as usize];
        let slot = class.stocks.get_mut(kind.lane as usize)?.free.pop_back()?;
        class.reused = true;
        self.recency.remove(slot);
        self.idle -= class.key.0;
        Some(Piece { slot, region: slot, offset: 0, size: class.key.0 })
    }

    /// Takes the oldest free region of a class and lane.
    fn take_oldest(&mut self, class: u32, lane: Lane) -> Option<(Piece, Lane)> {
        let slot = self.classes[class as usize].stocks.get_mut(lane as usize)?.free.pop_front()?;
        let piece = self.piece(slot);
        self.recency.remove(slot);
        self.idle -= piece.size;
        Some((piece, lane))
    }

    fn drop_if_unused(&mut self, index: u32) {
        let class = &mut self.classes[index as usize];
        if class.regions == 0 && class.lent() == 0 {
            self.by_key.remove(&std::mem::take(class).key);
            self.unused_classes.push(index);
        }
    }

    fn free_in(&self, lane: Lane) -> impl Iterator<Item = (u64, u64)> {
        let stocked =
            self.classes.iter().filter_map(move |c| Some((c, &c.stocks.get(lane as usize)?.free)));
        stocked.filter(|(_, free)| !free.is_empty()).map(|(c, free)| (c.key.0, free.len() as u64))
    }
}

impl Placement for SizeClasses {
    const SPLITS: bool = false;
    const THREAD_CACHES: bool = true;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        self.classifier.round(size)
    }

    fn take(&mut self, want: Want) -> Option<Piece> {
        self.hit(want)
    }

    #[inline(always)]
    fn hit(&mut self, want: Want) -> Option<Piece> {
        let class = *self.by_key.get(&(want.size, want.align))?;
        self.pop(Kind { class, lane: want.lane })
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, lane: Lane) -> u64 {
        let entry = &mut self.entries[slot as usize];
        // Left alone if it can be, so that threads share the cache line.
        if entry.lane != lane {
            entry.lane = lane;
        }
        let class = &mut self.classes[entry.class as usize];
        let stock = class.stock(lane);
        stock.free.push_back(slot);
        if stock.free.len() - 1 + stock.lent == self.max_blocks {
            self.crowded.push((entry.class, lane));
        }
        self.recency.push(slot);
        self.idle += class.key.0;
        class.key.0
    }

    #[inline]
    fn piece(&self, slot: Slot) -> Piece {
        let size = self.classes[self.entries[slot as usize].class as usize].key.0;
        Piece { slot, region: slot, offset: 0, size }
    }

    fn region_size(&self, need: u64, _: u64, _: u64) -> u64 {
        need
    }

    fn add_region(&mut self, area: Area, want: Want) -> Piece {
        let key = (want.size, want.align);
        let class = *self.by_key.entry(key).or_insert_with(|| {
            self.unused_classes.pop().unwrap_or_else(|| {
                self.classes.push(Class::default());
                self.classes.len() as u32 - 1
            })
        });
        self.classes[class as usize].key = key;
        self.classes[class as usize].regions += 1;
        let index = area.index as usize;
        self.entries.resize(self.entries.len().max(index + 1), Entry::default());
        self.entries[index] = Entry { present: true, class, lane: want.lane };
        self.recency.admit(area.index);
        self.piece(area.index)
    }

    fn withdraw_idle(&mut self, bytes: u64, from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)> {
        let mut total = 0;
        let oldest = self.recency.oldest_first().map(|slot| self.entries[slot as usize]);
        let chosen = oldest.filter(|entry| from(entry.lane)).take_while(|entry| {
            let before = total;
            total += self.classes[entry.class as usize].key.0;
            before < bytes
        });
        let chosen: Vec<_> = chosen.collect();
        chosen.into_iter().filter_map(|entry| self.take_oldest(entry.class, entry.lane)).collect()
    }

    fn withdraw_lane(&mut self, lane: Lane) -> Vec<Piece> {
        let all = self.withdraw_idle(u64::MAX, &|other| other == lane);
        all.into_iter().map(|(piece, _)| piece).collect()
    }

    #[inline]
    fn has_surplus(&self) -> bool {
        !self.crowded.is_empty()
    }

    fn withdraw_surplus(&mut self, from: &dyn Fn(Lane) -> bool) -> Vec<(Piece, Lane)> {
        let mut surplus = Vec::new();
        for (class, lane) in std::mem::take(&mut self.crowded) {
            let stock =
                self.classes[class as usize].stocks.get(lane as usize).filter(|_| from(lane));
            for _ in self.max_blocks..stock.map_or(0, |stock| stock.free.len()) {
                surplus.extend(self.take_oldest(class, lane));
            }
        }
        surplus
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        let index = self.entries[slot as usize].class;
        self.entries[slot as usize].present = false;
        self.classes[index as usize].regions -= 1;
        self.drop_if_unused(index);
        Some(slot)
    }

    #[inline(always)]
    fn size_classes(&mut self) -> Option<&mut SizeClasses> {
        Some(self)
    }

    #[inline]
    fn idle(&self) -> u64 {
        self.idle
    }

    fn free_pieces(&self, lane: Lane) -> u64 {
        self.free_in(lane).map(|(_, count)| count).sum()
    }

    fn pieces(&self) -> Vec<(Piece, Option<Lane>)> {
        let free: HashSet<Slot> = self.recency.oldest_first().collect();
        let present = (0..).zip(&self.entries).filter(|(_, entry)| entry.present);
        present
            .map(|(slot, e)| (self.piece(slot), free.contains(&slot).then_some(e.lane)))
            .collect()
    }

    fn survey(&self, lane: Lane) -> Survey {
        let bytes = self.free_in(lane).map(|(size, count)| size * count).sum();
        let largest = self.free_in(lane).map(|(size, _)| size).max().unwrap_or(0);
        Survey { bytes, largest }
    }

    fn verify(&self) -> Result<u64, String> {
        let mut by_age = HashMap::<(u32, Lane), Vec<Slot>>::new();
        for slot in self.recency.oldest_first() {
            let Entry { class, lane, .. } = self.entries[slot as usize];
            by_age.entry((class, lane)).or_default().push(slot);
        }
        let mut idle = 0;
        for (index, class) in (0..).zip(&self.classes) {
            idle += class.key.0 * class.lent();
            if (class.regions > 0 || class.lent() > 0)
                != (self.by_key.get(&class.key) == Some(&index))
            {
                return Err(format!("the class {:?} is misfiled", class.key));
            }
            for (lane, Stock { free, lent }) in (0..).zip(&class.stocks) {
                if *free != by_age.remove(&(index, lane)).unwrap_or_default() {
                    return Err(format!("the class {:?} disagrees with the ages", class.key));
                }
                if free.len() + lent > self.max_blocks && !self.crowded.contains(&(index, lane)) {
                    return Err(format!("the class {:?} is over its bound unseen", class.key));
                }
                idle += class.key.0 * free.len() as u64;
            }
        }
        if idle != self.idle || !by_age.is_empty() {
            return Err("the count of idle bytes is wrong".into());
        }
        Ok(self.classes.iter().map(|class| class.key.0 * class.regions).sum())
    }
}

/// One multiplication a word. The standard hasher alone would cost more than the rest of a hit.
#[derive(Debug, Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        // Sizes end in zero bits, so the high half of the product is folded into the low.
        let product = u128::from(self.0 ^ word) * 0x9e37_79b9_7f4a_7c15;
        self.0 = product as u64 ^ (product >> 64) as u64;
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
