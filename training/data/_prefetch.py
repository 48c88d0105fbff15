"""Computing items ahead of their use, in Grain's threads."""

import threading
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")


def prefetch_map(f: Callable[[int], T], numbers: range, threads: int) -> Generator[T, None, None]:
    """Yields ``map(f, numbers)``, computed a few items ahead.

    An error is raised when its item is reached. Closing the generator stops the threads.
    """
    import grain

    workers = set()

    def work(number: int) -> T:
        workers.add(threading.current_thread())
        return f(number)

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    source = grain.MapDataset.range(numbers.start, numbers.stop, numbers.step)
    items = iter(source.map(work).to_iter_dataset(options))
    try:
        yield from items
    finally:
        items.close()
        # Grain does not join its threads. The garbage collector may run this in one of them.
        for worker in workers - {threading.current_thread()}:
            worker.join()
