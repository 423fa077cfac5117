#!/usr/bin/env bash
# Build the TFRecords of FixMatch's random splits, seeds 1 to 5, in $ML_DATA (default: data/).
# Usage: build_splits.sh NAME SIZE [--flag ...]
source "$(dirname "$0")/common.sh"

[ $# -ge 2 ] || exit_with_usage
for seed in 1 2 3 4 5; do
  run_cli prepare --dataset="$1.$seed@$2" "${@:3}"
done
