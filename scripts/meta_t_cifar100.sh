#!/usr/bin/env bash
# Meta-T compared with FixMatch and FlexMatch on CIFAR-100.
# Usage: meta_t_cifar100.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table meta_t_cifar100 "$@"
