//! Pieces that lie in a stitch, for requests that find enough idle pages, but not side by side.
//!
//! Every page keeps its home address, and the nodes there alone say which bytes are taken. A
//! stitched piece is an unlinked node that heads a chain of taken ones, its *parts*.
//!
//! A stitch may be unmapped only when no work can come through its addresses. So each list that
//! has used it holds an empty piece of it, which is withdrawn, fenced and forgotten like any other.

use std::cmp::Reverse;
use std::ops::Range;

use super::BestFit;
use super::claim::Cost;
use super::node::{END, NIL, Node, STITCHED, TAKEN};
use crate::piece::{Area, List, Piece, RegionIndex, Slot, Sources, Want};
use crate::placement::Placement;
use crate::placement::window::{Part, Window};

impl BestFit {
    /// Whether a stitch could do more for `want` than one idle page could.
    fn suits_a_stitch(&self, want: Want) -> bool {
        self.stitching && self.page.is_some_and(|page| want.size > page && want.align <= page)
    }

    /// Whether a new stitch could use idle handles of these lists.
    pub(super) fn could_stitch(&self, want: Want, lists: &[List]) -> bool {
        self.suits_a_stitch(want)
            && self.stitches.has_room(&self.handles)
            && self.idle_bytes(&|list| lists.contains(&list)) > 0
    }

    /// Tries the stitches on the hit's path. A miss repeats the search, so it is made only if no
    /// other list could lend, and a miss would cost a driver call anyway.
    #[inline(never)]
    pub(crate) fn hit_stitched(&mut self, size: u64, list: List) -> Option<Slot> {
        if (0..self.bins.len() as List).any(|other| other != list && self.count(other) > 0) {
            return None;
        }
        Some(self.take_stitched(Want { size, align: 1, list }, &[list])?.slot)
    }

    /// Takes a run of free bytes in a stitch that exists.
    pub(super) fn take_stitched(&mut self, want: Want, lists: &[List]) -> Option<Piece> {
        if self.stitches.is_empty() || !self.suits_a_stitch(want) {
            return None;
        }
        let mut holes = std::mem::take(&mut self.holes);
        holes.clear();
        for &list in lists {
            self.visit_free(list, self.page?, |slot| holes.push(self.piece(slot)));
        }
        let enough = holes.iter().map(|hole| hole.size).sum::<u64>() >= want.size;
        let found = enough.then(|| {
            holes.sort_unstable_by_key(|hole| (hole.region, hole.offset));
            self.stitches.find(&holes, want)
        });
        let piece = found
            .flatten()
            .map(|(stitch, offset)| self.take_run(&holes, stitch, offset, want.size));
        self.holes = holes;
        piece
    }

    /// Takes bytes of a stitch that all lie in `holes`, which are in address order.
    pub(super) fn take_run(
        &mut self,
        holes: &[Piece],
        stitch: RegionIndex,
        offset: u64,
        size: u64,
    ) -> Piece {
        let head = self.add_head(stitch, offset, size);
        let (mut last, mut from) = (head, offset);
        while let Some((region, home)) = self.stitches.home(stitch, from..offset + size) {
            let after =
                holes.partition_point(|hole| (hole.region, hole.offset) <= (region, home.start));
            // A part that went on into the next hole would use up the slot by which we know that.
            let hole = holes[after - 1];
            let home = home.start..home.end.min(hole.offset + hole.size);
            from += home.end - home.start;
            let part = self.isolate_in(hole.slot, home);
            self.append(&mut last, part);
        }
        self.piece(head)
    }

    fn add_head(&mut self, region: RegionIndex, offset: u64, size: u64) -> Slot {
        let head = self.nodes.add();
        self.nodes[head] = Node { region, offset, size, state: STITCHED, ..Node::default() };
        self.stitches.add_user(region);
        head
    }

    fn append(&mut self, last: &mut Slot, part: Slot) {
        (self.nodes[*last].older, self.nodes[part].older) = (part, NIL);
        *last = part;
    }

