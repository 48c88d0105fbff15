"""Work done ahead of its use, in Grain's threads."""

import threading
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")


def prefetched(make: Callable[[int], T], numbers: range, threads: int) -> Generator[T, None, None]:
    """``map(make, numbers)``, a few items ahead. An error is raised in its item's turn."""
    import grain

    workers = set()

    def work(number: int) -> T:
        workers.add(threading.current_thread())
        return make(number)

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    source = grain.MapDataset.range(numbers.start, numbers.stop, numbers.step)
    items = iter(source.map(work).to_iter_dataset(options))
    try:
        yield from items
    finally:
        items.close()
        # Grain does not wait for them. The garbage collector may close this from one of them.
        for worker in workers - {threading.current_thread()}:
            worker.join()
