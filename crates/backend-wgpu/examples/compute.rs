//! Spreads heat along a rod with a compute shader, taking a new tensor from the pool at each step,
//! and checks the result against the CPU.

use std::error::Error;

use crate::api::{Wgpu, WgpuStorage, wgpu};
#[cfg(not(wgpu30))]
use millpond::wgpu as api;
#[cfg(wgpu30)]
use millpond::wgpu30 as api;
use millpond::{DType, Device, Storage};

const KIND: &str = if cfg!(wgpu30) { "wgpu30" } else { "wgpu" };

const LEN: usize = 10_001;
const STEPS: usize = 300;

const SHADER: &str = "
@group(0) @binding(0) var<storage, read> before: array<f32>;
@group(0) @binding(1) var<storage, read_write> after: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let last = arrayLength(&before) - 1u;
    if id.x <= last {
        let sides = before[max(id.x, 1u) - 1u] + before[min(id.x + 1u, last)];
        after[id.x] = 0.5 * before[id.x] + 0.25 * sides;
    }
}";

fn main() -> Result<(), Box<dyn Error>> {
    run(&Device::open(KIND)?)
}

fn run(device: &Device) -> Result<(), Box<dyn Error>> {
    let (pool, gpu) = (device.default_pool()?, Wgpu::of(&**device)?);
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let module =
        gpu.device().create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let pipeline = gpu.device().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some("heat"),
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });

    let mut on_cpu: Vec<f32> = (0..LEN).map(|at| (at % 97) as f32).collect();
    let mut rod = Storage::from_slice(pool, &on_cpu)?;
    for _ in 0..STEPS {
        let mut next = Storage::zeros(pool, &[LEN], DType::F32)?;
        let mut encoder = gpu.encoder()?;
        let (before, after) = (rod.bind(&encoder)?, next.bind_mut(&encoder)?);
        let group = gpu.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            // SAFETY: the kernel keeps to the elements, and writes only the second binding.
            entries: &unsafe { [before.entry(0)?, after.entry(1)?] },
        });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(LEN.div_ceil(64) as u32, 1, 1);
        drop(pass);
        // The old tensor is freed before its kernel is even submitted. The guard keeps its block.
        rod = next;
        encoder.submit()?;
        on_cpu = step_on_cpu(&on_cpu);
    }

    let on_gpu = rod.to_vec::<f32>()?;
    if let Some(at) =
        on_gpu.iter().zip(&on_cpu).position(|(a, b)| a.is_nan() || (a - b).abs() > 1e-3)
    {
        return Err(format!("element {at} is {}, and {} on the CPU", on_gpu[at], on_cpu[at]).into());
    }
    println!("{STEPS} steps on {} agree with the CPU", device.facts().description);
    println!("{}", pool.stats());
    Ok(())
}

fn step_on_cpu(rod: &[f32]) -> Vec<f32> {
    let sides = |at: usize| rod[at.saturating_sub(1)] + rod[(at + 1).min(LEN - 1)];
    (0..LEN).map(|at| 0.5 * rod[at] + 0.25 * sides(at)).collect()
}

#[cfg(test)]
#[path = "../tests/wgpu/harness.rs"]
mod harness;

#[test]
fn agrees_with_the_cpu() {
    harness::on_gpu(|gpu| run(&Device::new(gpu)));
}
