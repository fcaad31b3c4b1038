//! A pool's settings, and their defaults.

use std::sync::Arc;

use millpond_alloc_core::internal::{Account, sharing};
use millpond_alloc_core::{
    Backend, Budget, Direct, Error, Handler, OutOfMemory, Owner, PagingMode, Result,
};
#[cfg(feature = "plan")]
use millpond_alloc_plan::Plan;

use crate::engine::Engine;
use crate::fork::Generation;
use crate::front::Front;
use crate::placement::{BestFit, Classifier, Rounding, SizeClasses};
#[cfg(feature = "plan")]
use crate::planner::Planner;
use crate::settings::Settings;
use crate::thread_cache::ThreadCaches;
use crate::{Policy, Pool};

/// Sets up a [`Pool`]. Nothing is reserved until the first allocation.
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder {
    backend: Arc<dyn Backend>,
    policy: Option<Policy>,
    limit: Option<u64>,
    max_cached: Option<u64>,
    handler: Option<Handler>,
    budget: Option<Budget>,
    leads: bool,
    is_shareable: bool,
    tag: Option<String>,
    paging: Option<PagingMode>,
    granularity: Option<u64>,
    steps: Option<u32>,
    max_blocks: Option<usize>,
    evict_at_limit: Option<bool>,
    #[cfg(feature = "plan")]
    plan: Option<Plan>,
}

impl PoolBuilder {
    pub(crate) fn new(backend: Arc<dyn Backend>) -> Self {
        Self {
            backend,
            policy: None,
            limit: None,
            max_cached: None,
            handler: None,
            budget: None,
            leads: false,
            is_shareable: false,
            tag: None,
            paging: None,
            granularity: None,
            steps: None,
            max_blocks: None,
            evict_at_limit: None,
            #[cfg(feature = "plan")]
            plan: None,
        }
    }

    /// Chooses how memory is reused.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Bounds the bytes taken from the device.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Puts the pool in a budget, whose limit then holds beside its own.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// Makes the pool's limit that of its budget, as a device's default pool's is.
    #[doc(hidden)]
    pub fn leading(mut self) -> Self {
        self.leads = true;
        self
    }

    /// Chooses [`Policy::Direct`], with pages of its own for each block, which another process can be
    /// given without reaching any other block. On the CPU, only such blocks can be shared.
    pub fn shareable(mut self) -> Self {
        self.is_shareable = true;
        self.policy(Policy::Direct)
    }

    /// Names the pool in stats and errors.
    pub fn tag(mut self, name: impl Into<String>) -> Self {
        self.tag = Some(name.into());
        self
    }

    /// Bounds the bytes kept in whole idle regions or pages; the oldest go first. The default is
    /// 256 MiB for [`Policy::Bucket`], 1 GiB for [`Policy::Pow2`], and otherwise no bound.
    pub fn max_cached(mut self, bytes: u64) -> Self {
        self.max_cached = Some(bytes);
        self
    }

    /// Calls `handler` when the pool, or another of its budget, has tried everything else. For as
    /// long as it returns `true`, the request is tried again.
    ///
    /// It runs on the thread that asked, under no lock, and may use the pool. A panic in it counts
    /// as `false`. A handler that owns a clone of its pool keeps that pool alive for ever.
    pub fn on_out_of_memory(
        mut self,
        handler: impl Fn(&OutOfMemory) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.handler = Some(Handler::new(handler));
        self
    }

    /// For best fit and the planned pool: how they use virtual memory. The default is the first
    /// mode that the device allows, and one that it does not allow gives way to the next.
    pub fn paging(mut self, mode: PagingMode) -> Self {
        self.paging = Some(mode);
        self
    }

    /// For [`Policy::Bucket`]: what sizes are rounded up to a multiple of. The default is 64.
    pub fn granularity(mut self, bytes: u64) -> Self {
        self.granularity = Some(bytes);
        self
    }

    /// For [`Policy::Pow2`]: how many [classes](crate::SizeClass::pow2_steps) lead from each power
    /// to the next. The default is 1, or 8 on a device whose default policy this is.
    pub fn steps(mut self, steps: u32) -> Self {
        self.steps = Some(steps);
        self
    }

    /// For both size-class policies: how many blocks of one class a stream may cache. The default
    /// is 64 for [`Policy::Bucket`], and no bound for [`Policy::Pow2`].
    pub fn max_blocks_per_class(mut self, blocks: usize) -> Self {
        self.max_blocks = Some(blocks);
        self
    }

    /// For both size-class policies: whether a request that would pass the limit evicts cached
    /// blocks, as it does by default, or fails and leaves the cache alone.
    pub fn evict_at_limit(mut self, evict: bool) -> Self {
        self.evict_at_limit = Some(evict);
        self
    }

