"""A pytest plugin that skips what this system cannot run. Tests may import any package, and are skipped without it."""

import re
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

from glassgpt import GlassGPTError

TINY_TABLE = 10**7  # numbers in a token table; those of published models are larger


def pytest_addoption(parser):
    parser.addoption("--all-packages", action="store_true", help="fail a test whose package is missing, not skip it")
    parser.addoption("--tiny-only", action="store_true", help="skip a test when it runs a published model")


def pytest_configure(config):
    if config.getoption("--tiny-only"):
        config.addinivalue_line("usefixtures", "tiny_only")


def wanted_package(error):
    """The package that an import, or `errors.require`, did not find."""
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name:
        return error.name.partition(".")[0]
    if isinstance(error, GlassGPTError) and (found := re.search(r"needs (\w+): .*pip install", str(error))):
        return found[1]
    return None


@contextmanager
def skipping_if_missing(config):
    try:
        yield
    except Exception as error:
        package = wanted_package(error)
        if package and find_spec(package) is None and not config.getoption("--all-packages"):
            pytest.skip(f"needs {package}")
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_if_missing(self.config):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with skipping_if_missing(item.config):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with skipping_if_missing(item.config):
        return (yield)


@pytest.fixture(scope="session")
def tiny_only():
    """It cannot skip from a server's thread, so tests that serve a published model have to be left out by name."""
    from glassgpt.cpu.engine import Engine

    describe = Engine.describe  # the first step of every pass

    def describe_if_tiny(engine, *arguments):
        config = engine.workspace.config
        if config.vocab_size * config.emb_dim > TINY_TABLE:
            pytest.skip("runs a published model")
        return describe(engine, *arguments)

    with mock.patch.object(Engine, "describe", describe_if_tiny):
        yield
