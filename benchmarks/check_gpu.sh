#!/usr/bin/env bash
# Runs the tests that need a GPU and then the GPU benchmark, from a bare checkout and with no network.
# Arguments go to the benchmark. SANITIZE=1 runs the kernels' tests under compute-sanitizer too.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
unset TRITON_INTERPRET
python=${PYTHON:-python3}

status=0
if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    "$python" -m pytest -q -m cuda tests/gpu || status=$?
    if [ -n "${SANITIZE:-}" ]; then
        # With torch's caching allocator, an access just past a tensor would land in memory that looks valid.
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
            "$python" -m pytest -q -m cuda tests/gpu/test_kernels.py || status=$?
    fi
else
    echo "There is no CUDA GPU, so the tests that need one did not run."
fi
"$python" benchmarks/gpu.py "$@" || status=$?
exit "$status"
