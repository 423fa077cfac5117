#!/usr/bin/env bash
# BOSS's Table 3: class balancing and self-training on SVHN.
# Usage: boss_table3.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table boss_table3 "$@"