    /// Chooses [`Policy::Planned`], starting from a plan that was made ahead. Its memory is taken
    /// at the first request, whose stream it then serves.
    #[cfg(feature = "plan")]
    pub fn plan(mut self, plan: Plan) -> Self {
        self.plan = Some(plan);
        self.policy(Policy::Planned)
    }

    /// Makes the pool. A setting that its policy has no use for is an error.
    pub fn build(self) -> Result<Pool> {
        let mut facts = self.backend.facts().clone();
        // With sizes this far below 2^64, sums of a few cannot overflow.
        facts.max_region = facts.max_region.min(1 << 60) / facts.alignment * facts.alignment;
        let policy = self.policy.unwrap_or_else(|| Policy::default_for(&facts));
        self.check_settings(policy)?;
        self.is_shareable.then(|| sharing(&*self.backend)).transpose()?;
        #[cfg(feature = "plan")]
        self.check_plan(&facts)?;
        let paging = match policy.has_paging() {
            true => self.paging.unwrap_or(PagingMode::Stitch).on(&*self.backend),
            false => PagingMode::Off,
        };
        let page =
            self.backend.paging().filter(|_| paging != PagingMode::Off).map(|p| p.page_size());
        let fit = BestFit::new(&facts, page).with_stitching(paging == PagingMode::Stitch);
        let settings = Settings {
            backend: self.backend,
            generation: Generation::of(&facts),
            facts,
            owner: Owner::unique(),
            account: Account::new(self.tag, self.budget, self.leads),
            paging,
            evict_at_limit: self.evict_at_limit.unwrap_or(true),
        };
        let (pool, default_cache) = match policy {
            Policy::Direct => {
                let Settings { backend, account, .. } = settings;
                (
                    Pool::from_allocator(Direct::with_account(backend, account, self.is_shareable)),
                    None,
                )
            }
            Policy::Bucket => {
                let rounding = Rounding::bucket(self.granularity.unwrap_or(64))?;
                (size_classes(settings, rounding, self.max_blocks.unwrap_or(64)), Some(256 << 20))
            }
            Policy::Pow2 => {
                let steps = self.steps.unwrap_or(if settings.facts.shares_regions { 1 } else { 8 });
                let max_blocks = self.max_blocks.unwrap_or(usize::MAX);
                (size_classes(settings, Rounding::pow2(steps)?, max_blocks), Some(1 << 30))
            }
            Policy::BestFit => (pool_of(Engine::new(settings, fit, ())), None),
            #[cfg(feature = "plan")]
            Policy::Planned => {
                let engine = Engine::planned(settings, Planner::new(fit, self.plan));
                (pool_of(engine), None)
            }
        };
        pool.set_handler(self.handler)?;
        pool.set_limit(self.limit)?;
        pool.set_max_cached(self.max_cached.or(default_cache))?;
        Ok(pool)
    }

    #[cfg(feature = "plan")]
    fn check_plan(&self, facts: &millpond_alloc_core::Facts) -> Result<()> {
        let Some(plan) = &self.plan else { return Ok(()) };
        if plan.alignment() < facts.alignment {
            return Err(Error::Invalid(format!(
                "the plan is aligned to {} bytes and {} needs {}; make it again for that device",
                plan.alignment(),
                facts.name,
                facts.alignment
            )));
        }
        plan.regions().iter().try_for_each(|&size| facts.padded(size).map(drop))
    }

    fn check_settings(&self, policy: Policy) -> Result<()> {
        let has_classes = matches!(policy, Policy::Bucket | Policy::Pow2);
        let settings = [
            ("shareable", self.is_shareable, policy == Policy::Direct),
            ("paging", self.paging.is_some(), policy.has_paging()),
            ("granularity", self.granularity.is_some(), policy == Policy::Bucket),
            ("steps", self.steps.is_some(), policy == Policy::Pow2),
            ("max_blocks_per_class", self.max_blocks.is_some(), has_classes),
            ("evict_at_limit", self.evict_at_limit.is_some(), has_classes),
            #[cfg(feature = "plan")]
            ("plan", self.plan.is_some(), policy == Policy::Planned),
        ];
        match settings.into_iter().find(|&(_, set, applies)| set && !applies) {
            Some((name, ..)) => {
                Err(Error::Invalid(format!("the {policy} pool has no setting `{name}`")))
            }
            None => Ok(()),
        }
    }
}

fn size_classes(settings: Settings, rounding: Rounding, max_blocks: usize) -> Pool {
    let classifier = Classifier::new(&settings.facts, rounding);
    let caches = ThreadCaches::new(settings.owner, classifier.clone());
    let classes = SizeClasses::new(classifier, max_blocks);
    pool_of(Engine::new(settings, classes, caches))
}

fn pool_of(engine: Engine<impl Front>) -> Pool {
    Pool::from_allocator(Account::enrol(Arc::new(engine)))
}
