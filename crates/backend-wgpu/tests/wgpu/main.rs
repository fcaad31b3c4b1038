//! The wgpu back end on a real driver, under validation.

mod bindings;
mod failures;
mod harness;
mod kernel;
mod order;
mod transfers;

use crate::api::{Wgpu, wgpu};
use harness::{Outcome, on_gpu};
#[cfg(not(wgpu30))]
use millpond::wgpu as api;
#[cfg(wgpu30)]
use millpond::wgpu30 as api;
use millpond::{Backend, Device, Error, Policy, Pool, Request, conformance};

const KIND: &str = if cfg!(wgpu30) { "wgpu30" } else { "wgpu" };

/// A second device on the adapter of `gpu`, as a user would make it.
fn own_device(
    gpu: &Wgpu,
    instance: wgpu::InstanceDescriptor,
    required_limits: wgpu::Limits,
) -> Outcome<(wgpu::Device, wgpu::Queue)> {
    let info = gpu.device().adapter_info();
    let all = wgpu::Instance::new(instance).enumerate_adapters(info.backend.into());
    let adapter = pollster::block_on(all).into_iter().find(|a| a.get_info().name == info.name);
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    Ok(pollster::block_on(adapter.ok_or("the adapter is gone")?.request_device(&descriptor))?)
}

fn instance() -> wgpu::InstanceDescriptor {
    wgpu::InstanceDescriptor::new_without_display_handle_from_env()
}

#[test]
fn the_back_end_conforms() {
    on_gpu(|gpu| Ok(conformance::check_backend(gpu).map(drop)?));
}

#[test]
fn every_pool_and_its_storage_conform() {
    on_gpu(|gpu| {
        for policy in Policy::all() {
            let pool = || Pool::builder(&gpu).policy(policy).build();
            conformance::check_allocator(pool).map_err(|report| format!("{policy}: {report}"))?;
            let huge = gpu.facts().max_region < 1 << 31;
            let report = conformance::check_storage(pool()?, huge)
                .map_err(|report| format!("{policy}: {report}"))?;
            for (check, why) in report.skipped() {
                harness::note_skip(&format!("{check}: {why}"));
            }
        }
        Ok(())
    });
}

#[test]
fn the_default_pool_has_fine_steps_and_its_hits_reach_no_device() {
    on_gpu(|gpu| {
        let pool = Pool::builder(gpu).build()?;
        let request = Request::new((1 << 20) + 1);
        pool.deallocate(pool.allocate(&request)?)?;
        let before = pool.stats();
        assert_eq!((before.reserved, before.max_cached), (9 << 17, Some(1 << 30)));
        pool.deallocate(pool.allocate(&request)?)?;
        assert_eq!((pool.stats().hits, pool.stats().device_calls), (1, before.device_calls));
        Ok(())
    });
}

#[test]
fn devices_open_by_name() {
    on_gpu(|gpu| {
        let device = Device::open(KIND)?;
        assert_eq!(Wgpu::of(&*device)?.facts(), gpu.facts());
        let absent = Device::open(&format!("{KIND}:{}", Wgpu::count()?));
        assert!(matches!(absent, Err(Error::Unavailable(_))), "{absent:?}");
        assert!(matches!(Wgpu::of(&*Device::open("cpu")?), Err(Error::Invalid(_))));
        Ok(())
    });
}
