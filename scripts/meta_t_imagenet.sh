#!/usr/bin/env bash
# Meta-T compared with FixMatch on ImageNet. DIR holds train/CLASS/ and val/CLASS/.
# Usage: meta_t_imagenet.sh --imagenet=DIR [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table meta_t_imagenet "$@"
