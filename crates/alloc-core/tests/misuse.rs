//! Safe code at its most careless: callbacks that panic or call back, and the wrong device.
#![cfg(test)]

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use millpond_alloc_core::null::{Call, NullBuilder};
use millpond_alloc_core::{
    AllocGuard, Allocator, Backend, Block, Debugging, Direct, Error, ForeignBlock, NullDevice,
    Request, Result, Stats, Stream, Tracking,
};

const KIB: Request = Request::new(1024);

/// User code that runs once, the next time that it is reached.
#[derive(Clone, Default)]
struct Trap(Arc<Mutex<Option<Action>>>);
type Action = Box<dyn FnOnce() + Send>;

impl Trap {
    fn set(&self, action: impl FnOnce() + Send + 'static) {
        *self.0.lock().unwrap() = Some(Box::new(action));
    }

    fn spring(&self) {
        let action = self.0.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }

    fn is_sprung(&self) -> bool {
        self.0.lock().unwrap().is_none()
    }

    fn on(&self, calls: fn(Call) -> bool) -> NullBuilder {
        let trap = self.clone();
        NullDevice::builder().on_call(move |call| {
            if calls(call) {
                trap.spring();
            }
            Ok(())
        })
    }
}

impl std::fmt::Debug for Trap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Trap")
    }
}

/// Fails, instead of hanging, if `test` never ends.
fn ends(test: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(test()));
    outcome.recv_timeout(Duration::from_secs(20)).expect("the test neither hangs nor panics")
}

fn panics<R>(call: impl FnOnce() -> R) -> bool {
    catch_unwind(AssertUnwindSafe(call)).is_err()
}

#[test]
fn another_devices_finished_streams_erase_no_mark() -> Result<()> {
    let (device, stranger) = (NullDevice::builder().build()?, NullDevice::builder().build()?);
    let block = AllocGuard::new(Direct::new(&device), &KIB)?;
    let busy = device.create_stream()?;
    block.allocator().mark_used(&block, busy)?;
    for stream in (1..40).map(Stream::new) {
        stranger.close_stream(stream);
        block.note_stream(stream, &*stranger);
    }
    assert!(block.other_streams().contains(&busy));
    Ok(())
}

#[test]
fn a_blocks_own_finished_streams_are_forgotten() -> Result<()> {
    let device = NullDevice::builder().build()?;
    let block = AllocGuard::new(Direct::new(&device), &KIB)?;
    for _ in 0..100 {
        let stream = device.create_stream()?;
        block.allocator().mark_used(&block, stream)?;
        device.close_stream(stream);
    }
    assert!(block.other_streams().len() <= 8);
    Ok(())
}

#[test]
fn a_boundless_null_device_fills_up_before_the_stats_overflow() -> Result<()> {
    let device = NullDevice::builder().capacity(u64::MAX).max_region(u64::MAX).build()?;
    let direct = Direct::new(device);
    assert!(matches!(direct.allocate(&Request::new(1 << 63)), Err(Error::TooLarge { .. })));
    let _first = AllocGuard::new(&direct, &Request::new(1 << 62))?;
    assert!(matches!(direct.allocate(&Request::new(1 << 62)), Err(Error::OutOfMemory(_))));
    assert_eq!(direct.stats().live, 1 << 62);
    Ok(())
}

#[test]
fn a_panic_while_acquiring_uses_up_none_of_the_limit() -> Result<()> {
    let trap = Trap::default();
    let direct = Direct::new(trap.on(|call| matches!(call, Call::Acquire(_))).build()?);
    direct.set_limit(Some(1024))?;
    trap.set(|| panic!("on purpose"));
    assert!(panics(|| direct.allocate(&KIB)));
    AllocGuard::new(&direct, &KIB).map(drop)
}

#[test]
fn a_panic_while_freeing_loses_no_region() -> Result<()> {
    ends(|| {
        let trap = Trap::default();
        let device = trap.on(|call| matches!(call, Call::Record(_))).capacity(1024).build()?;
        let direct = Direct::new(&device);
        let block = direct.allocate(&KIB)?;
        trap.set(|| panic!("on purpose"));
        assert!(panics(|| direct.deallocate(block)));
        drop(AllocGuard::new(&direct, &KIB)?);
        assert_eq!((direct.stats().reserved, device.counts().reserved), (0, 0));
        Ok(())
    })
}

#[test]
fn a_request_from_inside_a_free_does_not_wait_for_that_free() -> Result<()> {
    ends(|| {
        let trap = Trap::default();
        let device = trap.on(|call| matches!(call, Call::Record(_))).capacity(1024).build()?;
        let direct = Direct::new(device);
        let (block, again) = (direct.allocate(&KIB)?, direct.clone());
        trap.set(move || assert!(matches!(again.allocate(&KIB), Err(Error::OutOfMemory(_)))));
        direct.deallocate(block)?;
        assert!(trap.is_sprung());
        Ok(())
    })
}

