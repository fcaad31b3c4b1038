// Overwrites a range of bytes, and keeps the other bytes of its first and last words.

struct Job {
    // The range, in bytes from the start of `output`.
    start: u32,
    end: u32,
    // Where its bytes start in `input`, unless they come from `pattern`.
    source: u32,
    use_pattern: u32,
    pattern: u32,
}

@group(0) @binding(0) var<storage, read> job: Job;
@group(0) @binding(1) var<storage, read> input: array<u32>;
@group(0) @binding(2) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let index = job.start / 4u + id.x;
    let first = max(index * 4u, job.start);
    let end = min(index * 4u + 4u, job.end);
    if first >= end {
        return;
    }
    var word = output[index];
    for (var at = first; at < end; at++) {
        let shift = at % 4u * 8u;
        var value = job.pattern >> shift;
        if job.use_pattern == 0u {
            let source = job.source + (at - job.start);
            value = input[source / 4u] >> (source % 4u * 8u);
        }
        word = (word & ~(0xffu << shift)) | ((value & 0xffu) << shift);
    }
    output[index] = word;
}
