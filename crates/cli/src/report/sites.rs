//! The stacks that a page can open, with each frame spelled once.

use std::collections::HashMap;

use serde::Serialize;

use super::clip;
use super::history::Site;

#[derive(Debug, Default, Serialize)]
pub(super) struct Sites<'a> {
    frames: Vec<String>,
    /// The label, and then the stack, as indexes of frames.
    stacks: Vec<Vec<usize>>,
    #[serde(skip)]
    frame_indices: HashMap<&'a str, usize>,
    #[serde(skip)]
    indices: HashMap<Site<'a>, usize>,
    /// About how many more bytes of JSON it may take.
    #[serde(skip)]
    room: usize,
}

impl<'a> Sites<'a> {
    pub(super) fn new(room: usize) -> Self {
        let mut sites = Self { room: usize::MAX, ..Self::default() };
        sites.index(Site { label: "(other stacks, left out of this page)", stack: "" });
        Self { room, ..sites }
    }

    /// Ask for those that matter most first: once it is full, new ones get 0.
    pub(super) fn index(&mut self, site: Site<'a>) -> usize {
        if let Some(known) = self.indices.get(&site).copied().or((self.room == 0).then_some(0)) {
            return known;
        }
        let mut stack = Vec::new();
        for text in [site.label].into_iter().chain(site.stack.lines()) {
            if self.room == 0 {
                return 0;
            }
            let index = *self.frame_indices.entry(text).or_insert_with(|| {
                let text = clip(text);
                self.room =
                    self.room.saturating_sub(super::html::json(&text).map_or(0, |json| json.len()));
                self.frames.push(text);
                self.frames.len() - 1
            });
            // An index, and the site's share of the rows that refer to it.
            self.room = self.room.saturating_sub(if stack.is_empty() { 64 } else { 7 });
            stack.push(index);
        }
        self.indices.insert(site, self.stacks.len());
        self.stacks.push(stack);
        self.stacks.len() - 1
    }

    pub(super) fn len(&self) -> usize {
        self.stacks.len()
    }
}