    pub(super) fn parts(&self, head: Slot) -> impl Iterator<Item = Slot> {
        let next = |&slot: &Slot| Some(self.nodes[slot].older).filter(|&part| part != NIL);
        std::iter::successors(next(&head), next)
    }

    /// Frees a stitched piece in `list`, and returns its size.
    #[cold]
    #[inline(never)]
    pub(super) fn put_stitched(&mut self, head: Slot, list: List) -> u64 {
        let Node { size, older: mut part, .. } = self.nodes[head];
        while part != NIL {
            let next = self.nodes[part].older;
            self.put(part, list);
            part = next;
        }
        self.remove_head(head, Some(list));
        size
    }

    /// Returns its stitch, if that is gone with it.
    pub(super) fn remove_head(&mut self, head: Slot, list: Option<List>) -> Option<RegionIndex> {
        let stitch = self.nodes[head].region;
        self.nodes[head].state = TAKEN;
        self.nodes.remove(head);
        self.clock += 1;
        self.stitches.remove_user(stitch, list, self.clock).then_some(stitch)
    }

    /// Cuts a stitched piece after `size` bytes. It keeps the front, and the rest is returned.
    pub(super) fn split_stitched(&mut self, head: Slot, size: u64) -> Slot {
        let whole = self.nodes[head];
        let rest = self.add_head(whole.region, whole.offset + size, whole.size - size);
        let (mut last, mut left) = (head, size);
        while left > 0 {
            last = self.nodes[last].older;
            if self.nodes[last].size > left {
                self.nodes[last].older = self.nodes.split(last, left, TAKEN);
            }
            left -= self.nodes[last].size;
        }
        self.nodes[rest].older = std::mem::replace(&mut self.nodes[last].older, NIL);
        self.nodes[head].size = size;
        rest
    }

    /// Sets aside idle handles, the near and the longest runs first, and addresses for the new ones
    /// that they leave lacking, if that costs less than `cost`.
    pub(super) fn claim_stitch(&mut self, want: Want, from: Sources, cost: Cost) -> Option<Window> {
        let page = self
            .page
            .filter(|_| self.suits_a_stitch(want) && self.stitches.has_room(&self.handles))?;
        let holes = from.all().map(|list| self.free_nodes(list, page)).concat();
        let holes: Vec<_> = holes.into_iter().map(|slot| self.piece(slot)).collect();
        let is_far = |run: &Piece| !from.near.contains(&self.nodes[run.slot].state);
        let mut runs: Vec<_> =
            holes.iter().map(|&hole| part_of(hole, self.idle_bytes_of(hole.slot))).collect();
        runs.retain(|run| run.size > 0);
        runs.sort_unstable_by_key(|run| (is_far(run), Reverse(run.size), run.region, run.offset));
        let bytes = |runs: &[Piece]| runs.iter().map(|run| run.size).sum::<u64>();
        let [first, last] =
            if bytes(&runs) < want.size { self.shared_ends(&holes, want.align) } else { [None; 2] };
        let mut runs: Vec<_> = first.into_iter().chain(runs).collect();
        let new =
            want.size.saturating_sub(bytes(&runs) + bytes(last.as_slice())).next_multiple_of(page);
        // Only what is needed leaves its list, so the last run may end inside a handle.
        let before_new = runs.len();
        runs.extend(last);
        let mut left =
            want.size.saturating_sub(new).max(if new > 0 { bytes(&runs[..before_new]) } else { 0 });
        runs.retain_mut(|run| {
            run.size = run.size.min(left);
            left -= run.size;
            run.size > 0
        });
        let far: u64 = runs.iter().filter(|run| is_far(run)).map(|run| run.size).sum();
        if (Cost { taken: new + far, new }) >= cost {
            return None;
        }

        let mut window = Window::new(want);
        if new > 0 {
            let gaps = self.gaps.iter().chain(&self.ends).map(|&gap| (gap, &self.nodes[gap]));
            let large = gaps.filter(|(_, node)| node.size >= new);
            let (gap, node) =
                large.min_by_key(|(_, n)| (n.state == END, n.size, n.region, n.offset))?;
            window = self.set_aside(gap, node.offset, Want { size: new, ..want });
        }
        let new = window.parts.pop();
        let lists: Vec<_> = runs.iter().map(|run| self.nodes[run.slot].state).collect();
        for (run, list) in runs.into_iter().zip(lists) {
            let slot = self.isolate_in(run.slot, run.offset..run.offset + run.size);
            window.parts.push(Part { piece: self.piece(slot), list: Some(list), backed: run.size });
        }
        let place = before_new.min(window.parts.len());
        window.parts.splice(place..place, new);
        let (first, last) = (window.parts.first()?.piece, window.parts.last()?.piece);
        let lead = first.offset - self.handles.across(first.region, first.offset).start;
        let end = last.offset + last.size;
        Some(Window {
            want,
            margins: Some([lead, self.handles.across(last.region, end).end - end]),
            ..window
        })
    }

