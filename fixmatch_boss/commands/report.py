"""The `report` command."""

import logging

import fixmatch_boss

log = logging.getLogger(__name__)


def run_command(*, train_dir: str) -> None:
    """Write a run's report.html again, and print its quality summary and diagnosis."""
    from fixmatch_boss.reporting.certificate import describe_certificate
    from fixmatch_boss.runs.report import read_advice, read_audit_result

    run = fixmatch_boss.load(train_dir)
    lines = [*run.quality.lines, *describe_certificate(read_audit_result(run.directory))]
    lines += [str(read_advice(run.directory, run.result)), f"Wrote {run.report()}"]
    log.info("%s", "\n".join(lines))
