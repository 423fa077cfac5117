import functools
import importlib.abc
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import compilation
import pytest
from hypothesis import settings
from image_fixtures import write_dinov2, write_image_dataset
from text_fixtures import write_bert, write_text_dataset
from threadpoolctl import threadpool_limits

import fixmatch_boss
from libml.backbones import catalog
from libml.data.dataset import open_dataset
from libml.distributed.runtime import start_tensorflow

# XLA compilation dominates these tiny steps, so subprocesses share a compilation cache.
XLA_CACHE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.setdefault(
    "TF_XLA_FLAGS", f"--tf_xla_persistent_cache_directory={XLA_CACHE_DIRECTORY.name}"
)
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# On arrays this small, extra threads only spin and compete with the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
threadpool_limits(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each subprocess compiles the source again
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
ROOT = Path(__file__).parent.parent


class TensorFlowImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Route the first import of TensorFlow or Keras through `start_tensorflow`.

    Tests that import either, however indirectly, get the product's process settings. Other tests
    do not pay for the import.
    """

    def find_spec(self, name, path, target=None):
        is_hooked = name in ("tensorflow", "keras")
        return importlib.util.spec_from_loader(name, self) if is_hooked else None

    def exec_module(self, module):
        sys.meta_path.remove(self)
        del sys.modules[module.__name__]  # the import statement returns whatever replaces it
        start_tensorflow()
        importlib.import_module(module.__name__)


sys.meta_path.insert(0, TensorFlowImportHook())


@pytest.fixture(scope="session", autouse=True)
def isolate_directories(tmp_path_factory):
    """Keep tests out of the user's data, cache and working directories."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ML_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("FIXMATCH_BOSS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHON", sys.executable)
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture
def enable_grappler():
    """Optimize graphs as the product does, here and in forked processes."""
    compilation.set_options(grappler=True)
    yield
    compilation.set_options(grappler=False)


@pytest.fixture
def enable_compilation(enable_grappler):
    """Use XLA too."""
    compilation.set_options(xla=True)
    yield
    compilation.set_options(xla=False)


@pytest.fixture
def run_eagerly():
    """Skip tracing, which takes as long as five eager steps. Other tests trace the same code."""
    import tensorflow as tf

    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process and returns a CompletedProcess."""
    from fixmatch_boss.cli.main import main

    def run_cli(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run_cli


@pytest.fixture(scope="session")
def launch_cli():
    """A function that starts a command in a subprocess and returns its Popen."""

    def start_process(*arguments, **environment):
        command = [sys.executable, ROOT / "fixmatch_boss.py", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # In a shell's background job SIGINT is ignored, and the child would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return subprocess.Popen(command, env=os.environ | environment, **pipes)

    return start_process


@pytest.fixture(scope="module")
def browser():
    """Chromium, which a module's tests share, since it takes a second to start."""
    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (path := next(filter(None, paths), None)):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A Chromium page. A JavaScript error or a request to a remote host fails the test."""
    with browser.new_context() as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        local_prefixes = "file:", "data:", "http://127.0.0.1:"
        context.on("request", lambda r: r.url.startswith(local_prefixes) or errors.append(r.url))
        context.set_default_timeout(20_000)
        yield context.new_page()
    assert not errors


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Image directories, with settings that train quickly in either pipeline."""
    directory = tmp_path_factory.mktemp("job")
    truth = write_image_dataset(directory)
    images = {name: directory / name for name in ("labeled", "unlabeled", "test")}
    backbone = write_dinov2(tmp_path_factory.mktemp("backbone"))
    return SimpleNamespace(
        directory=directory,
        truth=truth,
        images=images,
        pretrained={"arch": backbone, "image_size": 28},
        scratch={"arch": "small", "filters": 4, "scales": 2, "image_size": 8, "train_kimg": 1},
    )


@pytest.fixture(scope="session")
def get_run(job, tmp_path_factory):
    """A function that returns the "pretrained" or "scratch" run, trained on first use."""

    @functools.cache
    def get_run(pipeline):
        settings = job.images | getattr(job, pipeline)
        return fixmatch_boss.train(train_dir=tmp_path_factory.mktemp(pipeline), **settings)

    return get_run


@pytest.fixture(scope="session")
def text_job(tmp_path_factory):
    tables, truth = write_text_dataset(tmp_path_factory.mktemp("texts"))
    arch = write_bert(tmp_path_factory.mktemp("bert"))
    return SimpleNamespace(flags=tables | {"arch": arch}, arch=arch, truth=truth)


@pytest.fixture(scope="session")
def text_run(text_job, tmp_path_factory):
    return fixmatch_boss.train(train_dir=tmp_path_factory.mktemp("text-run"), **text_job.flags)


@pytest.fixture(params=["pretrained", "scratch"])
def trained_run(request, get_run):
    return get_run(request.param)


@pytest.fixture
def app_setup(job, tmp_path, monkeypatch):
    """The app's settings on a copy of the pool, with each item's true class."""
    monkeypatch.setattr(catalog, "DEFAULT_IMAGE_SIZE", 28)
    pool = shutil.copytree(job.images["unlabeled"], tmp_path / "unlabeled")
    app_settings = {
        "directory": tmp_path / "project",
        "unlabeled": pool,
        "arch": job.pretrained["arch"],
    }
    return app_settings, [job.truth[name] for name in open_dataset(pool).names]


@pytest.fixture
def address(app_setup, job):
    """The address of an app that has one imported label per class, and has made predictions."""
    from app_helpers import call_api, serve_project, wait_until  # imports Playwright

    with serve_project(**app_setup[0], labeled=job.images["labeled"]) as address:
        wait_until(lambda: call_api(address, "state")["quality"])
        yield address
