#!/usr/bin/env bash
# Installs gpueval into the Python on PATH with a pinned torch, and fails unless both can serve the stack's GPUs.
# Usage: docker/install.sh pascal|current [pip arguments that name gpueval; default: this checkout with [hf]]
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
    # That Triton's interpreter, which doctor and the tests use without a GPU, fails under NumPy 2.4.
    pascal) pins=(torch==2.7.1 torchvision==0.22.1 triton==3.3.1 'numpy<2.4') target=sm_61 ;;
    current) pins=(torch==2.14.1 torchvision==0.29.1) target=sm_90 ;;
    *) echo "usage: $0 pascal|current [pip arguments]" >&2 && exit 2 ;;
esac
shift
[ $# -gt 0 ] || set -- '.[hf]'

python -m pip install --quiet "${pins[@]}" "$@"
python -m gpueval doctor --target "$target" --strict
