#!/usr/bin/env bash
# BOSS's Table 4: remedies for instabilities and poor local minima.
# Usage: boss_table4.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table boss_table4 "$@"
