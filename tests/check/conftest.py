import pytest

from deviceapi_check._run import Run
from deviceapi_server.config.settings import Settings
from tests.support.gpu_machine import GpuMachine, build_libraries


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return build_libraries(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def machine(processes, libraries):
    return GpuMachine(processes, libraries)


@pytest.fixture
def check(machine, monkeypatch):
    """Runs the checks in this process, and returns each one's results."""

    async def run():
        for name, value in machine.variables.items():
            monkeypatch.setenv(name, value)
        settings = Settings(container_driver_root=str(machine.root), kernel_log=machine.kernel_log)
        results = {}
        async for result in Run(settings, 60, records=False).results():
            results.setdefault(result.check, []).append(result)
        return results

    return run
