import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """The folder of third-party models and data sets."""
    if not os.environ.get("BITTRUE_CORPUS"):
        pytest.skip("set BITTRUE_CORPUS to the folder of third-party models and data sets")
    return Path(os.environ["BITTRUE_CORPUS"]).resolve()
