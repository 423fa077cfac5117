"""The flags that do not determine a run's result."""

from dataclasses import dataclass

from fixmatch_boss.config.declarations import (
    NON_NEGATIVE,
    allow_choices,
    allow_range,
    declare_setting,
)


@dataclass(frozen=True)
class RuntimeOptions:
    """Paths and execution options, which may change when a run resumes."""

    labeled: str = declare_setting(
        "Your labeled items: class directories, or a table of path or text, and label."
    )
    unlabeled: str = declare_setting(
        "Your pool: a directory of images or .txt files, or a table of texts."
    )
    test: str = declare_setting("Labeled items to evaluate on.")
    path_column: str = declare_setting("The table column of the file paths.")
    label_column: str = declare_setting("The table column of the labels.")
    replace_labels: bool = declare_setting(
        "With --from, use only --labeled, not the earlier run's labels too."
    )
    train_dir: str = declare_setting("The run directory. Default: one under experiments/.")
    from_run: str = declare_setting(
        "A finished run to start from. Its flags and items are the defaults."
    )
    data_dir: str = declare_setting("The benchmark directory. Default: $ML_DATA, else data/.")
    cache_dir: str = declare_setting(
        "The cache of decoded images and embeddings. Default: the user's cache directory."
    )
    strategy: str = declare_setting(
        "auto uses every local GPU, and the workers that TF_CONFIG or Slurm names.",
        allow_choices("auto", "mirrored", "multi_worker"),
    )
    precision: str = declare_setting(
        "auto is int8 for a pretrained backbone, and from scratch bfloat16 where the hardware "
        "makes that faster.",
        allow_choices("auto", "float32", "bfloat16", "int8"),
    )
    steps_per_call: int = declare_setting(
        "Training steps per graph call. Default: 16 on a GPU, else 1.", allow_range(1, 256)
    )
    deterministic: bool = declare_setting(
        "Use only deterministic kernels. On a GPU they are slower."
    )


@dataclass(frozen=True)
class CommandOptions:
    """The flags of the commands other than `train`."""

    prototypes: str = declare_setting(
        "Your own prototypes: training indices, in the order of the classes."
    )
    classes: int = declare_setting("The expected number of classes.", allow_range(2, 5000))
    count: int = declare_setting("The number of items to label.", allow_range(1, 5000))
    answers: str = declare_setting("The audit's sample with your labels, as a CSV.")
    target_precision: float = declare_setting(
        "Certify a threshold above which this fraction of predictions is right.",
        ((lambda value: 0 < value < 1), "above 0 and below 1"),
    )
    target_recall: str = declare_setting(
        "CLASS:R. Certify a threshold that finds the fraction R of CLASS. Without --answers, "
        "draw a sample by that class's probability."
    )
    dry_run: bool = declare_setting("Print each run's command, and run none.")
    only: str = declare_setting("Run only the cells whose name, `row, column`, contains this text.")
    runs: int = declare_setting(
        "Run only this many of each cell's seeds; 0 just prints.", NON_NEGATIVE
    )
    imagenet: str = declare_setting("A copy of ImageNet, with train/CLASS/ and val/CLASS/.")
    min_confidence: float = declare_setting(
        "Items below this confidence are not accepted. Default: the audit's threshold, else 0.9.",
        allow_range(0, 1),
    )
    probabilities: bool = declare_setting("Add a column with each class's probability.")
    link: bool = declare_setting("Make symbolic links, not copies.")
    project: str = declare_setting("The directory in which the app stores labels and runs.")
    host: str = declare_setting("The address that serve listens on. Default: 127.0.0.1.")
    port: int = declare_setting(
        "The port. Default: 8000 for serve, and any free one for label.", allow_range(0, 65535)
    )
    browser: bool = declare_setting("Whether to open the app in a browser. Default: yes.")
    out: str = declare_setting("The output path.")
    format: str = declare_setting(
        "The exported model's format.", allow_choices("saved_model", "litert", "onnx", "keras")
    )
