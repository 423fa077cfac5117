"""What the fork server imports. It must run no operation: TensorFlow's threads would not fork."""

import importlib

import compilation

compilation.import_tensorflow()
for name in "cli.main", "pipelines.train", "pipelines.scratch", "pipelines.finetune":
    importlib.import_module(f"fixmatch_boss.{name}")
