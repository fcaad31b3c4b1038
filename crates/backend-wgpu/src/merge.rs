//! A kernel that writes bytes which are not whole words, as wgpu's own commands cannot.
//!
//! It changes a word in one step of the queue, so writers of neighbouring bytes cannot undo each
//! other, and the host waits for nothing.

use std::sync::OnceLock;

use millpond_alloc_core::Result;
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePipeline};

use crate::binding::covering;
use crate::gpu::{Gpu, WORD};
use crate::transfer::At;

/// As in the shader.
const WORKGROUP: u64 = 64;

/// Where the new bytes come from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    /// Each is the byte at its own place in this word.
    Pattern([u8; 4]),
    /// A buffer other than the target.
    Buffer(At<'a>),
}

#[derive(Debug)]
pub(crate) struct Merge {
    pipeline: OnceLock<ComputePipeline>,
    alignment: u64,
}

impl Merge {
    pub(crate) fn new(alignment: u64) -> Self {
        Self { pipeline: OnceLock::new(), alignment }
    }

    /// Encodes the writing of `len` bytes, few enough for one binding and one dispatch.
    pub(crate) fn encode(
        &self,
        gpu: &Gpu,
        commands: &mut CommandEncoder,
        from: Source<'_>,
        to: At<'_>,
        len: u64,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let pipeline = self.pipeline(gpu)?;
        let job = gpu.buffer("millpond job", 32, BufferUsages::STORAGE | BufferUsages::COPY_DST)?;
        let start = to.offset % self.alignment;
        let (input, source, pattern) = match from {
            // The input is not read, but something must be bound.
            Source::Pattern(word) => (job.as_entire_binding(), 0, Some(u32::from_le_bytes(word))),
            Source::Buffer(at) => {
                (self.bind(at.buffer, at.offset, len), at.offset % self.alignment, None)
            }
        };
        let [start32, end, source] = [start, start + len, source].map(|bytes| bytes as u32);
        let fields = [start32, end, source, pattern.is_some().into(), pattern.unwrap_or(0)];
        gpu.queue.write_buffer(&job, 0, fields.map(u32::to_le_bytes).as_flattened());

        let resources = [job.as_entire_binding(), input, self.bind(to.buffer, to.offset, len)];
        let entries = (0..).zip(resources);
        let entries = entries.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
        let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some("millpond merge"),
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries.collect::<Vec<_>>(),
        });
        let mut pass = commands.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups((start % WORD + len).div_ceil(WORD * WORKGROUP) as u32, 1, 1);
        Ok(())
    }

    fn bind<'a>(&self, buffer: &'a Buffer, start: u64, len: u64) -> wgpu::BindingResource<'a> {
        wgpu::BindingResource::Buffer(covering(buffer, start, len, self.alignment))
    }

    fn pipeline(&self, gpu: &Gpu) -> Result<&ComputePipeline> {
        if let Some(pipeline) = self.pipeline.get() {
            return Ok(pipeline);
        }
        let pipeline = gpu.catching(0, || {
            gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some("millpond merge"),
                layout: None,
                module: &gpu.device.create_shader_module(wgpu::include_wgsl!("merge.wgsl")),
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions::default(),
                cache: None,
            })
        })?;
        Ok(self.pipeline.get_or_init(|| pipeline))
    }
}
