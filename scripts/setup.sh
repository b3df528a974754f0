#!/usr/bin/env bash
# Makes .venv if need be, and installs Headrace into it with the extras given, at pinned versions.
# PYTHON and CXX choose the interpreter and the compiler.
set -euo pipefail

fail() {
  echo "headrace: $*" >&2
  exit 1
}

# Says what the given Python lacks, or nothing.
python_problem() {
  "$1" - <<'PYTHON'
import importlib.util, os, sys, sysconfig

version = sysconfig.get_python_version()
library = f"libpython{version}.so.1.0"
folders = [sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
if not any(os.path.isfile(os.path.join(folder, library)) for folder in folders):
    print(
        f"Triton needs {library}; install it (Debian, Ubuntu: apt install libpython{version}),"
        " or set PYTHON to a Python built with --enable-shared"
    )
elif not os.path.isfile(os.path.join(sysconfig.get_path("include"), "Python.h")):
    print(f"the kernels need Python.h; install it (Debian, Ubuntu: apt install python{version}-dev)")
elif importlib.util.find_spec("ensurepip") is None:
    print(f"Python cannot make a venv; install it (Debian, Ubuntu: apt install python{version}-venv)")
PYTHON
}

find_python() {
  local candidates=(python3 python3.12 python3.11 python3.10) first_problem="" problem
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for python in "${candidates[@]}"; do
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' \
      2>/dev/null || continue
    problem=$(python_problem "$python")
    [ -n "$problem" ] || return 0
    first_problem=${first_problem:-$problem}
  done
  fail "${first_problem:-Python 3.10, 3.11 or 3.12 is needed (tried: ${candidates[*]}); install one, or set PYTHON to its path}"
}

echo '#include <optional>' | ${CXX:-c++} -std=c++17 -fsyntax-only -x c++ - 2>/dev/null ||
  fail "the kernels need a C++17 compiler; install one (Debian, Ubuntu: apt install g++), or set CXX"

if [ ! -x .venv/bin/pip ]; then
  find_python
  "$python" -m venv .venv
fi
echo "Installing into .venv and compiling the kernels. The first time takes a few minutes."
.venv/bin/python -m pip install --constraint constraints.txt --editable ".[$1]" 2>&1 |
  tee .venv/install.log | { grep --line-buffered -E '^(Collecting|Building|Installing coll)' || true; } |
  cut -c 1-79 || {
  tail -n 40 .venv/install.log >&2
  fail "the installation failed; .venv/install.log has all of pip's output"
}
