#!/bin/sh
# Runs `headrace`, after fitting the image's settings to where it finds itself.
set -eu

# SageMaker puts the model here, and names another port in an inference pipeline.
if [ -f /opt/ml/model/config.json ]; then
  export HEADRACE_MODEL="${HEADRACE_MODEL:-/opt/ml/model}"
fi
export HEADRACE_OPENAI_PORT="${SAGEMAKER_BIND_TO_PORT:-$HEADRACE_OPENAI_PORT}"

# Without a volume to write to, caches go to the temporary folder. Models that are already on a
# read-only volume can be used from there.
mkdir -p "$HF_HOME" "$TRITON_CACHE_DIR" 2>/dev/null || true
[ -d "$HF_HOME" ] || export HF_HOME="${TMPDIR:-/tmp}/huggingface"
[ -w "$TRITON_CACHE_DIR" ] || export TRITON_CACHE_DIR="${TMPDIR:-/tmp}/kernels"

exec headrace "$@"
