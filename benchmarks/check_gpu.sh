#!/usr/bin/env bash
# Checks a GPU in under 10 minutes, from a bare checkout and with no network.
#
#   benchmarks/check_gpu.sh FOLDER [options of benchmarks/gpu.py]
#
# Each stage has a time limit and writes FOLDER/STAGE.log. The exit status is 1 if any fails, hangs or misses a target.
#
#   STAGES="smoke tests"   runs only these
#   SANITIZE=1             adds the stage "sanitizer", which needs compute-sanitizer
#   LIMIT=900              gives every stage that many seconds
#   SIMULATE=1             rehearses on the tests' simulated GPU; use it with --tiny
#   PYTHON=python3.12      chooses the interpreter
set -euo pipefail

if [[ $# -gt 0 && $1 != -* ]]; then
    mkdir -p "$1"
    folder=$(cd "$1" && pwd)
    shift
else
    folder=$(mktemp -d)
fi
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
ulimit -c 0
python=${PYTHON:-python3}

known="smoke inputs benchmark cpu tests sanitizer"
stages=${STAGES:-${known% *}}${SANITIZE:+ sanitizer}
for name in $stages; do
    [[ " $known " == *" $name "* ]] || { echo "There is no stage '$name'. STAGES takes: $known." >&2 && exit 2; }
done

if [ -n "${SIMULATE:-}" ]; then
    export TRITON_INTERPRET=1
    benchmark=("$python" -m tests.gpu.rehearse) marker=triton
else
    unset TRITON_INTERPRET
    benchmark=("$python" benchmarks/gpu.py) marker=cuda
    found=0 # any other failure is left to the stages, which log it
    timeout -k 2 20 "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else 3)' || found=$?
    if [ "$found" = 3 ]; then
        echo "There is no CUDA GPU for $python, so nothing was checked."
        [[ " $* " == *" --tiny "* ]] && exit 0 || exit 1
    fi
fi
pytest=("$python" -m pytest -v -p no:cacheprovider -m "$marker and not slow" --ignore tests/gpu/test_without_gpu.py)
workers=()
if "$python" -c 'import xdist' 2>/dev/null; then workers=(-n auto --maxprocesses 8); fi

running=() status=0
trap 'for job in "${running[@]}"; do kill "${job##* }" 2>/dev/null; done; exit 130' INT TERM
: >"$folder/summary.log"

# start NAME SECONDS COMMAND...: at the limit, SIGABRT makes Python log the stack of every thread.
start() {
    [[ " $stages " == *" $1 "* ]] || return 0
    timeout --signal ABRT --kill-after 5 "${LIMIT:-$2}" "${@:3}" >"$folder/$1.log" 2>&1 &
    running+=("$1 $!")
}

finish() {
    local job code verdict
    for job in "${running[@]}"; do
        code=0
        wait "${job##* }" 2>/dev/null || code=$?
        case $code in
        0) verdict=passed ;;
        124 | 137) verdict="TIMED OUT or was killed" status=1 ;;
        *) verdict="FAILED with status $code" status=1 ;;
        esac
        echo "${job% *} $verdict, $SECONDS s from the start: $folder/${job% *}.log" | tee -a "$folder/summary.log"
    done
    running=()
}

# The limits add up to 550 s. Stages that measure time have the machine to themselves.
start smoke 100 "${benchmark[@]}" --stage smoke "$@"
start inputs 100 "${benchmark[@]}" --stage inputs "$@"
finish
start benchmark 150 "${benchmark[@]}" "$@"
finish
start cpu 70 "${benchmark[@]}" --stage cpu "$@"
finish
start tests 230 "${pytest[@]}" "${workers[@]}" tests/gpu tests/features/test_{memory,cache}.py
# With torch's caching allocator, an access just past a tensor would land in memory that looks valid.
start sanitizer 230 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
    "${pytest[@]}" tests/gpu/test_*kernels.py
finish
for name in benchmark cpu; do
    if [[ " $stages " == *" $name "* ]]; then echo && cat "$folder/$name.log"; fi
done
exit "$status"
