"""Export a run's compiled step as StableHLO, with its data, for run_exported.py on another host.

Arrays go to `arrays/` beside OUT, named by their hash, so runs share them. A pretraining stage is
exported beside OUT as a run of its own, which runs on the same pool share too.
"""

import argparse
import gzip
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from array_store import save_array
from common import build_pipeline

INFERENCE_BATCH_SIZE = 250


def export(
    run_directory: Path, settings: dict[str, Any], bfloat16: bool, check_steps: int = 0
) -> None:
    """Export the run of `train(**settings)`, with TensorFlow's first `check_steps` losses."""
    precision = "bfloat16" if bfloat16 else "float32"
    request, pipeline = build_pipeline(xla=True, precision=precision, **settings)
    import tensorflow as tf

    from fixmatch_boss.pipelines import pretraining
    from fixmatch_boss.trainers.teacher_predictions import TeacherPredictions

    splits, run_settings = pipeline.splits, request.settings
    if run_settings.self_train or "test" not in splits.held_out:
        raise SystemExit("An exported run needs a test set, and cannot have self_train.")
    test = splits.held_out["test"]
    manifest = {
        "classes": splits.classes,
        "test": save_array(test.inputs[:], run_directory),
        "test_labels": save_array(test.labels, run_directory),
    }
    teacher = None
    if run_settings.pretrain_epochs:
        stage = pretraining.create_pretraining_stage(
            run_settings, splits.pool, pipeline.execution, request.cache_dir
        )
        name = f"pretraining-{hashlib.sha256(stage.cache[1].encode()).hexdigest()[:10]}"
        manifest["pretraining"] = name
        if not (run_directory.parent / name / "manifest.json").exists():
            embed = pretraining.build_embedding_function(run_settings, splits.pool.shape)
            export_stage(
                run_directory.parent / name, stage.build_trainer(None), embed, {}, check_steps
            )
        if run_settings.guide:  # a placeholder, which the host replaces
            teacher = TeacherPredictions(*np.zeros((2, len(splits.pool))))
    elif run_settings.guide:
        teacher = pipeline.teacher.predictions
    trainer = pipeline.create_trainer(run_settings, splits.labeled, teacher)
    if run_settings.pretrain_epochs:  # the host replaces these too, and zeros compress
        network, check_steps = trainer.network, 0
        manifest["feature_weight_count"] = network.feature_weight_count
        network.load_initial_weights(
            tf.zeros([network.feature_weight_count]), network.initial_statistics
        )
    export_stage(run_directory, trainer, trainer.predict_probabilities, manifest, check_steps)


def export_stage(
    directory: Path, trainer: Any, infer: Any, manifest: dict[str, Any], check_steps: int
) -> None:
    """Write the programs of `trainer` and `infer(weights, statistics, images)`, and `manifest`."""
    import tensorflow as tf

    from fixmatch_boss.trainers.checkpoints import flatten_state

    directory.mkdir(parents=True, exist_ok=True)
    constants = {}
    state = trainer.create_initial_state()
    # Random initial weights need no precision, and zero bits compress.
    rounded = tf.cast(tf.cast(state["weights"], tf.bfloat16), tf.float32)
    state |= {"weights": rounded, "average": rounded}
    batch = tf.nest.map_structure(tf.constant, trainer.batches.get_batch(0))

    def write_program(name: str, function: Any, *inputs: Any) -> None:
        text = function.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
        (directory / f"{name}.mlir.gz").write_bytes(gzip.compress(text.encode(), 3))
        captured = function.get_concrete_function(*inputs).captured_inputs
        constants[name] = [save_array(tensor, directory) for tensor in captured]

    phases = [trainer.phase(step) for step in range(trainer.settings.steps)]
    distinct_phases = list(dict.fromkeys(phases))
    for index, phase in enumerate(distinct_phases):
        write_program(f"step{index}", trainer.compiled_step, state, batch, phase)
    images = tf.constant(trainer.pool[np.zeros(INFERENCE_BATCH_SIZE, int)])
    compiled_infer = tf.function(infer, jit_compile=True, autograph=False)
    write_program("infer", compiled_infer, state["average"], state["statistics"], images)
    _, metrics = trainer.compiled_step.get_concrete_function(
        state, batch, phases[0]
    ).structured_outputs
    manifest = manifest | {
        "settings": trainer.settings.to_dict(),
        "batch_sizes": trainer.batch_sizes,
        "inference_batch_size": INFERENCE_BATCH_SIZE,
        "constants": constants,
        "state": {name: save_array(x, directory) for name, x in flatten_state(state).items()},
        "metrics": list(flatten_state(metrics)),
        "phases": save_array(list(map(distinct_phases.index, phases)), directory),
        "labeled": save_array(trainer.labeled.inputs[:], directory),
        "labels": save_array(trainer.labeled.labels, directory),
        "pool": save_array(trainer.pool[:], directory),
        "losses": [],
    }
    for step, phase in enumerate(phases[:check_steps]):
        state, metrics = trainer.compiled_step(state, trainer.batches.get_batch(step), phase)
        manifest["losses"].append(float(metrics["loss"]))
    (directory / "manifest.json").write_text(json.dumps(manifest))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--settings", type=json.loads, default={}, help="train's flags, as JSON")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--check_steps", type=int, default=0, help="record this many losses")
    options = parser.parse_args()
    settings = {"dataset": "cifar10p.3@10-1"} | options.settings
    export(options.out, settings, options.bfloat16, options.check_steps)


if __name__ == "__main__":
    main()
