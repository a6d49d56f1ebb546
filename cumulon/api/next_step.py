"""The command that runs a plan."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.reports.commands import Commands
from cumulon.tiles.io.files import PathLike

ANY_BUCKET = "s3://YOUR-BUCKET"
CLOUD_FILE = "cloud.toml"


def commands_for(
    advice: Recommendation,
    program_file: PathLike | None = None,
    plan_file: PathLike = "plan.json",
    settings: Sequence[str] = (),
    plan_command: str | None = None,
) -> Commands:
    run = run_command(advice, program_file or "program.py", plan_file, settings)
    name = None if program_file is None else str(program_file)
    return Commands(run.text, _before(run, advice), name, plan_command)


class RunCommand(NamedTuple):
    text: str
    is_on_ec2: bool = False
    lacks_bucket: bool = False
    """It has `ANY_BUCKET` where the user must name one."""


def _before(command: RunCommand, advice: Recommendation) -> str:
    steps = []
    if any(leaf.source is None for leaf in advice.problem.template.inputs):
        steps.append("load real data in place of the placeholders")
    if command.is_on_ec2 and not Path(CLOUD_FILE).exists():
        steps.append(
            f'write {CLOUD_FILE} (the command "cumulon cloud check --cloud {CLOUD_FILE}" says how)'
        )
    if command.lacks_bucket:
        steps.append("name your bucket")
    where = " on machines that you rent from AWS"
    if not command.is_on_ec2:
        where = " on this computer (or with --scheduler, on machines that you rent yourself)"
    before = "".join(f", {step}" for step in steps)
    return f"To run the plan{where}{before}{', and type' if steps else ''}:"


def run_command(
    advice: Recommendation,
    program_file: PathLike = "program.py",
    plan_file: PathLike = "plan.json",
    settings: Sequence[str] = (),
) -> RunCommand:
    """On EC2 if the plan is for machines that can be rented there, and else on this computer."""
    words = ["cumulon", "run", str(program_file)]
    for setting in settings:
        words += ["--set", setting]
    words += ["--plan", str(plan_file)]
    problem = advice.problem
    is_on_ec2 = all(machine.name.lower() in aws_types() for machine in advice.workload.machines)
    if not is_on_ec2 or Traits.of(problem.market).follows_paper:
        return RunCommand(shlex.join([*words, "--out", "results"]))
    urls = problem.input_urls
    buckets = ("/".join(url.split("/")[:3]) for url in urls if url.startswith("s3://"))
    bucket = next(buckets, ANY_BUCKET)
    words += ["--cloud", CLOUD_FILE]
    if not problem.downloads_outputs:
        words += ["--out", f"{bucket}/results"]
    elif advice.workload.uses_bucket:
        words += ["--workdir", f"{bucket}/work", "--out", "results"]
    else:
        return RunCommand(shlex.join([*words, "--out", "results"]), is_on_ec2=True)
    return RunCommand(shlex.join(words), is_on_ec2=True, lacks_bucket=bucket == ANY_BUCKET)
