import contextlib
import functools
import gc
import os
import signal
import subprocess
from unittest import mock

import pytest
from workspaces import checked, environment

import evaluator
from agent.commands import cli


def pytest_collection_modifyitems(items):
    if evaluator.detect_machine("sm_90").gpu:
        marker, reason = "no_gpu", "tests what happens without a GPU, and this machine has one"
    else:
        marker, reason = "gpu", "needs an NVIDIA GPU"
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def scripted_times_stay_out_of_the_users_cache(tmp_path_factory, monkeypatch):
    folder = functools.cache(lambda: tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr("agent.judging.baselines.cache_folder", folder)


@pytest.fixture(scope="session")
def executor():
    """One for all tests, since starting it takes seconds."""
    with evaluator.LocalExecutor() as warm:
        warm.machine()
        yield warm


@pytest.fixture
def warm_agent(executor, capfd):
    """As `workspaces.agent`, but in this process and with the shared evaluator. Keep a cold test of each command."""

    def run(folder, *args, expect=0, **env):
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            patch.chdir(folder)
            patch.setattr("sys.argv", ["agent", *map(str, args)])
            patch.setattr(executor, "close", lambda: None)
            for start in ("LocalExecutor", "local_cards"):
                patch.setattr(f"agent.commands.shared.{start}", lambda *_: executor)
            stack.enter_context(mock.patch.dict(os.environ, environment(**env), clear=True))
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number))
            stack.callback(gc.enable)  # `log` turns it off
            capfd.readouterr()
            with pytest.raises(SystemExit) as ended:
                cli.main()
        return checked(subprocess.CompletedProcess(args, ended.value.code, *capfd.readouterr()), expect)

    return run
