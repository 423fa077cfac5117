#!/usr/bin/env bash
# BOSS's Table 1: FixMatch's accuracy by class on CIFAR-10's seven prototype sets.
# Usage: boss_table1.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table boss_table1 "$@"
