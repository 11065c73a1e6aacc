"""The `doctor` command, which tests a cluster's setup."""

import typer

from runner.commands.after_submit import EXIT_INTERRUPTED
from runner.commands.arguments import Local, Overrides, SiteFile
from runner.job.plan import find_site, has_slurm
from runner.runs.logs import strip_escapes
from trainer.errors import EXIT_FAILED


def doctor(overrides: Overrides = None, site: SiteFile = None, local: Local = False) -> None:
    """Test the cluster's setup with a short job on two nodes.

    Checks Slurm, storage, devices, collectives, the sampler and checkpointing, and prints a fix for each failure.

    The job takes a few minutes. It creates a tiny model, so no model or data is downloaded.
    """
    from runner.host.launch import Submission
    from runner.runs.follow import poll
    from runner.slurm.enqueue import start_pending
    from runner.submission import doctor as doctor_job
    from trainer.run.doctor_findings import NODE_CHECKS

    plan = doctor_job.plan_job(overrides or (), find_site(site), local or not has_slurm())
    if (run := doctor_job.find_live_job(plan)) is None:
        aux_job = doctor_job.submit_job(plan)
        run = aux_job.run
        if aux_job.is_local:
            start_pending(aux_job)
    print(f"Waiting for job {Submission.of(run).job_id}, in {run.path}", flush=True)
    findings = [] if plan.is_local else [doctor_job.slurm_finding(plan.partition, plan.cluster)]
    try:
        *_, (status,) = poll([run])
    except KeyboardInterrupt:
        print("The job continues. Run this command again to wait for it, or read its log with `python -m runner logs`.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    findings += doctor_job.node_findings(status)
    print(*(strip_escapes(str(finding)) for finding in findings), sep="\n")
    if not_reached := [name for name in NODE_CHECKS if name not in {finding.link for finding in findings}]:
        print(f"Not reached: {', '.join(not_reached)}.")
    if any(finding.fix for finding in findings):
        raise typer.Exit(EXIT_FAILED)
