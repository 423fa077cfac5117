#!/usr/bin/env bash
# Build the TFRecords of the BOSS paper's prototype sets, in $ML_DATA (default: data/).
# Usage: build_paper_sets.sh cifar10|svhn [--flag ...]
source "$(dirname "$0")/common.sh"

case "${1:-}" in
  cifar10) set_count=7 ;;
  svhn) set_count=4 ;;
  *) exit_with_usage ;;
esac
for set_index in $(seq "$set_count"); do
  run_cli prepare --dataset="$1p.$set_index@10" "${@:2}"
done
