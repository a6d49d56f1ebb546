"""`cumulon queue`"""

import logging
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cumulon.cli.options import (
    ANY_PATH,
    format_option,
    given,
    json_option,
    print_json,
    settings_option,
)
from cumulon.cli.program_file import load_program
from cumulon.tiles.errors import BadValueError, RunError
from cumulon.tiles.extras import require_extra
from cumulon.tiles.units import SECONDS_PER_HOUR, format_dollars

if TYPE_CHECKING:
    from cumulon.service.client import Client

DEFAULT_PORT = 8790
_PACKAGES = "alembic", "fastapi", "limits", "sqlalchemy", "uvicorn"
_NUMBER = click.IntRange(0, 2**31 - 1)


def _reject_password(context: click.Context, _: click.Parameter, url: str | None) -> Any:
    is_typed = context.get_parameter_source("database") == ParameterSource.COMMANDLINE
    if url and is_typed and re.search(r"://[^/:]*:.+@|[?&]password=", url):
        raise click.UsageError(
            "every user of this computer can see a command line, so --database takes no password. "
            "Put the URL in CUMULON_DATABASE, or the password in ~/.pgpass"
        )
    return url


data_option = click.option(
    "--data", type=ANY_PATH, default="cumulon-queue", show_default=True, help="The server's folder."
)
database_option = click.option(
    "--database",
    metavar="URL",
    envvar="CUMULON_DATABASE",
    callback=_reject_password,
    help="postgresql://...; with a password, set CUMULON_DATABASE.  [default: SQLite in --data]",
)


@click.group()
def queue() -> None:
    """A team's shared queue. Its client reads CUMULON_SERVER and CUMULON_TOKEN.

    Example: cumulon queue serve --data queue --allow /srv/matrices
    """


@queue.command()
@data_option
@click.option("--allow", multiple=True, metavar="FOLDER", help="Or bucket URL, for jobs to use.")
@click.option("--allow-code", is_flag=True, help="Run cm.map_blocks. Users can then run anything.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Others need TLS.")
@click.option("--tls-cert", type=ANY_PATH, help="A PEM certificate: serve HTTPS.")
@click.option("--tls-key", type=ANY_PATH, help="Its key.  [default: in the certificate's file]")
@database_option
@click.option("--cloud", type=ANY_PATH, help="A TOML file: rent clusters from EC2.")
@click.option("--machine", help="With --cloud: the nodes' preset or profile.")
@click.option("--max-total-cost", type=float, help="With --cloud: dollars for all clusters, ever.")
@click.option("--settings", "settings_file", type=ANY_PATH, help="A TOML file of bands and sizes.")
def serve(
    data: Path,
    allow: tuple[str, ...],
    cloud: Path | None,
    machine: str | None,
    max_total_cost: float | None,
    settings_file: Path | None,
    **server_options: Any,
) -> None:
    """Serve the queue until Ctrl-C. Without --allow, jobs may use DATA's sibling folder DATA-files.

    Example: cumulon queue serve --data queue --port 8790 --allow /srv/matrices
    """
    _require_server(server_options["database"])
    from cumulon.cloud.aws.settings import read_settings
    from cumulon.service.execution.providers import ClusterProvider, Ec2Provider, LocalProvider
    from cumulon.service.server import serving
    from cumulon.tiles.io.files import make_folder

    provider: ClusterProvider
    if cloud and machine and max_total_cost is not None:
        provider = Ec2Provider(read_settings(cloud), machine, max_total_cost)
    elif (cloud, machine, max_total_cost) == (None, None, None):
        provider = LocalProvider()
    else:
        raise click.UsageError(
            "--cloud, --machine and --max-total-cost go together. The last is the most that the "
            "queue may spend in all, in dollars"
        )
    config = provider.config.overridden_by(settings_file) if settings_file else provider.config
    allow = allow or (str(make_folder(f"{data.resolve()}-files")),)
    logging.getLogger("cumulon.service").addHandler(logging.StreamHandler())
    with serving(data, allow, provider, config, **server_options) as server:
        click.echo(f"Serving at {server.url}. Jobs may use {', '.join(allow)}")
        if server_options["allow_code"]:
            click.echo("Its users may run their own code on the nodes, and that is not confined.")
        if max_total_cost is not None:
            spent = format_dollars(server.records.total_cost())
            click.echo(f"It has spent {spent} of {format_dollars(max_total_cost)}.")
        if server.new_token_file:
            click.echo(f"The first user's token is in {server.new_token_file}")
        server.wait()


