"""`cumulon commit`"""

import click


@click.command()
@click.argument("draft")
@click.option("--overwrite", is_flag=True, help="Also replace folders that cumulon did not write.")
def commit(draft: str, overwrite: bool) -> None:
    """Save the outputs of a run whose commit to a URL failed.

    DRAFT is the URL that the run's error names.

    Example: cumulon commit s3://bucket/results/.cumulon-commit/drafts/0123456789ab
    """
    from cumulon.tiles.outputs.remote_outputs import commit_kept_draft

    for url in commit_kept_draft(draft, overwrite):
        click.echo(f"Saved {url}")
