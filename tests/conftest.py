import os

import pytest
from devices import device  # noqa: F401
from gpu import driver, stand_in  # noqa: F401
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "driver" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
