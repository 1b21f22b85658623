#!/bin/sh
# Creates a virtual environment in the directory $1, with the Python version in .python-version.
# The variable PYTHON names an interpreter to try first.
set -eu
directory=$1
version=$(cat "$(dirname "$0")/../.python-version")

has_required_version() {
  [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

if [ -e "$directory" ]; then
  has_required_version "$directory/bin/python" && "$directory/bin/python" -m ensurepip >/dev/null && exit 0
  echo "$directory is not a Python $version environment with pip. Remove it, then repeat the command: rm -r $directory" >&2
  exit 2
fi

for interpreter in ${PYTHON:+"$PYTHON"} "python$version" python3 python; do
  if has_required_version "$interpreter"; then
    "$interpreter" -m venv "$directory" && exit 0
    rm -rf "$directory"  # Debian's Python without python3-venv leaves an environment that has no pip
  fi
done

for uv in uv "$HOME/.local/bin/uv"; do  # uv's installer does not change the PATH of the current shell
  if command -v "$uv" >/dev/null; then
    exec "$uv" venv --seed --python "$version" "$directory"
  fi
done

cat >&2 <<MESSAGE
pomona needs Python $version, which was not found. Install uv, which provides it, then repeat the command:

    curl -LsSf https://astral.sh/uv/install.sh | sh

MESSAGE
exit 2
