"""Runs pydantic-ai agents in workflows. It needs the extra `perdure[pydantic-ai]`."""

from perdure.integrations.pydantic_ai.approvals import ToolApprovals, ToolCall
from perdure.integrations.pydantic_ai.durability import PerdureDurability

__all__ = ["PerdureDurability", "ToolApprovals", "ToolCall"]
