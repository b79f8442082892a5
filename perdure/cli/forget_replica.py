"""`perdure forget-replica`, which lowers the count of Redis replicas that must confirm a commit."""

import click

from perdure.cli.base import command, load_settings
from perdure.cli.output import escape_text


@command("forget-replica")
@click.argument("addresses", metavar="HOST:PORT...", nargs=-1, required=True)
async def forget_replicas(addresses: tuple[str, ...]) -> None:
    """Resume work without Redis replicas that are permanently gone.

    It applies to every namespace on the server. Make sure first that these replicas cannot be
    promoted, because they will lack all later commits. A replica that connects is required again.
    """
    from perdure.shared.storage.stores.redis_topology import RedisTopology
    from perdure.shared.storage.stores.redis_url import parse_redis_url

    if not (url := load_settings().redis_url):
        raise click.UsageError("PERDURE_REDIS_URL is not set; only Redis has replicas to forget")
    topology = RedisTopology(parse_redis_url(url))
    try:
        statuses = {master: await master.read_status() for master in await topology.get_masters()}
        missing = {item for status in statuses.values() for item in status.missing_addresses}
        if unknown := set(addresses) - missing:
            raise click.ClickException(
                escape_text(
                    f"{min(unknown)} is not a missing replica; "
                    f"the missing replicas are: {', '.join(sorted(missing)) or 'none'}"
                )
            )
        for master, status in statuses.items():
            if set(addresses) & set(status.missing_addresses):
                required_count = await master.forget_replicas(addresses)
                click.echo(f"{master.name}: the required replica count is now {required_count}")
    finally:
        await topology.close()
