// One step of a ring of cells: each mixes in its right-hand neighbour. Integers keep it exact.

@group(0) @binding(0) var<storage, read> before: array<u32>;
@group(0) @binding(1) var<storage, read_write> after: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let len = arrayLength(&before);
    if id.x < len {
        after[id.x] = before[id.x] * 1664525u + (before[(id.x + 1u) % len] >> 3u) + id.x;
    }
}
