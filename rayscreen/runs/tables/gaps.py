"""Empty rows, which are taken out so that the table can be found, and then accounted for."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from rayscreen.runs.tables.table import Row


@dataclass
class Gap:
    """Consecutive empty rows of equally many fields."""

    first: int
    last: int
    width: int

    def goes_on(self, number: int, width: int) -> bool:
        return number == self.last + 1 and width == self.width


@dataclass
class Gaps:
    """With `are_data`, an empty row is a missing value: so it is for a model of one column."""

    are_data: bool
    _ahead: deque[Gap] = field(default_factory=deque)

    def take_out(self, rows: Iterator[Row]) -> Iterator[Row]:
        for number, cells in rows:
            if any(map(str.strip, cells)):
                yield number, cells
            elif self._ahead and self._ahead[-1].goes_on(number, len(cells)):
                self._ahead[-1].last = number
            else:
                self._ahead.append(Gap(number, number, len(cells)))

    def settle(self, rows: Iterator[Row], top: int, width: int, notes: list[str]) -> Iterator[Row]:
        """Put back the empty rows below row `top` that are data, and name the first of the rest.

        Predictions pasted beside the file would shift from that row on.
        """
        skipped = previous = 0
        for row in rows:
            while self._ahead and self._ahead[0].first < row[0]:
                gap = self._ahead.popleft()
                if self.are_data and gap.first > top and max(gap.width, 1) == width:
                    yield from _empty_rows(gap, width)
                elif previous:
                    skipped = skipped or gap.first
            previous = row[0]
            yield row
        # At the end, a line must show its one empty field, as "" does, to count.
        if self.are_data and self._ahead and self._ahead[0].width == width == 1:
            yield from _empty_rows(self._ahead[0], width)
        if skipped:
            notes.append(f"Skipped empty rows among the data, the first at row {skipped}.")


def _empty_rows(gap: Gap, width: int) -> Iterator[Row]:
    return ((number, [""] * width) for number in range(gap.first, gap.last + 1))
