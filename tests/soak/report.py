"""The figures and the violations of a run, in bounded memory."""

from collections import Counter, defaultdict

_EXAMPLES = 3


class Report:
    def __init__(self):
        self.tables = defaultdict(lambda: defaultdict(Counter))
        self.violations = Counter()
        self._examples = defaultdict(list)

    def count(self, table, row, column, amount=1):
        self.tables[table][row][column] += amount

    def figure(self, table, row, column):
        return self.tables[table].get(row, {}).get(column, 0)

    def violation(self, check, detail):
        self.violations[check] += 1
        if len(self._examples[check]) < _EXAMPLES:
            self._examples[check].append(detail)

    def __str__(self):
        lines = []
        for title, rows in sorted(self.tables.items()):
            columns = sorted({column for row in rows.values() for column in row})
            lines.append(_line(title, columns))
            for name, row in sorted(rows.items()):
                lines.append(
                    _line(f"  {name}", [f"{row[c]:,}" if c in row else "-" for c in columns])
                )
        for check, count in self.violations.items():
            lines.append(f"VIOLATION ({count}): {check}")
            lines += [f"  {detail}" for detail in self._examples[check]]
        if not self.violations:
            lines.append("no violations")
        return "\n".join(lines)


def _line(name, cells):
    return f"{name:<32}" + "".join(f"{cell:>11}" for cell in cells)


def describe(error):
    """An error and its causes, on one line."""
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"{text} <- {describe(error.__cause__)}" if error.__cause__ else text
