//! The pages under growable blocks: who uses each, where it is mapped, and which are idle.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Index;

use super::stamps::Stamp;
use crate::piece::RegionIndex;

pub(crate) type PageId = u32;

/// A range, and a page's position in it.
pub(crate) type Place = (RegionIndex, usize);

#[derive(Debug, Default)]
pub(super) struct Page {
    /// Live blocks that reach it. Only forks make that more than one.
    pub(super) users: u32,
    /// Deferred frees that it is in.
    pub(super) waits: u32,
    /// Open ranges that map it. Their blocks may grow into it with no driver call.
    pub(super) claims: u32,
    pub(super) stamp: Option<Stamp>,
    pub(super) idle_since: u64,
    /// It is gone once it has none.
    pub(super) places: Vec<Place>,
}

/// Idle pages go in this order: those that no block is about to reach, the oldest, the last of a range.
type Order = (bool, u64, Reverse<usize>, PageId);

impl Page {
    pub(super) fn is_needed(&self) -> bool {
        self.users + self.waits > 0
    }

    fn order(&self, id: PageId) -> Option<Order> {
        let &(_, position) = self.places.first().filter(|_| !self.is_needed())?;
        Some((self.claims > 0, self.idle_since, Reverse(position), id))
    }
}

#[derive(Debug, Default)]
pub(super) struct Pages {
    all: Vec<Page>,
    unused: Vec<PageId>,
    idle: BTreeSet<Order>,
    len: u64,
    used: u64,
}

impl Pages {
    pub(super) fn add(&mut self, place: Place) -> PageId {
        let id = self.unused.pop().unwrap_or_else(|| {
            self.all.push(Page::default());
            self.all.len() as PageId - 1
        });
        self.change(id, |page| *page = Page { places: vec![place], ..Page::default() });
        id
    }

    /// The one way to change a page, which keeps the counts and the order true.
    pub(super) fn change(&mut self, id: PageId, change: impl FnOnce(&mut Page)) {
        let page = &mut self.all[id as usize];
        page.order(id).inspect(|order| _ = self.idle.remove(order));
        self.used -= u64::from(page.users > 0);
        self.len -= u64::from(!page.places.is_empty());
        change(page);
        self.used += u64::from(page.users > 0);
        self.len += u64::from(!page.places.is_empty());
        self.idle.extend(page.order(id));
        // A shrink may be taken back after the free that followed it, and so after its pages went.
        if page.places.is_empty() && page.waits == 0 {
            self.unused.push(id);
        }
    }

    pub(super) fn idle(&self) -> impl ExactSizeIterator<Item = PageId> {
        self.idle.iter().map(|&(.., id)| id)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// How many live blocks reach.
    pub(super) fn used(&self) -> u64 {
        self.used
    }
}

impl Index<PageId> for Pages {
    type Output = Page;

    fn index(&self, id: PageId) -> &Page {
        &self.all[id as usize]
    }
}
