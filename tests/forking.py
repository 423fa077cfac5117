"""Processes that are forked from one that has imported TensorFlow, which takes seconds."""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import compilation

_CONTEXT = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
_CONTEXT.set_forkserver_preload(["forking_preload"])


class ForkedProcess:
    """Calls `function` with further `environment` variables. The methods are those of Popen."""

    def __init__(self, function, *arguments, **environment):
        self._directory = tempfile.TemporaryDirectory()
        self._output_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        self._process = _CONTEXT.Process(
            target=_call_function,
            args=(
                function,
                arguments,
                os.environ | environment,
                compilation.options,
                self._output_paths,
            ),
            daemon=True,
        )
        # The server starts with the first process, and takes its import path from the environment.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self, timeout=120):
        self._process.join(timeout)
        assert self.returncode is not None, f"The process did not exit within {timeout} s."
        return self.returncode

    def communicate(self):
        self.wait()
        return tuple(path.read_text("utf-8") for path in self._output_paths)


def fork_cli(*arguments, **environment):
    """Start a command that needs TensorFlow."""
    from fixmatch_boss.cli.main import main

    return ForkedProcess(main, list(map(str, arguments)), **environment)


def _call_function(function, arguments, environment, options, output_paths):
    # In a shell's background job SIGINT is ignored, and the fork server inherits that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    compilation.set_options(**options)
    os.environ.update(environment)
    for stream, path in zip((sys.stdout, sys.stderr), output_paths, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()  # TensorFlow leaves its cluster here, and a forked process skips it
