//! The blocks of the address map: laid on one axis, and cut down to what a page can hold.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::history::{History, Life};

/// One column for each field, which is shorter in JSON than one object for each block.
#[derive(Debug, Default, Serialize)]
pub(super) struct Map {
    /// Events since the birth of the block before.
    born: Vec<u64>,
    /// Events that the block lives for.
    span: Vec<u64>,
    address: Vec<u64>,
    size: Vec<u64>,
    site: Vec<usize>,
    left_out: usize,
}

impl Map {
    /// Keeps the `most` blocks that cover the largest areas. `index` gives the page's number for a site.
    pub(super) fn new(
        history: &History<'_>,
        places: &[Option<(u64, u64)>],
        most: usize,
        mut index: impl FnMut(usize) -> usize,
    ) -> Self {
        let mut blocks = lay_out(&history.lives, places);
        let mut map = Self { left_out: blocks.len().saturating_sub(most), ..Self::default() };
        if map.left_out > 0 {
            blocks.select_nth_unstable_by_key(most, |(life, _)| Reverse(area(life)));
            blocks.truncate(most);
            blocks.sort_unstable_by_key(|(life, _)| life.born);
        }

        let mut areas = HashMap::new();
        for (life, _) in &blocks {
            *areas.entry(life.site).or_insert(0) += area(life);
        }
        let mut ranked: Vec<_> = areas.keys().copied().collect();
        ranked.sort_unstable_by_key(|&site| (Reverse(areas[&site]), site));
        let indices: HashMap<_, _> = ranked.into_iter().map(|site| (site, index(site))).collect();

        let mut previous = 0;
        for (life, address) in blocks {
            map.born.push(life.born - std::mem::replace(&mut previous, life.born));
            map.span.push(life.died - life.born);
            map.address.push(address);
            map.size.push(life.size);
            map.site.push(indices[&life.site]);
        }
        map
    }
}

fn area(life: &Life) -> u128 {
    u128::from(life.size) * u128::from(life.died - life.born)
}

/// Gives each block an address, with the used parts of the regions end to end.
fn lay_out<'a>(lives: &'a [Life], places: &[Option<(u64, u64)>]) -> Vec<(&'a Life, u64)> {
    let placed = || {
        let blocks = lives.iter().zip(places);
        blocks.filter_map(|(life, at)| at.map(|(region, offset)| (life, region as usize, offset)))
    };
    let mut extents = Vec::new();
    for (life, region, offset) in placed() {
        extents.resize(extents.len().max(region + 1), 0);
        extents[region] = (offset + life.size).max(extents[region]);
    }
    let next_base =
        |end: &mut u64, &extent| Some(std::mem::replace(end, end.saturating_add(extent)));
    let bases: Vec<u64> = extents.iter().scan(0, next_base).collect();
    placed().map(|(life, region, offset)| (life, bases[region].saturating_add(offset))).collect()
}
