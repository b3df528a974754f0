#!/usr/bin/env bash
# Runs the thread pool under ThreadSanitizer, and the kernels' tests under AddressSanitizer and
# UBSan. Needs g++, cmake and a .venv with the dev extra, whose own extension is left as it is.
# Arguments go to pytest in place of the usual tests. SANITIZE_DIR is where it builds.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$PWD/.venv/bin/python
compiler=${CXX:-g++}
scratch=$(realpath --canonicalize-missing "${SANITIZE_DIR:-build/sanitize}")
[ $# -gt 0 ] || set -- tests/ops tests/engine/test_{same_bits,lora}.py tests/parallel/test_sharding.py

for tool in "$python" "$compiler" cmake; do
  command -v "$tool" >/dev/null || {
    echo "headrace: $tool is missing; run make .venv/.dev-ready, and install g++ and cmake" >&2
    exit 1
  }
done
mkdir -p "$scratch"

echo "The thread pool, under ThreadSanitizer"
"$compiler" -std=c++17 -O1 -g -fsanitize=thread -pthread -Ibackend/csrc \
  tests/ops/thread_pool_stress.cpp backend/csrc/thread_pool.cpp -o "$scratch/thread_pool_stress"
TSAN_OPTIONS=halt_on_error=1 timeout 120 "$scratch/thread_pool_stress"

echo "The kernels, under AddressSanitizer and UBSan. The first build takes a few minutes."
nanobind=$(grep --only-matching --max-count=1 'nanobind==[0-9.]*' pyproject.toml)
[ -d "$scratch/$nanobind" ] || "$python" -m pip install --quiet --target "$scratch/$nanobind" "$nanobind"
cmake -S . -B "$scratch" --log-level=WARNING -DCMAKE_CXX_COMPILER="$compiler" \
  -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$scratch/$nanobind/nanobind/cmake" \
  -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" \
  -DCMAKE_CXX_FLAGS="-DHEADRACE_ASAN -fsanitize=address,undefined -fno-sanitize-recover=all"
cmake --build "$scratch" --parallel "$(nproc)"

# Python is not built with ASan, so the runtime goes first, and libstdc++ with it for exceptions.
# Python frees little at exit, so leaks are not looked for.
runtime="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
# Where the processor lacks AMX, its model runs those kernels, and ASan checks its copies of tiles.
if [ "$(uname -m)" = x86_64 ] && ! grep --quiet amx_tile /proc/cpuinfo; then
  "$compiler" -std=c++17 -O2 -ffp-contract=off -shared -fPIC \
    tests/ops/amx_model.cpp -o "$scratch/amx_model.so" -ldl
  runtime="$runtime $scratch/amx_model.so"
fi
# The torch reference allocates all the time, so little is noted and kept of each allocation.
export ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2:quarantine_size_mb=32
LD_PRELOAD=$runtime OMP_NUM_THREADS=1 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" - "$scratch"/_native.*.so "$@" <<'PYTHON'
import importlib.util, sys

spec = importlib.util.spec_from_file_location("headrace.ops.cpu._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

import pytest

# A sanitizer writes its report and ends the process, so pytest must not hold back descriptor 2.
sys.exit(pytest.main(["--capture=sys", "-p", "no:faulthandler", "-m", "not slow", *sys.argv[2:]]))
PYTHON
