"""A pytest plugin that skips what needs a package that is not installed, so that tests import as they please."""

import re
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from glassgpt import GlassGPTError

ALL_PACKAGES = "--all-packages"


def pytest_addoption(parser):
    parser.addoption(ALL_PACKAGES, action="store_true", help="fail a test whose package is missing, not skip it")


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
        if package and find_spec(package) is None and not config.getoption(ALL_PACKAGES):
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
