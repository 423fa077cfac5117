"""Download a model's files into the Hugging Face cache, resuming interrupted weights."""

import logging
import re
from pathlib import Path
from typing import BinaryIO

import huggingface_hub

from libml.backbones.catalog import BackboneSpec
from libml.errors import ParameterError
from libml.io.download import resume_download

log = logging.getLogger(__name__)
# The HTTP library passes milliseconds to poll() as a 32-bit int.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


class MissingFileError(ParameterError):
    """A model's repository or directory does not contain the requested file."""


def find_cached_file(spec: BackboneSpec, file_name: str) -> Path | None:
    """Return the path of `file_name` in the Hugging Face cache, or None. Makes no request."""
    path = huggingface_hub.try_to_load_from_cache(
        spec.repository, file_name, revision=spec.revision
    )
    return Path(path) if isinstance(path, str) else None


def download_model_file(spec: BackboneSpec, file_name: str) -> Path:
    """Download `file_name` and return its path. Raise a ParameterError that names the cause."""
    # These import the HTTP library, which a cached model never needs.
    from huggingface_hub import constants, errors

    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":  # set by environment variables
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
    repository = spec.repository
    try:
        if file_name.endswith(".safetensors"):
            _download_blob(spec, file_name)
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=spec.revision))
    except errors.GatedRepoError:
        raise ParameterError(
            "`arch`=%s is a gated model. Request access at https://huggingface.co/%s, then set "
            "HF_TOKEN to an access token of that account.",
            *(repository, repository),
        ) from None
    except errors.RepositoryNotFoundError:
        raise ParameterError(
            "`arch`=%s is neither a directory nor a public Hugging Face repository. Check its "
            "spelling. For a private repository, set HF_TOKEN to an access token.",
            repository,
        ) from None
    except Exception as error:  # the HTTP library's exceptions do not derive from OSError
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            raise MissingFileError(
                "`arch`=%s does not contain the model's %s.", repository, file_name
            ) from None
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise ParameterError(
            "Could not download %s of %s (%s). Repeat the command to resume. Offline, save the "
            "files of https://huggingface.co/%s in a directory, and pass `arch`=DIRECTORY. For "
            "images, `arch`=small trains from scratch.",
            *(file_name, repository, reason, repository),
        ) from None


def _download_blob(spec: BackboneSpec, file_name: str) -> None:
    """Put the content of `file_name` in the cache's blobs, where `hf_hub_download` links to it.

    `hf_hub_download` itself writes to a new temporary file in each call, so it cannot resume.
    """
    from huggingface_hub import constants, file_download, utils

    url = huggingface_hub.hf_hub_url(spec.repository, file_name, revision=spec.revision)
    metadata = huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    size = f" ({metadata.size / 1e6:,.0f} MB)" if metadata.size else ""
    log.info("Downloading %s of %s%s from Hugging Face, once.", file_name, spec.repository, size)
    # A large file's ETag is its SHA-256. Without one, a resumed file could not be verified.
    if not re.fullmatch("[0-9a-f]{64}", checksum := metadata.etag or ""):
        return

    def append_remainder(file: BinaryIO) -> None:
        if metadata.size and file.tell() > metadata.size:
            return  # the checksum fails, which deletes the partial file
        file_download.http_get(
            url,
            file,
            resume_size=file.tell(),
            headers=utils.build_hf_headers(),
            expected_size=metadata.size,
            displayed_filename=file_name,
        )

    directory_name = file_download.repo_folder_name(repo_id=spec.repository, repo_type="model")
    path = Path(constants.HF_HUB_CACHE, directory_name, "blobs", checksum)
    resume_download(path, append_remainder, "sha256", checksum)
