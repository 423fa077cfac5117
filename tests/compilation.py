"""Turn off Grappler, and XLA for the views. On tiny models they take longer than the training.

The fixtures `enable_grappler` and `enable_compilation` turn them on again.
"""

import gc
import sys

from libml.distributed import runtime

options = {"grappler": False, "xla": False}
_is_xla_supported, _import_tensorflow = runtime.is_xla_supported, runtime.import_tensorflow


def set_options(**changes):
    options.update(changes)
    if tf := sys.modules.get("tensorflow"):
        tf.config.optimizer.set_experimental_options(
            {"disable_meta_optimizer": not options["grappler"]}
        )


def import_tensorflow():
    _import_tensorflow()
    set_options()


# Modules import these by name, so this must precede them.
runtime.is_xla_supported = lambda: options["xla"] and _is_xla_supported()
runtime.import_tensorflow = import_tensorflow
gc.set_threshold(100_000)  # tracing creates millions of objects, which slow each collection
