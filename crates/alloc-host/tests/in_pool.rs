//! Collections in a pool.

use std::alloc::Layout;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;

use allocator_api2::alloc::Allocator;
use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;
use millpond_alloc_core::{
    Backend, Block, Error, ForeignBlock, NullDevice, Request, Result, Stats,
};
use millpond_alloc_host::InPool;
use millpond_alloc_pool::{Policy, Pool};

fn pool(policy: Policy) -> Result<Pool> {
    Pool::builder(millpond_backend_cpu::open()?).policy(policy).build()
}

#[test]
fn collections_grow_shrink_and_drop_their_elements_under_each_policy() -> Result<()> {
    for policy in [Policy::BestFit, Policy::Bucket, Policy::Pow2, Policy::Direct] {
        let (pool, element) = (pool(policy)?, Rc::new(()));
        let mut vector = Vec::new_in(InPool::new(&pool)?);
        let mut map = hashbrown::HashMap::new_in(vector.allocator().clone());
        for index in 0..5000 {
            vector.push((index, element.clone()));
            map.insert(index, index.to_string());
        }
        vector.truncate(100);
        vector.shrink_to_fit();
        assert!(vector.iter().map(|&(index, _)| index).eq(0..100));
        assert_eq!((map[&4321].as_str(), pool.stats().active), ("4321", 2));
        drop((vector, map));
        assert_eq!((pool.stats().live, Rc::strong_count(&element)), (0, 1));
    }
    Ok(())
}

#[test]
fn values_are_aligned_and_empty_ones_take_no_block() -> Result<()> {
    #[repr(align(4096))]
    struct Page<T>(T);
    let pool = pool(Policy::BestFit)?;
    let in_pool = InPool::new(&pool)?;
    let _before = Box::new_in(1u8, &in_pool);
    let (full, empty) = (Box::new_in(Page(1u8), &in_pool), Box::new_in(Page(()), &in_pool));
    assert_eq!(((&raw const *full).addr() % 4096, (&raw const *empty).addr() % 4096), (0, 0));
    assert_eq!(pool.stats().active, 2);
    Ok(())
}

#[test]
fn growing_can_raise_the_alignment_and_zero_reused_bytes()
-> Result<(), std::boxed::Box<dyn std::error::Error>> {
    let in_pool = InPool::new(pool(Policy::BestFit)?)?;
    let _before = Box::new_in(1u8, &in_pool);
    drop(Box::new_in([7u8; 20_000], &in_pool));
    let (old, new) = (Layout::from_size_align(10, 1)?, Layout::from_size_align(5000, 4096)?);
    let first = in_pool.allocate(old)?.cast::<u8>();
    // SAFETY: each block is used while it is live, within its layout.
    unsafe {
        first.write_bytes(1, 10);
        let grown = in_pool.grow_zeroed(first, old, new)?;
        assert_eq!(grown.addr().get() % 4096, 0);
        assert_eq!(grown.as_ref().split_at(10), (&[1; 10][..], &[0; 4990][..]));
        in_pool.deallocate(grown.cast(), new);
    }
    Ok(())
}

#[test]
fn a_pool_that_the_host_cannot_reach_is_refused() -> Result<()> {
    let pool = Pool::builder(NullDevice::builder().build()?).build()?;
    assert!(matches!(InPool::new(pool), Err(Error::Unsupported(_))));
    Ok(())
}

/// An adaptor whose `grow` panics.
#[derive(Debug)]
struct Careless(Pool);

// SAFETY: its blocks are the pool's.
unsafe impl millpond_alloc_core::Allocator for Careless {
    fn backend(&self) -> &Arc<dyn Backend> {
        self.0.backend()
    }

    fn allocate(&self, request: &Request) -> Result<Block> {
        self.0.allocate(request)
    }

    fn deallocate(&self, block: Block) -> Result<(), ForeignBlock> {
        self.0.deallocate(block)
    }

    fn stats(&self) -> Stats {
        self.0.stats()
    }

    fn grow(&self, _: &mut Block, _: u64) -> Result<()> {
        panic!("on purpose")
    }
}

#[test]
fn a_panic_while_growing_loses_no_block() -> Result<()> {
    let pool = pool(Policy::BestFit)?;
    let mut vector = Vec::with_capacity_in(8, InPool::new(Arc::new(Careless(pool.clone())))?);
    vector.push(7u8);
    assert!(catch_unwind(AssertUnwindSafe(|| vector.reserve(1000))).is_err());
    assert_eq!(vector, [7]);
    drop(vector);
    assert_eq!(pool.stats().active, 0);
    Ok(())
}
