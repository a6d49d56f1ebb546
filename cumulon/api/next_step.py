"""The command that runs a plan."""

import shlex
from collections.abc import Sequence

from cumulon.optimizer.catalog.aws import aws_types
from cumulon.optimizer.markets.market import Traits
from cumulon.optimizer.search.recommendation import Recommendation
from cumulon.tiles.io.files import PathLike

ANY_BUCKET = "s3://YOUR-BUCKET"


def run_command(
    advice: Recommendation,
    program_file: PathLike = "program.py",
    plan_file: PathLike = "plan.json",
    settings: Sequence[str] = (),
) -> str:
    """On EC2 if the plan is for machines that can be rented there, and else on this computer."""
    words = ["cumulon", "run", str(program_file)]
    for setting in settings:
        words += ["--set", setting]
    words += ["--plan", str(plan_file)]
    problem = advice.problem
    is_on_ec2 = all(machine.name.lower() in aws_types() for machine in advice.workload.machines)
    if not is_on_ec2 or Traits.of(problem.market).follows_paper:
        return shlex.join([*words, "--out", "results"])
    urls = problem.input_urls
    buckets = ("/".join(url.split("/")[:3]) for url in urls if url.startswith("s3://"))
    bucket = next(buckets, ANY_BUCKET)
    words += ["--cloud", "cloud.toml"]
    if not problem.downloads_outputs:
        return shlex.join([*words, "--out", f"{bucket}/results"])
    workdir = ["--workdir", f"{bucket}/work"] if advice.workload.uses_bucket else []
    return shlex.join([*words, *workdir, "--out", "results"])
