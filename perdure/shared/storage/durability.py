"""The result of a store's durability check, and its effect on a coordinator's start."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from perdure.shared.errors import SettingsError

logger = logging.getLogger("perdure")


class DurabilityRisk(NamedTuple):
    message: str
    fix: str
    is_fatal: bool = True  # a coordinator does not run with it, unless `accept_data_loss`

    def __str__(self) -> str:
        fix = self.fix[0].upper() + self.fix[1:]
        override = ", or accept the risk with PERDURE_ACCEPT_DATA_LOSS=true" * self.is_fatal
        return f"{self.message}. {fix}{override}"


def reject_fatal_risks(risks: Iterable[DurabilityRisk], accept_data_loss: bool) -> None:
    """Raises `SettingsError` for a fatal risk, unless `accept_data_loss`. Logs the others."""
    for risk in risks:
        if risk.is_fatal and not accept_data_loss:
            raise SettingsError(str(risk))
        logger.warning("%s", risk.message if accept_data_loss else risk)
