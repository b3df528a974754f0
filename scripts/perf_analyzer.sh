#!/usr/bin/env bash
# Runs NVIDIA's perf_analyzer with the arguments given, fetching it into .venv the first time.
#
# The perf-analyzer package needs glibc 2.38. The binary in the tritonclient 2.51 wheel runs on
# older systems too, and the two libraries that it lacks are in the embedded Triton's wheel.
set -euo pipefail
venv=$(cd "$(dirname "$(readlink -f "$0")")/../.venv" && pwd)
home=$venv/perf_analyzer

if [ ! -d "$home" ]; then
  partial=$(mktemp -d "$home.XXXXXX")
  trap 'rm -rf "$partial"' EXIT
  "$venv/bin/python" -m pip install --quiet --no-deps --target "$partial" tritonclient==2.51.0 >&2
  libraries=("$venv"/lib/python*/site-packages/nvidia_pytriton.libs)
  mkdir -p "$partial/lib"
  ln -s "${libraries[0]}"/libb64-* "$partial/lib/libb64.so.0d"
  ln -s "${libraries[0]}"/libcudart-* "$partial/lib/libcudart.so.12"
  chmod +x "$partial/bin/perf_analyzer"
  mv "$partial" "$home"
fi
LD_LIBRARY_PATH=$home/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$home/bin/perf_analyzer" "$@"
