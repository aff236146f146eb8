"""A pytest plugin that ends a run with what was skipped, grouped by reason."""

from collections import Counter

import pytest

MOST_REASONS = 8


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    result = yield
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("skipped, by reason (-rs lists each test)")
    shown = reasons.most_common(MOST_REASONS)
    if rest := len(skipped) - sum(count for _, count in shown):
        shown.append((f"for {len(reasons) - len(shown)} other reasons", rest))
    for reason, count in shown:
        terminalreporter.line(f"{count:>6}  {reason}")
    return result
