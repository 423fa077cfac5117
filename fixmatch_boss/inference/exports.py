"""Exporting a predictor to formats that run without this package."""

from pathlib import Path

from fixmatch_boss.inference.head_predictor import HeadPredictor
from fixmatch_boss.inference.predictor import Predictor
from libml.distributed.runtime import start_tensorflow
from libml.errors import UserError
from libml.io.files import hold_staging_directory, replace_path, write_text


def get_tokenizer_paths(out: Path, tokenizer_count: int) -> list[Path]:
    """Return the tokenizer files beside the export `out`, numbered like its inputs."""
    suffixes = (f"_{n}" if n else "" for n in range(tokenizer_count))
    return [out.with_name(f"{out.name}.tokenizer{suffix}.json") for suffix in suffixes]


def export_model(predictor: Predictor, export_format: str, out: Path) -> None:
    """Write `predictor` to the new path `out` in `export_format`, atomically."""
    if out.exists() and (out.is_file() or export_format != "saved_model" or any(out.iterdir())):
        raise UserError(f"{out} exists already. Choose another --out, or delete it.")
    tokenizer_paths = get_tokenizer_paths(out, len(predictor.tokenizers))
    for path, tokenizer in zip(tokenizer_paths, predictor.tokenizers, strict=True):
        # An identical file is left by an export that was killed just before it finished.
        if path.exists() and not (
            path.is_file() and path.read_bytes() == tokenizer.content.encode()
        ):
            raise UserError(f"{path} exists already. Choose another --out, or delete it.")
    with hold_staging_directory(out.parent, out, "export") as staging_directory:
        temporary_path = staging_directory / f"model.{export_format}"
        if export_format == "litert" and isinstance(predictor, HeadPredictor):
            temporary_path.write_bytes(predictor.build_litert_model())
        elif export_format == "onnx" and isinstance(predictor, HeadPredictor):
            temporary_path.write_bytes(predictor.build_onnx_model())
        else:
            start_tensorflow()
            from fixmatch_boss.inference.tensorflow_exports import write_with_tensorflow

            write_with_tensorflow(predictor, export_format, temporary_path)
        for path, tokenizer in zip(tokenizer_paths, predictor.tokenizers, strict=True):
            write_text(path, tokenizer.content)
        if out.exists():
            out.rmdir()
        replace_path(temporary_path, out)
