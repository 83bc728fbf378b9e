"""Splits a sequence into consecutive parts."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of up to `size` items. Users' functions get these, and are promised lists and not tuples."""
    return map(list, batched(items, size))


def by_halves[T, U](
    function: Callable[[Sequence[T]], U], items: Sequence[T], catching: type[Exception] = Exception
) -> Iterator[tuple[slice, U | Exception]]:
    """Calls `function` on the items, and bisects them after an error to find the single items that fail.

    Yields, in order, the slice of each part that succeeded with its result, and the slice of each item that failed with
    its error.
    """
    waiting = [slice(0, len(items))]
    while waiting:
        part = waiting.pop()
        try:
            result: U | Exception = function(items[part])
        except catching as error:
            if part.stop - part.start > 1:
                middle = (part.start + part.stop) // 2
                waiting += [slice(middle, part.stop), slice(part.start, middle)]
                continue
            result = error
        yield part, result


def even_parts(sizes: Sequence[int], budget: int, most_items: int | None = None) -> list[slice]:
    """Splits items into the fewest slices whose sizes fit the budget, keeping the largest slice as small as possible.

    An item that exceeds the budget gets a slice of its own.
    """

    def cut(limit: int) -> list[slice]:
        parts, first, total = [], 0, 0
        for index, size in enumerate(sizes):
            if index > first and (total + size > limit or index - first == most_items):
                parts.append(slice(first, index))
                first, total = index, 0
            total += size
        return [*parts, slice(first, len(sizes))]

    fewest = len(cut(budget))
    return cut(bisect_left(range(budget), True, key=lambda limit: len(cut(limit)) <= fewest))
