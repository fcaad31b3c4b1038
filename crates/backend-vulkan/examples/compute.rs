//! Runs a compute shader for many steps over pooled storage, and checks it against the CPU.
//!
//! Each step takes a new output and drops its input while the GPU may still be reading it.

use std::error::Error;
use std::sync::Arc;

use millpond::vulkan::{Vulkan, VulkanStorage, ash::vk};
use millpond::{Backend, DType, Pool, Storage};

const CELLS: usize = 10_000;
const STEPS: u32 = 200;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    run(&Vulkan::open(0)?)
}

fn run(vulkan: &Arc<Vulkan>) -> Result<()> {
    // Room for 50 states, so the pool has to wait for steps and reuse their memory.
    let pool = Pool::builder(vulkan).limit(2 << 20).build()?;
    let kernel = Kernel::new(vulkan)?;
    let mut expected = Vec::from_iter(0..CELLS as u32);
    let mut state = Storage::from_slice(&pool, &expected)?;
    for _ in 0..STEPS {
        let mut next = Storage::zeros(&pool, &[CELLS], DType::U32)?;
        let mut submission = vulkan.submission();
        let (before, after) = (state.vulkan(&mut submission)?, next.vulkan_mut(&mut submission)?);
        let commands = kernel.record(&[before.descriptor()?, after.descriptor()?])?;
        // SAFETY: the shader reads the first binding, writes the second, and touches nothing else.
        unsafe { submission.submit(&[commands]) }?;
        state = next;
        expected = step_on_cpu(&expected);
    }
    if state.to_vec::<u32>()? != expected {
        return Err("the GPU and the CPU disagree".into());
    }
    println!("{STEPS} steps on {} match the CPU\n{}", vulkan.facts().description, pool.stats());
    Ok(())
}

fn step_on_cpu(cells: &[u32]) -> Vec<u32> {
    let mix = |at: usize| {
        let right = cells[(at + 1) % cells.len()] >> 3;
        cells[at].wrapping_mul(1_664_525).wrapping_add(right).wrapping_add(at as u32)
    };
    (0..cells.len()).map(mix).collect()
}

fn compile(source: &str) -> Result<Vec<u32>> {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module = naga::front::wgsl::parse_str(source)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module)?;
    let options = naga::back::spv::Options { lang_version: (1, 3), ..Default::default() };
    Ok(naga::back::spv::write_vec(&module, &info, &options, None)?)
}

/// The pipeline, and pools for every step's descriptors and commands. All of it is plain ash.
struct Kernel<'a> {
    vulkan: &'a Vulkan,
    set_layouts: [vk::DescriptorSetLayout; 1],
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    sets: vk::DescriptorPool,
    commands: vk::CommandPool,
}

impl<'a> Kernel<'a> {
    fn new(vulkan: &'a Vulkan) -> Result<Self> {
        let (device, code) = (vulkan.device(), compile(include_str!("compute.wgsl"))?);
        let (ty, stage) = (vk::DescriptorType::STORAGE_BUFFER, vk::ShaderStageFlags::COMPUTE);
        let binding = vk::DescriptorSetLayoutBinding::default().descriptor_type(ty);
        let bindings = [0, 1].map(|at| binding.binding(at).descriptor_count(1).stage_flags(stage));
        // SAFETY: the shader is valid, and the layout matches it.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layouts = [device.create_descriptor_set_layout(&info, None)?];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts);
            let layout = device.create_pipeline_layout(&info, None)?;
            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            let module = device.create_shader_module(&info, None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(stage).module(module);
            let info =
                vk::ComputePipelineCreateInfo::default().stage(stage.name(c"main")).layout(layout);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            let pipeline = made.map_err(|(_, status)| status)?[0];
            let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: 2 * STEPS }];
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(STEPS).pool_sizes(&sizes);
            let sets = device.create_descriptor_pool(&info, None)?;
            let info =
                vk::CommandPoolCreateInfo::default().queue_family_index(vulkan.queue_family());
            let commands = device.create_command_pool(&info, None)?;
            Ok(Self { vulkan, set_layouts, layout, pipeline, sets, commands })
        }
    }

    fn record(&self, buffers: &[vk::DescriptorBufferInfo; 2]) -> Result<vk::CommandBuffer> {
        let (device, compute) = (self.vulkan.device(), vk::PipelineBindPoint::COMPUTE);
        // SAFETY: the set and the command buffer are new, and the bindings are live.
        unsafe {
            let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.sets);
            let sets = device.allocate_descriptor_sets(&info.set_layouts(&self.set_layouts))?;
            let write = vk::WriteDescriptorSet::default()
                .dst_set(sets[0])
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(buffers);
            device.update_descriptor_sets(&[write], &[]);
            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.commands);
            let commands = device.allocate_command_buffers(&info.command_buffer_count(1))?[0];
            device.begin_command_buffer(commands, &Default::default())?;
            device.cmd_bind_pipeline(commands, compute, self.pipeline);
            device.cmd_bind_descriptor_sets(commands, compute, self.layout, 0, &sets, &[]);
            device.cmd_dispatch(commands, CELLS.div_ceil(64) as u32, 1, 1);
            device.end_command_buffer(commands)?;
            Ok(commands)
        }
    }
}

impl Drop for Kernel<'_> {
    fn drop(&mut self) {
        let device = self.vulkan.device();
        // SAFETY: the queue is locked for the wait, after which nothing uses the objects.
        unsafe {
            let _ = self.vulkan.with_queue(|queue| device.queue_wait_idle(queue));
            device.destroy_command_pool(self.commands, None);
            device.destroy_descriptor_pool(self.sets, None);
            device.destroy_pipeline(self.pipeline, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layouts[0], None);
        }
    }
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
#[path = "../tests/vulkan/harness.rs"]
mod harness;

#[test]
fn the_shader_matches_the_cpu_on_every_path() {
    harness::on(harness::paths(), run);
}
