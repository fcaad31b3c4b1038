#!/bin/sh
# Runs every test, example and benchmark in this folder, and prints one report.
# Usage: sh run.sh [pytorch|BACK END]...    Exits with 1 if anything failed; a missed aim is no failure.
set -u
cd "$(dirname "$0")" || exit 2
here=$(pwd)
# The programs travel packed, until the first run. Python can unpack them where there is no xz.
[ -d backends ] || tar -xJf backends.tar.xz || python3 -m tarfile -e backends.tar.xz || exit 2
export MILLPOND_TRACES="$here/traces"
# Room for every trace. The test driver takes host memory only for bytes that are written.
export MILLPOND_CUDA_TEST_SETUP="capacity 0 $((256 << 30))"
library_path=${LD_LIBRARY_PATH:-}
log=$(mktemp) || exit 2
trap 'rm -f "$log" "$log.err"' EXIT
failures=0
verdicts=

# Whether this machine has the hardware for a back end.
has_gpu() {
    case $1 in
    cuda) [ "${MILLPOND_CUDA_DRIVER:-}" != test ] && { [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; } ;;
    *) first_device "$1" | grep -qiEv 'llvmpipe|swiftshader' ;;
    esac
}

# The line of a back end's first device, if it has one. A GPU may lack a Vulkan driver.
first_device() {
    ./millpond devices 2>/dev/null | grep "^$1:0 "
}

# step TITLE PATTERN COMMAND...: shows the lines that match, or all of them after a failure.
step() {
    title=$1 pattern=$2
    shift 2
    printf '\n### %s\n\n' "$title"
    "$@" >"$log" 2>"$log.err"
    status=$?
    # A test may break a rule on purpose, and its harness judges that. Nothing else may.
    if [ "$pattern" = '^' ] && grep -q 'test driver: violation' "$log.err"; then
        status=1
    fi
    if [ "$status" -ne 0 ]; then
        cat "$log" "$log.err"
        echo "FAILED with status $status"
        failures=$((failures + 1))
        verdicts="$verdicts- FAILED: $title
"
    else
        cat "$log" "$log.err" | grep -E "$pattern"
    fi
}

# Tests the Python package, and trains on it and on PyTorch's allocator, with the PyTorch that is here.
run_pytorch() {
    if ! python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
        verdicts="$verdicts- PyTorch was SKIPPED: python3 has no torch that finds a CUDA device.
"
        return
    fi
    # A wheel is a zip file, and such a machine may have no pip.
    python3 -m zipfile -e pytorch/millpond.whl pytorch/site && chmod +x pytorch/site/*.data/scripts/*
    export PYTHONPATH="$here/pytorch/site${PYTHONPATH:+:$PYTHONPATH}"
    export MILLPOND_CACHE_DIR="$here/pytorch/cache"
    step "PyTorch: build" '^' python3 -m millpond.torch build
    step "PyTorch: tests" '^test result| ignored, | run on: ' env MILLPOND_ENABLE=1 python3 pytorch/tests/run.py
    step "PyTorch: comparison" '^' python3 pytorch/benchmarks/compare.py
}

[ $# -gt 0 ] || set -- pytorch $(ls backends)
for name in "$@"; do
    [ -d "backends/$name" ] || [ "$name" = pytorch ] || { echo "error: this bundle has no back end '$name'" >&2; exit 2; }
done

printf '# millpond GPU report\n\n%s, %s\n' "$(date -u)" "$(uname -srm)"
if command -v nvidia-smi >/dev/null; then
    nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader
fi

for name in "$@"; do
    folder=$here/backends/$name
    export LD_LIBRARY_PATH="$library_path"
    if [ "$name" = pytorch ]; then
        run_pytorch
        continue
    elif has_gpu "$name"; then
        driver=gpu ran="ran on a GPU."
    elif [ -d "$folder/test-driver" ]; then
        driver=test ran="ran on the test driver. Its figures are NOT a GPU's."
    elif first_device "$name" >/dev/null; then
        driver=software ran="ran on a software device. Its figures are NOT a GPU's."
    else
        verdicts="$verdicts- $name was SKIPPED: this machine has no GPU or no driver for it.
"
        continue
    fi
    # The tests then fail, rather than fall back, if this report would name the wrong driver.
    [ "$name" != cuda ] || export MILLPOND_CUDA_DRIVER=$driver
    printf '\n## %s %s\n' "$name" "$ran"
    verdicts="$verdicts- $name $ran
"
    for program in "$folder"/tests/*; do
        step "$name test ${program##*/}" '^(test result|SKIPPED)| run on: ' "$program"
    done
    # The tests load the test driver themselves.
    [ $driver != test ] || LD_LIBRARY_PATH=$folder/test-driver${library_path:+:$library_path}
    step "$name: millpond devices" '^' ./millpond devices
    step "$name: millpond replay" '^' ./millpond replay traces/vit-infer.csv.gz --device "$name:0"
    for program in "$folder"/examples/* "$folder"/benchmarks/*; do
        [ -e "$program" ] || continue
        step "$name ${program#"$folder"/}" '^' "$program"
        skipped=$(sed -n 's/^SKIPPED \(.*\)/- SKIPPED \1./p' "$log")
        [ -z "$skipped" ] || verdicts="$verdicts$skipped
"
    done
done

printf '\n## Summary\n\n%s- %s steps failed.\n' "$verdicts" "$failures"
[ "$failures" -eq 0 ]
