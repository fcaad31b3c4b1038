//! Storage through the facade.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;
use std::thread;

use millpond::{DType, Device, NullDevice, Policy, Pool, Result, Storage};

#[test]
fn a_first_program_needs_only_four_names() -> Result<()> {
    let pool = Pool::builder(Device::open("cpu")?).limit(20 << 30).build()?;
    let weights = Storage::from_slice(&pool, &[1.0f32, 2.0, 3.0, 4.0])?;
    let tail = weights.view(2..)?;
    let out = Storage::zeros(&pool, &[8, 512], DType::F16)?;
    assert_eq!(tail.to_vec::<f32>()?, [3.0, 4.0]);
    assert_eq!(pool.stats().live, 16 + out.size_bytes());
    Ok(())
}

const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// A device, a pool that has cached a block, and storage, in the given order.
fn handles(null: &Arc<NullDevice>, policy: Policy, order: [usize; 3]) -> Result<Vec<Box<dyn Any>>> {
    let device = Device::new(null);
    let pool = Pool::builder(&device).policy(policy).build()?;
    let storage = Storage::zeros(&pool, &[1000], DType::F32)?;
    drop(storage.deep_copy()?);
    assert_ne!(null.counts().reserved, 0);
    let mut all: [Option<Box<dyn Any>>; 3] =
        [Some(Box::new(device)), Some(Box::new(pool)), Some(Box::new(storage))];
    Ok(order.into_iter().filter_map(|index| all[index].take()).collect())
}

/// Runs `test` for each policy and order, and checks that nothing is left of what it made.
fn leaves_nothing(test: fn(&Arc<NullDevice>, Policy, [usize; 3]) -> Result<()>) -> Result<()> {
    for policy in Policy::all() {
        for order in ORDERS {
            let null = NullDevice::builder().manual_fences().build()?;
            test(&null, policy, order)?;
            let left = (null.counts().reserved, null.counts().regions, Arc::strong_count(&null));
            assert_eq!(left, (0, 0, 1), "{policy}, {order:?}");
        }
    }
    Ok(())
}

#[test]
fn device_pool_and_storage_drop_in_any_order() -> Result<()> {
    leaves_nothing(|null, policy, order| handles(null, policy, order).map(drop))
}

#[test]
fn device_pool_and_storage_drop_in_a_thread_local() -> Result<()> {
    thread_local! {
        static EARLY: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
        static LATE: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
    }
    leaves_nothing(|null, policy, order| {
        let null = Arc::clone(null);
        // One is first used before any thread-local of the pool's and one after, so that one of
        // them outlives those, whichever way the platform runs destructors.
        let body = move || {
            EARLY.set(Vec::new());
            EARLY.set(handles(&null, policy, order)?);
            handles(&null, policy, order).map(|handles| LATE.set(handles))
        };
        thread::spawn(body).join().expect("no panic")
    })
}
