//! A kernel for tests, which adds one to words.

use crate::api::{Binding, Encoder, Wgpu, wgpu};

use crate::harness::Outcome;

/// Encodes `to[i] = from[i] + 1`, to be run `times` times.
pub(crate) fn add_one(
    gpu: &Wgpu,
    encoder: &mut Encoder,
    (from, to): (&Binding, &Binding),
    times: u32,
) -> Outcome {
    let (len, first, target) = (from.len(), from.element_offset()?, to.element_offset()?);
    let shader = format!(
        "@group(0) @binding(0) var<storage, read> input: array<u32>;
        @group(0) @binding(1) var<storage, read_write> output: array<u32>;
        @compute @workgroup_size(256)
        fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
            for (var i = id.x; i < {len}u; i += 65536u) {{
                output[{target}u + i] = input[{first}u + i] + 1u;
            }}
        }}"
    );
    let (device, source) = (gpu.device(), wgpu::ShaderSource::Wgsl(shader.into()));
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        // SAFETY: the kernel keeps to the elements, and writes only the second binding.
        entries: &unsafe { [from.entry(0)?, to.entry(1)?] },
    });
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &group, &[]);
    (0..times).for_each(|_| pass.dispatch_workgroups(256, 1, 1));
    Ok(())
}
