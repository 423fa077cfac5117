#!/usr/bin/env bash
# BOSS's Table 2: class balancing and self-training on CIFAR-10.
# Usage: boss_table2.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table boss_table2 "$@"
