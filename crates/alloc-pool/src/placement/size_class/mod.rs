//! Size classes: whole regions, cached by their rounded size.

mod class;
mod quotas;
mod recency;

use std::collections::{HashMap, HashSet, VecDeque};

use foldhash::fast::FixedState;

pub use class::SizeClass;
pub(crate) use class::{Classifier, Rounding};
pub(crate) use quotas::Kind;
use recency::Recency;

use super::{Claim, Pick, Placement, Site, Window};
use crate::piece::{Area, List, Piece, RegionIndex, SPARE, Slot, Sources, Want};

/// A size and an alignment.
type Key = (u64, u64);

#[derive(Debug, Default)]
struct Class {
    key: Key,
    /// Free or not. The class is forgotten with its last one, which bounds the bookkeeping.
    regions: u64,
    /// Whether it ever had a hit. Only then do threads keep it, since they do not age its blocks.
    reused: bool,
    /// By list.
    stocks: Vec<Stock>,
}

#[derive(Debug, Default)]
struct Stock {
    /// Oldest first.
    free: VecDeque<Slot>,
    /// Blocks that threads may keep, which count as free.
    granted: usize,
}

impl Class {
    #[inline]
    fn stock(&mut self, list: List) -> &mut Stock {
        if self.stocks.len() <= list as usize {
            std::hint::cold_path();
            self.stocks.resize_with(list as usize + 1, Stock::default);
        }
        &mut self.stocks[list as usize]
    }

    fn granted(&self) -> u64 {
        self.stocks.iter().map(|stock| stock.granted as u64).sum()
    }
}

/// A region's slot is its index.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// Whether a region has this index now.
    present: bool,
    class: u32,
    /// The list that it was last freed in.
    list: List,
}

#[derive(Debug)]
pub(crate) struct SizeClasses {
    classifier: Classifier,
    max_blocks: usize,
    by_key: HashMap<Key, u32, FixedState>,
    classes: Vec<Class>,
    unused_classes: Vec<u32>,
    entries: Vec<Entry>,
    recency: Recency,
    idle: u64,
    idle_cap: u64,
    clock: u64,
    /// Classes and lists that have gone over `max_blocks`.
    crowded: Vec<(u32, List)>,
}

impl SizeClasses {
    pub(crate) fn new(classifier: Classifier, max_blocks: usize) -> Self {
        Self {
            classifier,
            max_blocks,
            by_key: HashMap::default(),
            classes: Vec::new(),
            unused_classes: Vec::new(),
            entries: Vec::new(),
            recency: Recency::default(),
            idle: 0,
            idle_cap: u64::MAX,
            clock: 0,
            crowded: Vec::new(),
        }
    }

    /// Takes the newest free region of a kind.
    #[inline(always)]
    pub(crate) fn pop(&mut self, kind: Kind) -> Option<Piece> {
        let class = &mut self.classes[kind.class as usize];
        let slot = class.stocks.get_mut(kind.list as usize)?.free.pop_back()?;
        class.reused = true;
        self.recency.remove(slot);
        self.idle -= class.key.0;
        Some(Piece { slot, region: slot, offset: 0, size: class.key.0 })
    }

    /// Takes the oldest free region of a class and list.
    fn take_oldest(&mut self, class: u32, list: List) -> Option<(Piece, List)> {
        let slot = self.classes[class as usize].stocks.get_mut(list as usize)?.free.pop_front()?;
        let piece = self.piece(slot);
        self.recency.remove(slot);
        self.idle -= piece.size;
        Some((piece, list))
    }

    fn drop_if_unused(&mut self, index: u32) {
        let class = &mut self.classes[index as usize];
        if class.regions == 0 && class.granted() == 0 {
            self.by_key.remove(&std::mem::take(class).key);
            self.unused_classes.push(index);
        }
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
        self.entries[index] = Entry { present: true, class, list: want.list };
        self.recency.admit(area.index);
        self.piece(area.index)
    }

    fn withdraw_idle(&mut self, bytes: u64, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)> {
        let mut total = 0;
        let oldest = self.recency.oldest_first().map(|slot| self.entries[slot as usize]);
        let chosen = oldest.filter(|entry| from(entry.list)).take_while(|entry| {
            let before = total;
            total += self.classes[entry.class as usize].key.0;
            before < bytes
        });
        let chosen: Vec<_> = chosen.collect();
        chosen.into_iter().filter_map(|entry| self.take_oldest(entry.class, entry.list)).collect()
    }

    /// Takes the regions that put a class over its bound.
    fn withdraw_surplus(&mut self, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)> {
        let mut surplus = Vec::new();
        for (class, list) in std::mem::take(&mut self.crowded) {
            let stock =
                self.classes[class as usize].stocks.get(list as usize).filter(|_| from(list));
            for _ in self.max_blocks..stock.map_or(0, |stock| stock.free.len()) {
                surplus.extend(self.take_oldest(class, list));
            }
        }
        surplus
    }
}

impl Placement for SizeClasses {
    const SPLITS: bool = false;

    #[inline]
    fn round(&self, size: u64) -> u64 {
        self.classifier.round(size)
    }

    #[inline(always)]
    fn take(&mut self, want: Want) -> Option<Piece> {
        let class = *self.by_key.get(&(want.size, want.align))?;
        self.pop(Kind { class, list: want.list })
    }

    fn borrow(&mut self, want: Want, from: Sources) -> Option<Piece> {
        from.all().into_iter().find_map(|list| self.take(Want { list, ..want }))
    }

