//! What each lane of free memory means.

use millpond_alloc_core::{Reuse, Stream};

use crate::placement::Lane;

/// Where the default stream's blocks go, and every stream's where streams need no separating.
pub(super) const MAIN: Lane = 0;

/// Memory that no queued work can touch and no stream has claimed.
pub(super) const SPARE: Lane = 1;

/// Whose blocks a lane takes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Home {
    /// The stream whose queued work may still touch the lane's memory, if any may.
    pub(super) stream: Option<Stream>,
    pub(super) long_lived: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Home(Home),
    Spare,
    Capture,
    Unused,
}

#[derive(Debug)]
pub(super) struct Lanes {
    roles: Vec<Role>,
    per_stream: bool,
}

impl Lanes {
    pub(super) fn new(reuse: Reuse) -> Self {
        let mut lanes = Self { roles: Vec::new(), per_stream: reuse == Reuse::SameStream };
        lanes.roles = vec![Role::Home(lanes.home(Stream::DEFAULT, false)), Role::Spare];
        lanes
    }

    pub(super) fn home(&self, stream: Stream, long_lived: bool) -> Home {
        Home { stream: self.per_stream.then_some(stream), long_lived }
    }

    /// The lane for blocks of `stream`, opened if need be.
    #[inline]
    pub(super) fn of(&mut self, stream: Stream, long_lived: bool) -> Lane {
        if stream == Stream::DEFAULT && !long_lived {
            MAIN
        } else {
            self.of_home(self.home(stream, long_lived))
        }
    }

    pub(super) fn of_home(&mut self, home: Home) -> Lane {
        self.find(Role::Home(home)).unwrap_or_else(|| self.open(Role::Home(home)))
    }

    pub(super) fn open_for_capture(&mut self) -> Lane {
        self.open(Role::Capture)
    }

    /// Frees the number of a lane that is empty.
    pub(super) fn close(&mut self, lane: Lane) {
        self.roles[lane as usize] = Role::Unused;
    }

    fn find(&self, role: Role) -> Option<Lane> {
        self.roles.iter().position(|&other| other == role).map(|lane| lane as Lane)
    }

    fn open(&mut self, role: Role) -> Lane {
        let lane = self.find(Role::Unused).unwrap_or_else(|| {
            self.roles.push(Role::Unused);
            self.roles.len() as Lane - 1
        });
        self.roles[lane as usize] = role;
        lane
    }

    /// The lanes whose memory counts as cached: all but those of captures.
    pub(super) fn cached(&self) -> impl Iterator<Item = Lane> {
        (0..self.roles.len() as Lane).filter(|&lane| self.is_cached(lane))
    }

    pub(super) fn is_cached(&self, lane: Lane) -> bool {
        matches!(self.roles.get(lane as usize), Some(Role::Home(_) | Role::Spare))
    }

    /// The stream whose queued work may still touch the memory of a cached lane.
    pub(super) fn stream(&self, lane: Lane) -> Option<Stream> {
        match self.roles.get(lane as usize) {
            Some(Role::Home(home)) => home.stream,
            _ => None,
        }
    }
}
