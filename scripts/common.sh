# shellcheck shell=bash
# Sourced by the other scripts. $PYTHON overrides the interpreter.
set -euo pipefail

repository_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [ -z "${PYTHON:-}" ]; then
  if [ -x "$repository_root/.venv/bin/python" ]; then PYTHON=$repository_root/.venv/bin/python; else PYTHON=python3; fi
fi

run_cli() { "$PYTHON" "$repository_root/fixmatch_boss.py" "$@"; }

# Prints the calling script's header comment and exits with status 2.
exit_with_usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
}

run_table() { exec "$PYTHON" "$repository_root/fixmatch_boss.py" table "$@"; }
