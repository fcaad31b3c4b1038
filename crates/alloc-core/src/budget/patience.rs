//! When a cache gives up its idle memory to another that is growing, though there is room for both.

/// It does so at once the first time. If it is then needed again, it next waits twice as long as it
/// went unused. So two caches that take turns stop passing memory to and fro after one round.
#[derive(Debug, Default)]
pub struct Patience {
    /// These two count the other caches' misses.
    needed: u64,
    waited: u64,
    clock: u64,
    has_given: bool,
}

impl Patience {
    /// Hears of a miss, given a clock that moves whenever this cache is used.
    pub fn has_run_out(&mut self, clock: u64) -> bool {
        if std::mem::replace(&mut self.clock, clock) != clock {
            if std::mem::take(&mut self.has_given) {
                self.needed = self.waited.saturating_mul(2).saturating_add(2);
            }
            self.waited = 0;
        }
        self.waited += 1;
        self.waited > self.needed
    }

    /// Notes that the cache gave up some memory.
    pub fn note_gift(&mut self) {
        self.has_given = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_that_came_back_waits_twice_as_long_as_it_was_away() {
        let mut patience = Patience::default();
        assert!(patience.has_run_out(1));
        patience.note_gift();
        assert!((0..9).all(|_| patience.has_run_out(1)));
        assert!((2..100).all(|clock| !patience.has_run_out(clock)));
        assert_eq!((1..).find(|_| patience.has_run_out(100)), Some(23));
    }
}
