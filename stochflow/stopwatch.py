"""How long did each step take? The experiments that compare methods at equal time ask this."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

laps: dict[str, list[float]] = defaultdict(list)  # seconds, for each kind of work that this process has done


@contextmanager
def lap(label: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    laps[label].append(time.perf_counter() - began)
