"""Submits evaluation jobs, for a run's checkpoints or for any model. Also submits the runs' validation jobs."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from runner.checks.preflight import PreflightResult, check_plans
from runner.checks.validation_job import validation_job_overrides
from runner.host.launch import Command, Submission
from runner.job.plan import Plan
from runner.job.stored_settings import read_stored_settings
from runner.runs.cancel import cancel
from runner.runs.dependencies import awaits_model
from runner.runs.evaluation_jobs import live_evaluations, live_validation_jobs
from runner.runs.registry import register, run_name
from runner.slurm.enqueue import enqueue
from runner.slurm.snapshot import Snapshotter
from runner.submission.aux_jobs import (
    create_aux_job,
    enqueue_aux_jobs,
    for_usable_runs,
    plan_for,
    retain_checkpoint,
    write_aux_job,
)
from runner.submission.dependencies import must_wait_for
from runner.submission.run import require_unused
from runner.submission.run_files import RunFiles
from trainer.checkpoint.compatibility import require_compatible_model
from trainer.checkpoint.selection import BEST, Weights, select
from trainer.config import Config
from trainer.config.yaml_io import dump_yaml
from trainer.errors import BadInput
from trainer.run.date import run_date
from trainer.run.evaluations import SCORES, Request, RequestedSet, read_results
from trainer.run.folder import RunFolder
from trainer.run.identity import ContentHashes, Identity, differences, evaluation_settings, new_record
from trainer.system.files import write_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Evaluation:
    """An evaluation of one run, before its job has a folder."""

    plan: Plan
    weights: Sequence[Weights] = ()
    selection: str | None = None
    """The steps to evaluate, as the user wrote them. It is set only if `eval --after` waits for the run to finish. The
    checkpoints are then chosen on the node, when the evaluation job starts."""
    followed: Submission | None = None
    """For a validation job, the submission of the training run whose checkpoints it evaluates."""


def evaluate_runs(
    runs: Sequence[RunFolder], selection: str, arguments: Sequence[str], is_local: bool, after: bool = False
) -> list[Plan]:
    """Enqueues an evaluation job for each run that lacks some of the requested results, and returns the jobs' plans.

    If `after` is true and a run is still pending or running, its evaluation job waits until the run has finished.
    """

    def prepare(run: RunFolder) -> _Evaluation:
        plan = plan_for(run, arguments, is_local)
        if after and must_wait_for(run, plan.is_local):
            if BEST in selection and not _validates(run):
                raise BadInput(
                    f"{run_name(run)} has no validation.sets, so no checkpoint will be the best; name a step"
                )
            return _Evaluation(replace(plan, after=run), selection=selection)
        if awaits_model(run.read_record()["identity"]):
            raise BadInput(f"{run_name(run)} has no model yet; queue the evaluation behind it with `eval --after`")
        return _Evaluation(plan, select(run, selection))

    evaluations = for_usable_runs(runs, prepare)
    jobs = _write_jobs(evaluations, _check([evaluation.plan for evaluation in evaluations]))
    return enqueue_aux_jobs(jobs, runs[0])


def evaluate_model(plan: Plan) -> list[Plan]:
    """Enqueues an evaluation of the plan's `model.path`.

    The results go into a folder that has the layout of a run's folder, where they are stored under step 0.
    """
    run = plan.run
    if not run.exists():
        require_unused(run)
    elif not run.read_record().get("is_baseline"):
        raise BadInput(f"{run.path} holds a training run; choose another folder for the results with name=NAME")
    (preflight,) = _check([plan])
    if not run.exists():
        record = new_record(run, preflight.identity) | {"is_baseline": True}
        RunFiles.freeze(plan, plan, preflight, record, Snapshotter()).write()
        register([run.path])
    elif run.read_record()["identity"]["model.path"] != preflight.identity["model.path"]:
        raise BadInput(f"{run.path} holds the results of another model; choose another folder with name=NAME")
    return enqueue_aux_jobs(_write_jobs([_Evaluation(plan, [Weights()])], [preflight]), run)


def submit_validation_jobs(plans: Sequence[Plan]) -> list[Plan]:
    """Enqueues a validation job for each of these queued runs that has `validation.job_devices`.

    Each validation job starts when its training run starts. A validation job from an earlier submission is cancelled,
    because it has the old settings.
    """
    plans = [plan for plan in plans if plan.config.validation.job_devices]
    cancel(live_validation_jobs([plan.run for plan in plans]))
    evaluations = [
        _Evaluation(plan_for(plan.run, validation_job_overrides(plan), False), followed=Submission.of(plan.run))
        for plan in plans
    ]
    if not evaluations:
        return []
    jobs = _write_jobs(evaluations, _check([evaluation.plan for evaluation in evaluations]))
    enqueue(jobs)
    return jobs


def _check(plans: Sequence[Plan]) -> list[PreflightResult]:
    if not all(plan.config.validation.sets or plan.config.validation.loss_sets for plan in plans):
        raise BadInput("validation.sets: there is nothing to evaluate on; try validation.sets.test.data=FILE")
    return check_plans(plans, fetch_weights=True, for_training=False)


def _write_jobs(evaluations: Sequence[_Evaluation], preflights: Sequence[PreflightResult]) -> list[Plan]:
    """Creates a job folder for each evaluation, unless its results exist already. Returns the jobs' plans."""
    contents, snapshotter, due = ContentHashes(), Snapshotter(), []
    for evaluation, preflight in zip(evaluations, preflights, strict=True):
        run = evaluation.plan.run
        settings = evaluation_settings(preflight.config, contents)
        # A validation job stores its results under the sets' own names, just as validation inside the trainer does.
        own = {name: RequestedSet(name, wanted) for name, wanted in settings.items()}
        sets = own if evaluation.followed else _label_sets(run, settings, contents)
        missing = [weights for weights in evaluation.weights if weights.missing_sets(run, sets)]
        for weights in missing:
            if weights.checkpoint and weights.folder:
                weights.checkpoint.require_intact_weights()
                require_compatible_model(preflight.config.model, weights.folder)
        if evaluation.weights and not missing:
            log.info("%s has these results already, in %s", run_name(run), run.evals)
        else:
            due.append((replace(evaluation, weights=missing), preflight, sets))
    return [_write_job(*entry, snapshotter) for entry in due]


