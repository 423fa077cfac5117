#!/usr/bin/env bash
# Meta-T compared with FixMatch and FlexMatch on long-tailed CIFAR-10.
# Usage: meta_t_long_tail.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table meta_t_long_tail "$@"
