# shellcheck shell=bash
# Sourced by every script: where things are, and how to report progress.

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
CACHE=${DSV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/dsv}
VENV=${DSV_VENV:-$CACHE/venv}
export ROOT CACHE VENV
# Packages are installed without bytecode, and importing PyTorch is twice as slow if none is cached.
unset PYTHONDONTWRITEBYTECODE

say() { printf '==> [%3ds] %s\n' "$SECONDS" "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# A pipe would fail under pipefail: grep exits at the first GPU, and nvidia-smi then gets SIGPIPE.
has_gpu() { grep -q '^GPU' <<<"$(nvidia-smi -L 2>/dev/null)"; }

# The kernels are built where there is a GPU, or when DSV_CUDA=1 asks for them.
wants_cuda() {
  if [[ -n ${DSV_CUDA:-} ]]; then
    [[ $DSV_CUDA == 1 || ${DSV_CUDA^^} == ON ]]
  else
    has_gpu
  fi
}
