//! The shared suites, on every pool and every path.

use millpond::conformance::{check_allocator, check_backend, check_storage};
use millpond::vulkan::Usage;
use millpond::{Policy, Pool};

use crate::harness::{on, paths};

#[test]
fn every_usage_conforms() {
    on(paths(), |vulkan| {
        for usage in [Usage::Device, Usage::Upload, Usage::Readback] {
            check_backend(vulkan.memory(usage)?)?;
        }
        Ok(())
    });
}

#[test]
fn every_pool_conforms() {
    on(paths(), |vulkan| {
        for policy in Policy::all() {
            let report = check_allocator(|| Pool::builder(vulkan).policy(policy).build());
            report.map_err(|report| format!("{policy}: {report}"))?;
        }
        Ok(())
    });
}

#[test]
fn storage_conforms_on_every_pool() {
    on(paths(), |vulkan| {
        for policy in Policy::all() {
            let pool = Pool::builder(vulkan).policy(policy).build()?;
            // Blocks of 4 GiB are slow where they fit, so one pool stands for all.
            let huge = policy == Policy::BestFit;
            check_storage(pool, huge).map_err(|why| format!("{policy}: {why}"))?;
        }
        Ok(())
    });
}
