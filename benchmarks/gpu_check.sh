#!/usr/bin/env bash
# usage: benchmarks/gpu_check.sh FOLDER [WHEELS]
#
# Runs benchmarks/gpu_check on a copy of this checkout, which needs no network and ends within 570 seconds.
# WHEELS is a folder of wheels that the machine lacks, such as Ultralytics' and pycocotools'.
set -euo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ]; then
  echo "usage: $0 FOLDER [WHEELS]" >&2
  exit 2
fi
mkdir -p "$1"
arguments=("$(realpath "$1")")
if [ $# -eq 2 ]; then arguments+=(--wheels "$(realpath -e "$2")"); fi
python=$("${PYTHON:-python3}" -c "import sys; print(sys.executable)")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cd "$(dirname "$0")/.."
arguments+=(--commit "$(git describe --always --dirty 2>/dev/null || echo unknown)")
cp -RL CMakeLists.txt README.md pyproject.toml benchmarks csrc docs kernels steelblocks tests "$work"
cd "$work"
rm -rf steelblocks/_*.so steelblocks/kernels
cp -R kernels steelblocks/kernels

# All processes share one cache of compiled kernels, which torch.compile would otherwise move.
export PYTHONPATH=$work:$work/site${PYTHONPATH:+:$PYTHONPATH} TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$HOME/.triton/cache}
"$python" -u -m benchmarks.gpu_check "${arguments[@]}" --seconds $((${GPU_CHECK_SECONDS:-570} - SECONDS))
