#!/usr/bin/env bash
# usage: benchmarks/gpu_check.sh FOLDER [WHEELS]
#
# Builds a copy of this checkout, runs every GPU test, runs compute-sanitizer, times every benchmark, and writes
# FOLDER/gpu_check.txt. It needs no network and ends within 8 minutes. A step that fails or runs out of time does not
# stop the rest. WHEELS is a folder of wheels that the machine lacks, such as Ultralytics' and pycocotools'.
# Without a GPU it rehearses: it builds, and collects the tests and benchmarks.
set -uo pipefail

if [ $# -lt 1 ] || [ $# -gt 2 ]; then
  echo "usage: $0 FOLDER [WHEELS]" >&2
  exit 2
fi
mkdir -p "$1" || exit
results=$(realpath "$1")/gpu_check.txt
wheels=${2:+$(realpath "$2")}
python=$("${PYTHON:-python3}" -c "import sys; print(sys.executable)") || exit
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT

cd "$(dirname "$0")/.." || exit
cp -RL CMakeLists.txt README.md pyproject.toml benchmarks csrc docs kernels steelblocks tests "$work" || exit
echo "steelblocks $(git describe --always --dirty 2>/dev/null), $(date -u)" >"$results"
cd "$work" || exit
rm -rf steelblocks/_*.so steelblocks/kernels
cp -R kernels steelblocks/kernels
mkdir logs
export PYTHONPATH=$work:$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 STEELBLOCKS_REQUIRE_NATIVE=1

# step NAME DEADLINE COMMAND...: runs until DEADLINE seconds after the script's start, and appends to the results.
# An interrupt, unlike a kill, lets pytest report what it has.
step() {
  local name=$1 left=$(($2 - SECONDS)) start=$SECONDS status=124 outcome
  shift 2
  : >"logs/$name"
  if [ "$left" -gt 0 ]; then
    timeout --signal=INT --kill-after=5 "$left" "$@" >"logs/$name" 2>&1
    status=$?
  fi
  case $status in
    0) outcome=passed ;;
    124 | 137) outcome="FAILED (out of time)" ;;
    *) outcome="FAILED (status $status)" ;;
  esac
  echo "$name: $outcome, $((SECONDS - start)) s" | tee -a summary
  printf '\n== %s: %s\n$ %s\n%s\n' "$name" "$outcome" "$*" "$(tail -n 1000 "logs/$name")" >"logs/$name.section"
  cat "logs/$name.section" >>"$results"
}

build() {
  step "build-$1" 150 bash -c 'cmake -S . -B "$0" -G Ninja "$@" && cmake --build "$0"' \
    "build/$1" -DSTEELBLOCKS_PART="$1" -DPython_EXECUTABLE="$python" "${@:2}"
}

read -r isa capability < <("$python" -c "
import torch
isa = {'AVX512': 'avx512', 'AVX2': 'avx2'}.get(torch.backends.cpu.get_cpu_capability(), 'baseline')
print(isa, '%d.%d' % torch.cuda.get_device_capability() if torch.cuda.is_available() else '')")
export TORCH_CUDA_ARCH_LIST=${capability:-9.0}

build cpu -DSTEELBLOCKS_ISAS="$isa" &
build cuda &
if [ -n "$wheels" ]; then
  step wheels 60 "$python" -m pip install --no-index --no-deps --no-compile --target site "$wheels"/*.whl
fi
wait
step info 170 "$python" -m steelblocks info

pytest=("$python" -m pytest -q -ra --tb=short --continue-on-collection-errors)
sanitizer=(compute-sanitizer --target-processes all --error-exitcode 9 --print-limit 20 --tool)
memcheck=("${sanitizer[@]}" memcheck --report-api-errors no) racecheck=("${sanitizer[@]}" racecheck)
if [ -z "$capability" ]; then
  echo "gpu: FAILED (torch finds no CUDA device, so the later steps only collect their tests)" | tee -a summary
  pytest+=(--collect-only -q) memcheck=(env) racecheck=(env)
fi
small=(-m "gpu and not large" -k "not graph and not compile")

# The benchmarks are checked first, in parallel, so that the timed run finds everything compiled.
export OMP_NUM_THREADS=2
if [ -n "$capability" ]; then
  step check-compiled-peers 280 "${pytest[@]}" -n 4 --benchmark-disable benchmarks -k compiled &
fi
step tests 190 "${pytest[@]}" -n 6 --dist worksteal -m gpu tests
step check-ours 280 "${pytest[@]}" -n 3 --benchmark-disable benchmarks -k "steelblocks and not turn2 and not turn3" &
# Without torch's caching allocator, the sanitizer knows where each tensor ends.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 step memcheck 280 \
  "${memcheck[@]}" "${pytest[@]}" -n 4 "${small[@]}" tests/cuda tests/kernels &
step racecheck 280 "${racecheck[@]}" "${pytest[@]}" "${small[@]}" tests/cuda &
wait

timing=("${pytest[@]}" --benchmark-quiet benchmarks)
STEELBLOCKS_BACKEND=${capability:+cuda} step time-cuda-backend 310 \
  "${timing[@]}" -k "deform_dw and steelblocks" --results cuda.json
step time-all 465 "${timing[@]}" --results all.json

for file in cuda.json all.json; do
  if [ -f $file ]; then printf '\n== %s\n%s\n' $file "$(cat $file)" >>"$results"; fi
done
printf '\n== summary\n%s\n' "$(cat summary)" >>"$results"
echo "results: $results"
! grep -q FAILED summary
