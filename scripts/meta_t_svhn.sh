#!/usr/bin/env bash
# Meta-T beside FixMatch and FlexMatch on SVHN.
# Usage: meta_t_svhn.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

table meta_t_svhn "$@"
