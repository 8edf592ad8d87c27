from tests.integrations.conftest import _no_telemetry, folder  # noqa: F401
