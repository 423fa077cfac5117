#!/usr/bin/env bash
# Build the TFRecords of your own prototype set, in $ML_DATA (default: data/).
# Usage: build_prototypes.sh NAME NUMBER INDEX... [--flag ...]
# The indices are zero-based in the published training order, one per class in class order.
# Then train with --dataset=NAMEp.NUMBER@SIZE-1.
source "$(dirname "$0")/common.sh"

[ $# -ge 3 ] || exit_with_usage
name=$1 set_index=$2 indices=()
shift 2
while [ $# -gt 0 ] && [[ $1 != --* ]]; do
  IFS=', ' read -ra fields <<<"$1"
  indices+=("${fields[@]}")
  shift
done
run_cli prepare --dataset="${name}p.$set_index@${#indices[@]}" --prototypes="${indices[*]}" "$@"
