//! The library that takes the place of `cuMemAllocAsync`, called as a program would call the driver.
#![cfg(target_os = "linux")]

use std::ptr;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUgraph, CUstream};
use cudarc::driver::{CudaContext, CudaStream, result};
use libloading::Library;
use millpond_cuda_test_driver::harness::{self, Session};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let file = harness::library().with_file_name("libmillpond_cuda_async.so");
    // SAFETY: it has no initialisers.
    unsafe { Library::new(file) }.expect("the library is built with the tests")
});

/// Calls the library with numbers and pointers, and gives its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each test passes what `cuda.h` asks for.
        unsafe {
            let function = LIBRARY.get::<extern "C" fn($(call!(@any $argument)),*) -> u32>(stringify!($name));
            function.expect("the library has it")($($argument),*)
        }
    }};
    (@any $argument:expr) => { _ };
}

fn start() -> Outcome<(Session, Arc<CudaContext>)> {
    let session = harness::start();
    session.controls().inspect(|driver| driver.allow_leaks());
    let context = CudaContext::new(0)?;
    assert_eq!(call!(cuMemPoolTrimTo(pool()?, 0usize)), 0);
    Ok((session, context))
}

fn pool() -> Outcome<sys::CUmemoryPool> {
    let mut pool = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, 0) }.result()?;
    Ok(pool)
}

/// Reserved and live bytes.
fn figures() -> Outcome<[usize; 2]> {
    let (pool, mut all) = (pool()?, [0usize; 2]);
    for (attribute, out) in [5u32, 7].into_iter().zip(&mut all) {
        assert_eq!(call!(cuMemPoolGetAttribute(pool, attribute, ptr::from_mut(out))), 0);
    }
    Ok(all)
}

fn filled(size: usize, byte: u8, stream: CUstream) -> Outcome<u64> {
    let mut address = 0u64;
    assert_eq!(call!(cuMemAllocAsync(&raw mut address, size, stream)), 0);
    // SAFETY: it has that many bytes.
    unsafe { result::memset_d8_async(address, byte, size, stream) }?;
    Ok(address)
}

fn first_byte(address: u64, stream: &CudaStream) -> Outcome<u8> {
    let mut byte = [0];
    // SAFETY: it is live, and the copy is waited for.
    unsafe { result::memcpy_dtoh_async(&mut byte, address, stream.cu_stream()) }?;
    Ok(stream.synchronize().map(|()| byte[0])?)
}

#[test]
fn blocks_come_from_the_pool_on_every_kind_of_stream() -> Outcome {
    let (session, context) = start()?;
    for stream in [context.default_stream(), context.per_thread_stream(), context.new_stream()?] {
        let raw = stream.cu_stream();
        let first = filled(4 * MIB, 1, raw)?;
        assert_eq!(call!(cuMemFreeAsync(first, raw)), 0);
        let second = filled(4 * MIB, 2, raw)?;
        assert_eq!((second, first_byte(second, &stream)?, figures()?), (first, 2, [4 * MIB; 2]));
        assert_eq!((call!(cuMemFree_v2(second)), call!(cuMemPoolTrimTo(pool()?, 0usize))), (0, 0));
        assert_eq!(figures()?, [0, 0]);
    }
    assert!(session.controls().is_none_or(|driver| driver.count("cuMemAllocAsync") == 0));
    assert_eq!(call!(cuMemAllocAsync(&mut 0u64 as *mut u64, 1usize << 44, 0usize)), 2);
    Ok(())
}

#[test]
fn a_block_freed_on_another_stream_is_not_reused_before_that_has_passed() -> Outcome {
    let (session, context) = start()?;
    let Some(driver) = session.controls_or_skip() else { return Ok(()) };
    let (own, other) = (context.new_stream()?, context.new_stream()?);
    driver.hold_stream(other.cu_stream());
    let first = filled(4 * MIB, 1, own.cu_stream())?;
    other.join(&own)?;
    // SAFETY: it has that many bytes.
    unsafe { result::memset_d8_async(first, 9, 4 * MIB, other.cu_stream()) }?;
    assert_eq!(call!(cuMemFreeAsync(first, other.cu_stream())), 0);
    let second = filled(4 * MIB, 2, own.cu_stream())?;
    own.synchronize().and(other.synchronize())?;
    assert_eq!(first_byte(second, &own)?, 2);
    assert_eq!(call!(cuMemFreeAsync(second, own.cu_stream())), 0);
    let (mut free, mut total) = (0usize, 0usize);
    assert_eq!(call!(cuMemGetInfo_v2(&raw mut free, &raw mut total)), 0);
    assert!(free >= result::mem_get_info()?.0 + 4 * MIB);
    Ok(())
}

#[test]
fn pointers_that_it_did_not_make_go_to_the_driver() -> Outcome {
    let (session, context) = start()?;
    let stream = context.per_thread_stream();
    // SAFETY: both are freed below.
    let (plain, ordered) =
        unsafe { (result::malloc_sync(MIB)?, result::malloc_async(stream.cu_stream(), MIB)?) };
    assert_eq!((call!(cuMemFree_v2(plain)), call!(cuMemFreeAsync_ptsz(ordered, 0usize))), (0, 0));
    stream.synchronize()?;
    assert!(session.controls().is_none_or(|driver| !driver.leaks().contains_key("allocations")));
    Ok(())
}

#[test]
fn a_graph_gets_the_drivers_memory_and_no_shortage_spoils_its_capture() -> Outcome {
    let (_session, context) = start()?;
    let (stream, other) = (context.new_stream()?, context.new_stream()?);
    let (raw, mut graph): (_, CUgraph) = (stream.cu_stream(), ptr::null_mut());
    let (output, idle) = (filled(MIB, 1, raw)?, filled(8 * MIB, 1, other.cu_stream())?);
    assert_eq!(call!(cuMemFreeAsync(idle, other.cu_stream())), 0);
    assert_eq!(call!(cuStreamBeginCapture_v2(raw, 2u32)), 0);
    let scratch = filled(MIB, 7, raw)?;
    // SAFETY: both have that many bytes.
    unsafe { result::memcpy_dtod_async(output, scratch, MIB, raw) }?;
    assert_eq!((call!(cuMemFreeAsync(scratch, raw)), call!(cuMemFreeAsync(output, raw))), (0, 1));
    // Like a shortage, this would wait for the whole context, for a stream that it may not touch.
    call!(cuMemPoolTrimTo(pool()?, 0usize));
    assert_eq!((call!(cuStreamEndCapture(raw, &raw mut graph)), figures()?[1]), (0, MIB));
    // SAFETY: the graph is whole, and its memory is live.
    unsafe {
        let mut executable = ptr::null_mut();
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
        result::graph::launch(executable, raw)?;
    }
    assert_eq!((first_byte(output, &stream)?, call!(cuMemFreeAsync(output, raw))), (7, 0));
    Ok(())
}

#[test]
fn idle_memory_gives_way_to_a_plain_allocation() -> Outcome {
    let (_session, context) = start()?;
    let (stream, mut address) = (context.new_stream()?, 0u64);
    let size = result::mem_get_info()?.0 / 3 * 2;
    assert_eq!(call!(cuMemAllocAsync(&raw mut address, size, stream.cu_stream())), 0);
    assert_eq!(call!(cuMemFreeAsync(address, stream.cu_stream())), 0);
    assert_eq!(call!(cuMemAlloc_v2(&raw mut address, size)), 0);
    assert_eq!((call!(cuMemFree_v2(address)), figures()?), (0, [0, 0]));
    Ok(())
}
