#!/usr/bin/env bash
# On a machine with a GPU: the CUDA tests, the speed benchmarks, training, and the paper's tables.
# Training resumes if run again. `--start sen4x` begins at the round of large batches, from the shipped weights.
#   benchmarks/gpu.sh IMAGERY OUT [options of cubesr.training.recipe]
# IMAGERY is a folder of imagery or a packed imagery.safetensors. Training needs only torch, numpy,
# xarray and safetensors, so it goes ahead where the first steps cannot run.
set -uo pipefail
imagery=$(realpath "$1") out=$(realpath -m "$2")
shift 2
cd "$(dirname "$0")/.."
mkdir -p "$out"
status=0
python -m pytest -k cuda | tee "$out/tests.txt" || status=1
PYTHONPATH=. taskset -c 0-3 python benchmarks/selection.py --device cuda | tee "$out/selection.txt" || status=1
peer=()
[ -d "$imagery/peer-sen2srlite" ] && peer=(--peer "$imagery/peer-sen2srlite")
for what in patch models bands paper; do
  PYTHONPATH=. taskset -c 0-3 python benchmarks/speed.py "$what" "${peer[@]}" | tee "$out/$what.txt" || status=1
done
python -m cubesr.training.recipe "$imagery" "$out" "$@" || status=1
if [ -d "$imagery/landcover" ]; then
  python benchmarks/tables.py train "$imagery" "$out" || status=1
  for place in ohio dubai; do
    python benchmarks/tables.py compare "$imagery" "$out" --place $place --model "$out"/sen4x*.safetensors \
      --control bicubic | tee "$out/$place.txt" || status=1
  done
fi
exit $status
