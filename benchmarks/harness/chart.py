"""Renders bar charts as SVG.

The background is transparent and every color has enough contrast on both white and near-black,
because a page's theme can differ from the one that `prefers-color-scheme` reports to an image.
"""

import math
from dataclasses import dataclass
from html import escape

from benchmarks.harness.report import format_cell

TEXT_COLOR, BAR_COLOR, HIGHLIGHT_COLOR = "#757d87", "#8c959f", "#2f7be6"
PANEL_WIDTH, LABEL_WIDTH, MAX_BAR_WIDTH = 440, 180, 190
HEADING_HEIGHT, ROW_HEIGHT, PANEL_GAP = 46, 22, 18


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    highlighted: bool


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    bars: list[Bar]


def _render_panel(panel: Panel, left: int, top: int) -> str:
    elements = [
        f'<g transform="translate({left} {top})">',
        f'<text y="16" font-size="15" font-weight="bold">{escape(panel.title)}</text>',
        f'<text y="34">{escape(panel.unit)}</text>',
    ]
    max_value = max(bar.value for bar in panel.bars)
    for index, bar in enumerate(panel.bars):
        y = HEADING_HEIGHT + index * ROW_HEIGHT
        width = max(1, round(MAX_BAR_WIDTH * bar.value / max_value))
        color = HIGHLIGHT_COLOR if bar.highlighted else BAR_COLOR
        style = f' fill="{color}" font-weight="bold"' if bar.highlighted else ""
        attributes = f'y="{y + 12}"{style}'
        elements += [
            f"<text {attributes}>{escape(bar.label)}</text>",
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="15" fill="{color}"/>',
            f'<text x="{LABEL_WIDTH + width + 6}" {attributes}>{format_cell(bar.value)}</text>',
        ]
    return "\n".join([*elements, "</g>"])


def render_svg(panels: list[Panel]) -> str:
    """Renders two panels per row, each with its own linear scale from zero."""
    max_bar_count = max(len(panel.bars) for panel in panels)
    panel_height = HEADING_HEIGHT + ROW_HEIGHT * max_bar_count + PANEL_GAP
    width = PANEL_WIDTH * min(2, len(panels))
    height = panel_height * math.ceil(len(panels) / 2) - PANEL_GAP
    groups = (
        _render_panel(panel, PANEL_WIDTH * (index % 2), panel_height * (index // 2))
        for index, panel in enumerate(panels)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="13" fill="{TEXT_COLOR}">\n<title>Perdure and other engines</title>\n'
        + "\n".join(groups)
        + "\n</svg>\n"
    )
