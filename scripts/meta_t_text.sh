#!/usr/bin/env bash
# Meta-T compared with FixMatch, FlexMatch and SoftMatch on IMDb, Amazon-5 and Yelp-5, with BERT-base.
# Usage: meta_t_text.sh [--dry-run] [--only=TEXT] [--runs=N] [--out=DIR] [--flag of train ...]
source "$(dirname "$0")/common.sh"

run_table meta_t_text "$@"
