"""`perdure migrate`, which lets coordinators write the newest stored format."""

import click

from perdure.cli.base import command, connect, load_settings
from perdure.cli.output import escape_text, format_count


@command("migrate")
async def migrate_namespace() -> None:
    """Move a namespace to this release's stored format. Its roles can keep running.

    Upgrade every process first, clients included: an earlier release cannot open the namespace
    afterwards. It indexes the runs for search, packs the histories of closed runs in Redis, and can
    be interrupted and repeated.
    """
    from perdure.shared.storage.store_reader import FORMAT_VERSION, upgrade_store_format
    from perdure.starter.retention import migration
    from perdure.starter.visibility.cluster_status import ClusterStatus

    async with connect() as client:
        members = ClusterStatus(await client.rpc_client.request_status(optional=True))
        for member in members.list_workers():
            if member.role != "swf" and not member.build_id:
                problem = f"{member.role} {member.name} runs release 0.1.0; upgrade it first"
                raise click.ClickException(escape_text(problem))
        previous_format = await upgrade_store_format(client.store)
        if previous_format is None:
            raise click.ClickException(
                "this namespace has never been used; check PERDURE_NAMESPACE"
            )
        if previous_format == FORMAT_VERSION:
            click.echo(f"the namespace is already in format {FORMAT_VERSION}")
        else:
            click.echo(f"migrated the namespace from format {previous_format} to {FORMAT_VERSION}")
        if run_count := await migration.index_stored_runs(client.session):
            click.echo(f"indexed {format_count(run_count, 'run')} for search")
        # Only Redis packs histories. A coordinator does it, so one must be running.
        if load_settings().uses_services:
            packed_count = await migration.pack_closed_runs(client.session)
            click.echo(f"packed the histories of {format_count(packed_count, 'closed run')}")
        if archive := client.session.run_repository.archive:
            run_count = await migration.index_archived_runs(archive)
            click.echo(f"indexed {format_count(run_count, 'archived run')} for `perdure list`")