def _write_job(
    evaluation: _Evaluation, preflight: PreflightResult, sets: dict[str, RequestedSet], snapshotter: Snapshotter
) -> Plan:
    run, followed = evaluation.plan.run, evaluation.followed
    plan = replace(evaluation.plan, config=preflight.config).with_engine(preflight.engine)
    job = create_aux_job(plan, "validation" if followed else "eval")
    config, _ = snapshotter.freeze(preflight.config, preflight.code, job.root.frozen)
    write_file(job.run.config_file, dump_yaml(config))
    checkpoints = [weights.checkpoint for weights in evaluation.weights]
    held = [str(retain_checkpoint(checkpoint, job)) if checkpoint else None for checkpoint in checkpoints]
    Request(str(run.path), sets, held, evaluation.selection, followed.first_attempt if followed else None).write(
        job.run
    )
    command = Command(
        ["eval-job"],
        str(job.run.path),
        replaces_train=True,
        is_resumable=True,
        follows_job=followed.job_id if followed else None,
    )
    result = run.evals if len(held) != 1 else job.run.path / SCORES
    job = write_aux_job(job, preflight.code, preflight.packages, command, str(result))
    record = job.run.read_record() | {"date": run_date(run.read_record()).isoformat()}
    if last := next(filter(None, reversed(checkpoints)), None):
        record["checkpoint"] = str(last.path)
    job.run.write_record(record | {"after": str(run.path)} if plan.after else record)
    return job


def _label_sets(run: RunFolder, settings: dict[str, Identity], contents: ContentHashes) -> dict[str, RequestedSet]:
    """Chooses the name under which each set's results are stored.

    Within a run, all results under one name must come from the same settings, so that they are comparable across steps.
    If the run's validation, a stored result or a queued job already uses a set's name with different settings, the new
    results are stored under the name plus a numeric suffix, such as `test-2`.
    """
    own = read_stored_settings(run.config_file, Config)
    taken = [] if run.read_record().get("is_baseline") else list(evaluation_settings(own, contents).items())
    taken += [(result.set, result.settings) for result in read_results(run)]
    for status in live_evaluations(run):
        taken += [(entry.label, entry.settings) for entry in Request.read(status.run).sets.values()]
    sets = {}
    for name, wanted in settings.items():
        conflicts = {label: found for label, other in taken if (found := differences(other, wanted))}
        labels = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        label = next(label for label in labels if label not in conflicts and (label == name or label not in settings))
        if label != name:
            message = "%s has results for `%s` with other settings (%s), so these are stored as `%s`."
            log.warning(message, run_name(run), name, conflicts[name][0], label)
        sets[name] = RequestedSet(label, wanted)
        taken.append((label, wanted))
    return sets


def _validates(run: RunFolder) -> bool:
    validation = read_stored_settings(run.config_file, Config).validation
    return bool(validation.sets or validation.loss_sets)
