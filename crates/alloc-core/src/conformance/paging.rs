//! Checks of a back end's virtual memory.

use super::backend::Check;
use super::memory::{OwnedRegion, aligned, needs_bytes, pattern};
use super::report::{Checked, skip};
use crate::{Backend, Paging, Stream};

pub(super) const CHECKS: &[Check] = &[
    ("commit and decommit", commit_and_decommit),
    ("moving pages", moving),
    ("fresh pages are zero", fresh_is_zero),
];

/// A range of eight pages, and the size of one.
fn range(backend: &dyn Backend) -> Checked<(&dyn Paging, OwnedRegion<'_>, u64)> {
    let Some(paging) = backend.paging() else { return skip("the device has no paging") };
    let page = paging.page_size();
    ensure!(page.is_power_of_two() && page >= backend.facts().alignment, "a page is {page} bytes");
    let range = OwnedRegion::new(backend, paging.reserve(8 * page)?);
    ensure!(range.size() == 8 * page, "asked for 8 pages, and got {:?}", *range);
    aligned(range.at(0), page)?;
    Ok((paging, range, page))
}

fn commit_and_decommit(backend: &dyn Backend) -> Checked {
    let (paging, range, page) = range(backend)?;
    let bytes = pattern(1, 4 * page);
    let (head, tail) = (&bytes[..page as usize], &bytes[3 * page as usize..]);
    // SAFETY: pages 1 to 4 are touched only while committed, and reads leave no work queued.
    unsafe {
        paging.commit(range.at(page), 2 * page)?;
        paging.commit(range.at(3 * page), 2 * page)?;
        range.write(page, &bytes)?;
        range.holds(page, &bytes, "across two commits")?;
        paging.decommit(range.at(2 * page), 2 * page)?;
        paging.commit(range.at(2 * page), page)?;
        range.write(2 * page, tail)?;
        range.holds(2 * page, tail, "a page committed again")?;
        range.holds(page, head, "the page before a decommit")?;
        range.holds(4 * page, tail, "the page after a decommit")
    }
}

fn moving(backend: &dyn Backend) -> Checked {
    let ((paging, one, page), (_, two, _)) = (range(backend)?, range(backend)?);
    let (kept, moved, fresh) = (pattern(1, page), pattern(2, 3 * page), pattern(3, 3 * page));
    // SAFETY: pages are touched only while committed, and move only while no work is queued.
    unsafe {
        paging.commit(one.at(0), 4 * page)?;
        one.write(0, &fresh)?;
        one.write(3 * page, &kept)?;
        backend.synchronize(Stream::DEFAULT)?;
        // The last move's source is made of three separate pieces.
        paging.move_pages(one.at(0), one.at(7 * page), page)?;
        paging.move_pages(one.at(2 * page), one.at(5 * page), page)?;
        paging.commit(one.at(6 * page), page)?;
        paging.move_pages(one.at(5 * page), two.at(page), 3 * page)?;
        paging.commit(one.at(5 * page), 3 * page)?;
        two.write(page, &moved)?;
        one.write(5 * page, &fresh)?;
        one.holds(5 * page, &fresh, "pages committed where others left")?;
        one.holds(3 * page, &kept, "a page beside those that moved")?;
        drop(one);
        two.holds(page, &moved, "moved pages, after their first range was released")?;
        Ok(paging.decommit(two.at(page), 3 * page)?)
    }
}

fn fresh_is_zero(backend: &dyn Backend) -> Checked {
    let (paging, range, page) = range(backend)?;
    needs_bytes(backend)?;
    if !backend.facts().fresh_is_zero {
        return skip("the device does not promise zeros");
    }
    let zeros = vec![0; 2 * page as usize];
    // SAFETY: as in `moving`, and the facts say that new pages are initialised.
    unsafe {
        paging.commit(range.at(0), 2 * page)?;
        range.holds(0, &zeros, "new pages")?;
        range.write(0, &pattern(1, 2 * page))?;
        backend.synchronize(Stream::DEFAULT)?;
        paging.decommit(range.at(0), page)?;
        paging.move_pages(range.at(page), range.at(4 * page), page)?;
        paging.commit(range.at(0), 2 * page)?;
        range.holds(0, &zeros, "pages committed after a decommit and a move")
    }
}
