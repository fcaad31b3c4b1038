#!/bin/sh
# Builds candle as published, with no CUDA toolkit, and runs it over the test driver with the pool preloaded.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
cd "$here/../../.."
built=$PWD/target/release lib=$PWD/target/candle/lib
cargo build --release --target-dir target -p millpond-cuda-test-driver -p millpond-cuda-async

# The linker wants NVIDIA's libraries to exist. What candle calls in them is filled in below.
mkdir -p "$lib"
cp "$built/libmillpond_cuda_test_driver.so" "$lib/libcuda.so"
for name in cublas cublasLt cudart curand nvrtc; do
    cc -shared -x c /dev/null -o "$lib/lib$name.so"
done
export NVCC="$here/nvcc" CUDA_COMPUTE_CAP=80 CUDARC_CUDA_VERSION=12080
cargo rustc --manifest-path "$here/Cargo.toml" --target-dir target/candle -- \
    -L "$lib" -C link-arg=-Wl,--unresolved-symbols=ignore-all
program=target/candle/debug/millpond-candle-check

# Arithmetic succeeds and does nothing. A call of the driver that the test driver lacks fails.
export LD_LIBRARY_PATH="$lib"
ldd -r $program | sed -n 's/^undefined symbol: \(\w*\).*/\1/p' |
    sed 's/^cu[A-Z].*/long &() { return 801; }/; t; s/.*/long &() { return 0; }/' |
    cc -shared -fPIC -x c - -o "$lib/stubs.so"

status=0
MILLPOND_CUDA_TEST_SETUP="capacity 0 $((16 << 30)); longest-copy 4096; fresh 0" \
    LD_PRELOAD="$built/libmillpond_cuda_async.so $lib/stubs.so" $program 2>"$lib/errors" || status=$?
cat "$lib/errors" >&2
! grep -q 'test driver: violation' "$lib/errors" && exit $status
