"""The entry point of the process that `measure_in_subprocess` starts."""

import sys
from pathlib import Path

import msgspec

from benchmarks.systems import Measurement, NotInstalledError, System, measure_system

if __name__ == "__main__":
    arguments = msgspec.json.decode(sys.argv[1], type=tuple[System, list[str], float])
    try:
        measurement = measure_system(*arguments)
    except NotInstalledError as error:
        measurement = Measurement(f"SKIPPED, because {error}.", {})
    Path(sys.argv[2]).write_bytes(msgspec.json.encode(measurement))