    /// A stitched piece may start and end in handles that other blocks use too. These are the most
    /// free bytes at the back of such a handle, and at the front of one.
    fn shared_ends(&self, holes: &[Piece], align: u64) -> [Option<Piece>; 2] {
        let backs =
            holes.iter().filter(|hole| hole.offset.is_multiple_of(align)).filter_map(|&hole| {
                let end = self.handles.across(hole.region, hole.offset).end;
                (end <= hole.offset + hole.size).then(|| part_of(hole, hole.offset..end))
            });
        let fronts = holes.iter().filter_map(|&hole| {
            let start = self.handles.across(hole.region, hole.offset + hole.size).start;
            (start >= hole.offset).then(|| part_of(hole, start..hole.offset + hole.size))
        });
        let key = |piece: &Piece| (piece.size, piece.region, piece.offset);
        let first = backs.filter(|back| back.size > 0).max_by_key(key);
        // With one handle at both ends, a later piece could get the same bytes twice.
        let taken = first.map(|p| (p.region, self.handles.across(p.region, p.offset).start));
        [
            first,
            fronts.filter(|p| p.size > 0 && Some((p.region, p.offset)) != taken).max_by_key(key),
        ]
    }

    /// Turns a window whose pages are now mapped in `area` into its piece.
    pub(super) fn complete_stitch(&mut self, window: &Window, area: Area) -> Piece {
        self.note_area(area);
        self.stitches.add(area.index, window.mapped().into_iter(), &self.handles);
        let [lead, trail] = window.margins.unwrap_or_default();
        let head = self.add_head(area.index, lead, area.size - lead - trail);
        let mut last = head;
        window.parts.iter().for_each(|part| self.append(&mut last, part.piece.slot));
        self.shorten(head, window.want.size, window.want.list);
        self.piece(head)
    }

    /// Takes the empty pieces of these stitches out of the chosen lists.
    pub(super) fn withdraw_stitches(
        &mut self,
        stitches: Vec<RegionIndex>,
        from: &dyn Fn(List) -> bool,
    ) -> Vec<(Piece, List)> {
        let mut withdrawn = Vec::new();
        for stitch in stitches {
            for list in self.stitches.take_lists(stitch, from) {
                let head = self.add_head(stitch, 0, 0);
                withdrawn.push((self.piece(head), list));
            }
        }
        withdrawn
    }

    /// The bytes of `piece` at their home addresses, all under its slot.
    pub(crate) fn at_home(&self, piece: Piece) -> Vec<Piece> {
        if !self.stitches.contains(piece.region) {
            return vec![piece];
        }
        let (mut from, mut parts) = (piece.offset, Vec::new());
        while let Some((region, home)) =
            self.stitches.home(piece.region, from..piece.offset + piece.size)
        {
            parts.push(Piece { region, offset: home.start, size: home.end - home.start, ..piece });
            from += home.end - home.start;
        }
        parts
    }
}

fn part_of(hole: Piece, bytes: Range<u64>) -> Piece {
    Piece { offset: bytes.start, size: bytes.end - bytes.start, ..hole }
}
