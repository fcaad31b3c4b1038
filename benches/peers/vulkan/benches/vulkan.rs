//! An allocation and a free of mixed sizes on `vulkan:0`: millpond, gpu-allocator and VMA.
//!
//! The rivals are asked for memory alone, with no buffer to create or bind, which favours them.

use std::sync::Mutex;

use anyhow::{Result, anyhow};
use criterion::Criterion;
use gpu_allocator::vulkan as rival;
use millpond::Pool;
use millpond::vulkan::{Vulkan, ash::vk};
use millpond_benches::{Subject, Workload};

/// gpu-allocator takes `&mut self`. The others lock for themselves.
struct GpuAllocator(Mutex<rival::Allocator>, u64);

struct Vma(vk_mem::Allocator, u64);

fn requirements(size: u64, alignment: u64) -> vk::MemoryRequirements {
    vk::MemoryRequirements { size, alignment, memory_type_bits: u32::MAX }
}

impl Subject for GpuAllocator {
    type Block = rival::Allocation;

    fn take(&self, size: u64) -> Result<Self::Block> {
        let request = rival::AllocationCreateDesc {
            name: "",
            requirements: requirements(size, self.1),
            location: gpu_allocator::MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme: rival::AllocationScheme::GpuAllocatorManaged,
        };
        Ok(self.0.lock().map_err(|_| anyhow!("poisoned"))?.allocate(&request)?)
    }

    fn give_back(&self, block: Self::Block) -> Result<()> {
        Ok(self.0.lock().map_err(|_| anyhow!("poisoned"))?.free(block)?)
    }
}

impl Subject for Vma {
    type Block = vk_mem::Allocation;

    fn take(&self, size: u64) -> Result<Self::Block> {
        let request = vk_mem::AllocationCreateInfo {
            required_flags: vk::MemoryPropertyFlags::DEVICE_LOCAL,
            ..Default::default()
        };
        // SAFETY: the size is not zero, and the alignment is a power of two.
        Ok(unsafe {
            vk_mem::Alloc::allocate_memory(&self.0, &requirements(size, self.1), &request)
        }?)
    }

    fn give_back(&self, mut block: Self::Block) -> Result<()> {
        // SAFETY: the block is this allocator's, and was never used.
        unsafe { self.0.free_memory(&mut block) };
        Ok(())
    }
}

/// Takes the subject by value, so that its memory is gone before the next one runs.
fn measure<S: Subject + ?Sized>(criterion: &mut Criterion, name: &str, subject: impl AsRef<S>) {
    criterion.bench_function(&format!("vulkan/mixed/{name}"), |bencher| {
        let run = |count| Workload::Mixed.time(subject.as_ref(), 1, count).expect("the workload");
        bencher.iter_custom(run);
    });
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().configure_from_args();
    let vulkan = Vulkan::open(0)?;
    let facts = millpond::Backend::facts(&*vulkan);
    println!("{}: {}", facts.name, facts.description);

    let pool = millpond::ToAllocator::to_allocator(&Pool::builder(&vulkan).build()?);
    measure(&mut criterion, "millpond", pool);

    let allocator = rival::Allocator::new(&rival::AllocatorCreateDesc {
        instance: vulkan.instance().clone(),
        device: vulkan.device().clone(),
        physical_device: vulkan.physical_device(),
        debug_settings: Default::default(),
        buffer_device_address: false,
        allocation_sizes: Default::default(),
    })?;
    let subject = GpuAllocator(Mutex::new(allocator), facts.alignment);
    measure(&mut criterion, "gpu-allocator", Box::new(subject));

    let (instance, device) = (vulkan.instance(), vulkan.device());
    let info = vk_mem::AllocatorCreateInfo::new(instance, device, vulkan.physical_device());
    // SAFETY: the device outlives the allocator, which `measure` drops.
    let allocator = unsafe { vk_mem::Allocator::new(info) }?;
    measure(&mut criterion, "VMA", Box::new(Vma(allocator, facts.alignment)));

    criterion.final_summary();
    Ok(())
}
