"""Passes arguments to Lua, and builds the compare-and-swap of a hash field."""

import msgpack

from perdure.shared.storage.stores.redis_node import Command

SWAP_SCRIPT = b"""#!lua flags=allow-oom
local swap = cmsgpack.unpack(ARGV[1])
if redis.call('HGET', KEYS[1], swap[1]) ~= swap[2] then return 0 end
if swap[3] then redis.call('HSET', KEYS[1], swap[1], swap[3])
else redis.call('HDEL', KEYS[1], swap[1]) end
return 1"""


def pack_for_lua(value: object) -> bytes:
    """Encodes bytes as msgpack strings, because Lua's decoder lacks the binary type."""
    packed: bytes = msgpack.packb(value, use_bin_type=False)
    return packed


def build_swap_command(key: str, name: str, expected: bytes | None, value: bytes | None) -> Command:
    # Lua sees an absent field as false.
    values = [False if item is None else item for item in (expected, value)]
    return "EVAL", SWAP_SCRIPT, 1, key, pack_for_lua([name, *values])
