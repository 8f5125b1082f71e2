#!/usr/bin/env bash
# Installs gpueval into the Python on PATH with a pinned torch, and fails unless both can serve the stack's GPUs.
# Usage: docker/install.sh pascal|current [pip arguments that name gpueval; default: this checkout with [hf]]
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
    pascal) target=sm_61 ;;
    current) target=sm_90 ;;
    *) echo "usage: $0 pascal|current [pip arguments]" >&2 && exit 2 ;;
esac
pins=docker/$1.txt
shift
[ $# -gt 0 ] || set -- '.[hf]'

python -m pip install --quiet -r "$pins" "$@"
python -m gpueval doctor --target "$target" --strict