@queue.command()
@click.argument("file", type=ANY_PATH)
@settings_option
@click.option(
    "--out", metavar="DIR", required=True, help="An allowed folder or URL, for the outputs."
)
@format_option
@click.option("--priority", help="low, normal or high; or 0, 1, 2.  [default: normal]")
@click.option("--deadline", help="From now: 2h, 90m. It is refused if it cannot be promised.")
@click.option("--name", help="[default: the file's]")
@click.option("--wait", is_flag=True, help="Until the job ends. Exits with 1 unless it is done.")
@json_option
def submit(
    file: Path,
    settings: tuple[str, ...],
    out: str,
    deadline: str | None,
    name: str | None,
    wait: bool,
    as_json: bool,
    **job_options: Any,
) -> None:
    """Queue a program, and be told when it will finish.

    Example: cumulon queue submit examples/rsvd.py --set path=A.npy --out results --wait
    """
    from cumulon.optimizer.durations import parse_hours

    client = _client()
    if deadline is not None:
        job_options["deadline_seconds"] = SECONDS_PER_HOUR * parse_hours("the deadline", deadline)
    job = client.submit(
        load_program(file, settings, is_planning=True), name or file.name, out, **given(job_options)
    )
    if wait:
        if not as_json:
            _show_job(job, as_json)
        job = client.wait(job["id"], lambda cause: click.echo(f"The job is {cause}.", err=True))
    _show_job(job, as_json)
    if wait and job["state"] != "done":
        raise RunError(f"job {job['id']} is not done: {job['error'] or job['state']}")


@queue.command()
@click.argument("job", metavar="[ID]", type=_NUMBER, required=False)
@json_option
def status(job: int | None, as_json: bool) -> None:
    """Show one job, or all unfinished ones and the last 100 others.

    Example: cumulon queue status 12
    """
    from cumulon.reports.text.terminal import show, table

    client = _client()
    if job is not None:
        _show_job(client.status(job), as_json)
    elif as_json:
        print_json({"jobs": client.jobs()})
    else:
        rows = [
            [str(each[key]) for key in ("id", "name", "user", "priority", "state")]
            + [
                _local_time(each["promised_finish"]),
                _local_time(each["finished"]),
                _cost(each),
            ]
            for each in client.jobs()
        ]
        columns = "Job", "Name", "User", "Priority", "State", "Promised", "Finished", "Cost"
        show(table(columns, rows, right=(0, 7)) if rows else "The queue has had no job.")


@queue.command()
@click.argument("job", metavar="ID", type=_NUMBER)
@json_option
def cancel(job: int, as_json: bool) -> None:
    """Cancel a job of your own. The user admin may cancel any.

    Example: cumulon queue cancel 12
    """
    _show_job(_client().cancel(job), as_json)


@queue.command()
@click.argument("name")
@data_option
@database_option
@click.option("--remove", is_flag=True, help="Take the user's token away instead.")
def user(name: str, data: Path, database: str | None, remove: bool) -> None:
    """Print a new token for a user. Run it on the server's computer; it replaces any earlier one.

    Example: cumulon queue user ranking-team --data queue
    """
    _require_server(database)
    from cumulon.service.storage import users
    from cumulon.service.storage.data_folder import DATABASE
    from cumulon.service.storage.database import open_database

    if not (data.is_dir() if database else (data / DATABASE).exists()):
        raise BadValueError(f"there is no queue in {data}; give the server's --data and --database")
    with open_database(data, database, serves=False) as sessions:
        if remove:
            users.remove_user(sessions, name)
        else:
            click.echo(users.give_token(sessions, name))


def _client() -> "Client":
    from cumulon.service.client import Client

    return Client.from_environment(DEFAULT_PORT)


def _require_server(database: str | None) -> None:
    packages = [*_PACKAGES, "psycopg"] if database else _PACKAGES
    require_extra("server", *packages)


def _show_job(job: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    when = f"promised by {_local_time(job['promised_finish'])}"
    if job["finished"]:
        when = f"at {_local_time(job['finished'])}; {when}. It has cost {_cost(job)}"
    click.echo(f"Job {job['id']}, {job['name']}: {job['state']}, {when}.")
    for line in [*(f"{name}: {path}" for name, path in job["outputs"].items()), job["error"]]:
        if line:
            click.echo(line)
    for warning in job["warnings"]:
        click.echo(f"Warning: {warning}", err=True)


def _cost(job: dict[str, Any]) -> str:
    return format_dollars(job["cost"]) + ("" if job.get("cost_is_final", True) else " so far")


def _local_time(stamp: str | None) -> str:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M:%S %Z}" if stamp else ""
