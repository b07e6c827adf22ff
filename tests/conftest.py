import collections
import gc
import random

import pytest

_SWEEP_SHARE, _MOST_KEPT = 5, 12  # one case in so many, up to so many


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="run every case of the long sweeps")


def pytest_collection_modifyitems(config, items):
    """A test marked `sweep` keeps a seeded share of its cases, and those that it names."""
    gc.freeze()  # PyTorch and TVM are loaded by now, and each full collection would walk them
    sweeps = collections.defaultdict(list)
    for item in items:
        # A GPU is too rare to run only a share on, and without one its cases cost nothing.
        whole = config.getoption("sweeps") or "real_gpu" in item.name
        if item.get_closest_marker("sweep") and not whole:
            sweeps[item.path, item.originalname].append(item)
    dropped = set()
    for cases in sweeps.values():
        kept = random.Random(0).sample(cases, min(-(-len(cases) // _SWEEP_SHARE), _MOST_KEPT))
        always = cases[0].get_closest_marker("sweep").args
        dropped |= {case for case in cases if case not in kept and case.callspec.id not in always}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps the tests away from the user's compiled kernels, and from last run's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TE_ADJOINT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