    fn take_at(&mut self, want: Want, at: (RegionIndex, u64), lists: &[List]) -> Option<Piece> {
        let list = self.entries.get(at.0 as usize).map(|entry| entry.list);
        let list = list.filter(|list| lists.contains(list))?;
        let mut all: Vec<_> = std::iter::from_fn(|| self.take(Want { list, ..want })).collect();
        let found = all.extract_if(.., |piece| (piece.region, piece.offset) == at).next();
        all.iter().rev().for_each(|piece| _ = self.put(piece.slot, list));
        found
    }

    #[inline(always)]
    fn put(&mut self, slot: Slot, list: List) -> u64 {
        let entry = &mut self.entries[slot as usize];
        // Left alone if it can be, so that threads share the cache line.
        if entry.list != list {
            entry.list = list;
        }
        let class = &mut self.classes[entry.class as usize];
        let stock = class.stock(list);
        stock.free.push_back(slot);
        // The bound is for each stream, and spare blocks come from them all.
        if stock.free.len() - 1 + stock.granted == self.max_blocks && list != SPARE {
            self.crowded.push((entry.class, list));
        }
        self.clock += 1;
        self.recency.push(slot, self.clock);
        self.idle += class.key.0;
        class.key.0
    }

    #[inline]
    fn piece(&self, slot: Slot) -> Piece {
        let size = self.classes[self.entries[slot as usize].class as usize].key.0;
        Piece { slot, region: slot, offset: 0, size }
    }

    fn claim(&mut self, want: Want, site: Site) -> Claim {
        match site {
            Site::Anywhere { .. } => Claim::Region(want.size),
            Site::New(area) => Claim::Ready(self.add_region(area, want)),
            Site::After(_) => Claim::Blocked,
        }
    }

    fn settle(&mut self, _: Window) -> Result<Piece, Option<RegionIndex>> {
        unreachable!("size classes claim no pages")
    }

    fn withdraw(&mut self, pick: Pick, from: &dyn Fn(List) -> bool) -> Vec<(Piece, List)> {
        match pick {
            Pick::Idle(bytes) => self.withdraw_idle(bytes, from),
            Pick::Excess => {
                let mut excess = self.withdraw_surplus(from);
                excess.extend(self.withdraw_idle(self.idle.saturating_sub(self.idle_cap), from));
                excess
            }
        }
    }

    fn empty(&mut self, list: List, time: u64) -> Vec<Piece> {
        let stocks = self.classes.iter().filter_map(|class| class.stocks.get(list as usize));
        let ages = stocks.flat_map(|stock| &stock.free).map(|&s| (self.recency.freed_at(s), s));
        let mut old: Vec<_> = ages.filter(|&(freed_at, _)| freed_at <= time).collect();
        old.sort_unstable();
        let take = |(_, slot)| self.take_oldest(self.entries[slot as usize].class, list);
        old.into_iter().filter_map(take).map(|(piece, _)| piece).collect()
    }

    fn forget(&mut self, slot: Slot) -> Option<RegionIndex> {
        let index = self.entries[slot as usize].class;
        self.entries[slot as usize].present = false;
        self.classes[index as usize].regions -= 1;
        self.drop_if_unused(index);
        Some(slot)
    }

    fn cap_idle(&mut self, cap: Option<u64>) {
        self.idle_cap = cap.unwrap_or(u64::MAX);
    }

    #[inline]
    fn is_over_cap(&self) -> bool {
        self.idle > self.idle_cap || !self.crowded.is_empty()
    }

    fn clock(&self) -> u64 {
        self.clock
    }

    fn bytes(&self, list: List) -> u64 {
        let bytes =
            |class: &Class| Some(class.key.0 * class.stocks.get(list as usize)?.free.len() as u64);
        self.classes.iter().filter_map(bytes).sum()
    }

    fn count(&self, list: List) -> u64 {
        let stocks = self.classes.iter().filter_map(|class| class.stocks.get(list as usize));
        stocks.map(|stock| stock.free.len() as u64).sum()
    }

    fn pieces(&self) -> Vec<(Piece, Option<List>)> {
        let free: HashSet<Slot> = self.recency.oldest_first().collect();
        let present = (0..).zip(&self.entries).filter(|(_, entry)| entry.present);
        present
            .map(|(slot, e)| (self.piece(slot), free.contains(&slot).then_some(e.list)))
            .collect()
    }

    fn verify(&self) -> Result<(), String> {
        let mut by_age = HashMap::<(u32, List), Vec<Slot>>::new();
        for slot in self.recency.oldest_first() {
            let Entry { class, list, .. } = self.entries[slot as usize];
            by_age.entry((class, list)).or_default().push(slot);
        }
        let mut idle = 0;
        for (index, class) in (0..).zip(&self.classes) {
            idle += class.key.0 * class.granted();
            if (class.regions > 0 || class.granted() > 0)
                != (self.by_key.get(&class.key) == Some(&index))
            {
                return Err(format!("the class {:?} is misfiled", class.key));
            }
            for (list, Stock { free, granted }) in (0..).zip(&class.stocks) {
                if *free != by_age.remove(&(index, list)).unwrap_or_default() {
                    return Err(format!("the class {:?} disagrees with the ages", class.key));
                }
                if free.len() + granted > self.max_blocks
                    && list != SPARE
                    && !self.crowded.contains(&(index, list))
                {
                    return Err(format!("the class {:?} is over its bound unseen", class.key));
                }
                idle += class.key.0 * free.len() as u64;
            }
        }
        if idle != self.idle || !by_age.is_empty() {
            return Err("the count of idle bytes is wrong".into());
        }
        Ok(())
    }
}
