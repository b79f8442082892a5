async def read_items(handle, name="tokens", **options):
    return [item async for item in handle.read_stream(name, **options)]


async def read_values(handle, name="tokens", **options):
    """A reset appears as the negative of its count."""
    return [get_value(item) for item in await read_items(handle, name, **options)]


async def take_values(items, count):
    return [get_value(await anext(items)) for _ in range(count)]


def get_value(item):
    return -item.discard_count if item.is_reset else item.value