#[test]
fn a_request_waits_for_the_region_that_another_thread_is_freeing() -> Result<()> {
    ends(|| {
        let trap = Trap::default();
        let device = trap.on(|call| matches!(call, Call::Record(_))).capacity(1024).build()?;
        let direct = Direct::new(&device);
        let block = direct.allocate(&KIB)?;
        let ((sender, asker), again) = (mpsc::channel(), direct.clone());
        trap.set(move || {
            let calls = device.counts().calls;
            sender.send(thread::spawn(move || AllocGuard::new(again, &KIB).map(drop))).unwrap();
            // Until the device has refused the other thread.
            while device.counts().calls == calls {
                thread::yield_now();
            }
        });
        direct.deallocate(block)?;
        asker.recv().unwrap().join().unwrap()
    })
}

#[test]
fn a_request_takes_the_region_that_another_thread_has_put_back() -> Result<()> {
    ends(|| {
        let (polled, refused, fenced) = (Trap::default(), Trap::default(), Trap::default());
        let traps = (polled.clone(), refused.clone(), fenced.clone());
        let device = NullDevice::builder().manual_fences().capacity(2048).on_call(move |call| {
            match call {
                Call::Poll(_) => traps.0.spring(),
                Call::Acquire(_) => traps.1.spring(),
                Call::Record(Stream::DEFAULT) => {
                    traps.2.spring();
                    return Err(Error::Recording(Stream::DEFAULT));
                }
                _ => {}
            }
            Ok(())
        });
        let direct = Direct::new(device.build()?);
        let on_stream = KIB.stream(direct.backend().create_stream()?);
        let (stuck, busy) = (direct.allocate(&KIB)?, direct.allocate(&on_stream)?);
        direct.freeze()?;
        direct.deallocate(busy)?;

        // The other thread looks at the busy region, and will put it back rather than wait.
        let ((arrive, arrived), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
        polled.set(move || {
            arrive.send(()).unwrap();
            resumed.recv().unwrap()
        });
        let again = direct.clone();
        let other = thread::spawn(move || again.unfreeze());
        arrived.recv().unwrap();
        direct.deallocate(stuck)?;
        // It does so while we, having been refused, look at the stuck one.
        let let_it_finish = move || {
            resume.send(()).unwrap();
            other.join().unwrap();
        };
        refused.set(move || fenced.set(let_it_finish));
        AllocGuard::new(&direct, &on_stream).map(drop)
    })
}

/// An adaptor with user code in `mark_used` and `grow`.
#[derive(Debug)]
struct Trapped(Arc<Direct>, Trap);

// SAFETY: its blocks are those of `Direct`.
unsafe impl Allocator for Trapped {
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

    fn mark_used(&self, block: &Block, stream: Stream) -> Result<()> {
        self.1.spring();
        self.0.mark_used(block, stream)
    }

    fn grow(&self, block: &mut Block, size: u64) -> Result<()> {
        self.1.spring();
        self.0.grow(block, size)
    }
}

/// The trap lies in the upstream, and in the device's fences.
fn trapped_debugging() -> Result<(Arc<Debugging>, Trap)> {
    let trap = Trap::default();
    let direct = Direct::new(trap.on(|call| matches!(call, Call::Record(_))).build()?);
    Ok((Debugging::new(Arc::new(Trapped(direct, trap.clone()))), trap))
}

#[test]
fn debugging_may_be_called_from_its_upstream() -> Result<()> {
    ends(|| {
        let (debugging, trap) = trapped_debugging()?;
        let (block, again) = (AllocGuard::new(&debugging, &KIB)?, debugging.clone());
        trap.set(move || assert_eq!(again.stats().live, 1024));
        debugging.mark_used(&block, Stream::DEFAULT)?;
        assert!(trap.is_sprung());
        Ok(())
    })
}

#[test]
fn a_block_may_be_freed_while_debugging_checks_it() -> Result<()> {
    ends(|| {
        let (debugging, trap) = trapped_debugging()?;
        let mut block = AllocGuard::new(&debugging, &KIB)?;
        trap.set(move || assert!(matches!(block.grow(2048), Err(Error::Busy { .. }))));
        debugging.verify()?;
        assert!(trap.is_sprung());
        assert_eq!((debugging.stats().live, debugging.stats().reserved), (0, 0));
        Ok(())
    })
}

#[test]
fn a_panic_while_growing_leaves_debugging_its_block() -> Result<()> {
    let (debugging, trap) = trapped_debugging()?;
    let mut block = debugging.allocate(&KIB)?;
    trap.set(|| panic!("on purpose"));
    assert!(panics(|| debugging.grow(&mut block, 2048)));
    debugging.deallocate(block)?;
    assert_eq!(debugging.stats().reserved, 0);
    Ok(())
}

#[test]
fn a_leak_handlers_panic_is_contained_even_if_dropping_it_panics() -> Result<()> {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    let direct = Direct::new(NullDevice::builder().build()?);
    let tracked = Tracking::builder(direct).on_leaks(|_| panic_any(Bomb)).build();
    drop(tracked.allocate(&KIB)?);
    assert!(!panics(|| drop(tracked)));
    Ok(())
}
