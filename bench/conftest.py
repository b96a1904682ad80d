"""`pytest bench --benchmark-only`: collects every race and prints the tables."""

import pytest

from .harness import measure
from .table import markdown, speed_table
from .timing import seconds_per_call

_groups, _reports = {}, {}


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="also time the torch.compile rivals (slow)")


@pytest.fixture
def compiled(request):
    return request.config.getoption("--compiled")


@pytest.fixture
def compete(benchmark):
    """`compete(title, name, flops, ours, stock, device)` adds a line to the table and returns its result."""

    def run(title, name, flops, ours, stock, device="cpu", **timing):
        result = measure(name, flops, ours, stock, device, **timing)
        _groups.setdefault(title, []).append(result)
        benchmark.extra_info.update(ratio=result.ratio, seconds=result.times)
        benchmark.pedantic(seconds_per_call, (ours["ours"], 1, device), rounds=3)
        return result

    return run


@pytest.fixture
def report():
    """`report(title, row)` adds a dict to a table of its own."""
    return lambda title, row: _reports.setdefault(title, []).append(row)


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter, config):
    config._benchmarksession.quiet = True  # its table has no rivals; --benchmark-json still works
    yield
    if _groups:
        rivals = "eager and compiled" if config.getoption("--compiled") else "eager only; see --compiled"
        terminalreporter.section(f"against the fastest stock form ({rivals})")
        terminalreporter.write_line(speed_table(_groups))
    for title, rows in _reports.items():
        terminalreporter.section(title)
        terminalreporter.write_line(markdown(rows))
