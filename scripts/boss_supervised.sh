#!/usr/bin/env bash
# BOSS's fully supervised baselines on CIFAR-10 and SVHN.
# Usage: boss_supervised.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table boss_supervised "$@"
