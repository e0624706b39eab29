"""Requests to S3, with their credentials, retries and error messages."""

import io
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from itertools import chain
from typing import IO, Any
from urllib.parse import urlsplit

import dask
from dask.utils import parse_timedelta

from pvdask.exceptions import InputError, RunError, import_extra
from pvdask.io.location import FileInfo, RangeReader

_errors = import_extra("obstore.exceptions", "s3")

_FIRST_ANSWER_SECONDS = 3.0
_RESEND_SECONDS = 0.2
_READ_AHEAD = 4 * 2**20
_UPLOAD_PART = 8 * 2**20

# Given none of these, obstore asks the cloud's instance-metadata address for keys.
_CREDENTIAL_SOURCES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}

_answered: set[Any] = set()


def info(url: str) -> FileInfo | None:
    try:
        with _request(url) as (bucket, key):
            return _file_info(bucket.head(key), key.rpartition("/")[2]) if key else None
    except FileNotFoundError:
        return None


def walk(url: str) -> Iterator[FileInfo]:
    """Yield each object below a folder."""
    with _request(url) as (bucket, key):
        for meta in chain.from_iterable(bucket.list(key, chunk_size=1000)):
            # Web consoles mark a new folder with an empty object of the folder's own name.
            if name := meta["path"][len(key) :].lstrip("/"):
                yield _file_info(meta, name)


def _file_info(meta: Any, name: str) -> FileInfo:
    return FileInfo(name, meta["size"], meta["e_tag"])


def read(url: str, start: int = 0, stop: int | None = None, e_tag: str | None = None) -> bytes:
    if stop is not None and stop <= start:
        return b""
    options: dict[str, Any] = {"if_match": e_tag} if e_tag else {}
    if start or stop:
        options["range"] = {"offset": start} if stop is None else (start, stop)
    with _request(url) as (bucket, key):
        try:
            return bytes(bucket.get(key, options=options).bytes())
        except _errors.PreconditionError:
            raise RunError(f"{url} changed while it was being read. Repeat the command.") from None
        except _errors.GenericError as error:
            if _status(error) == 416:
                return b""
            raise


def open_reader(url: str) -> IO[bytes]:
    if (file := info(url)) is None:
        raise _not_found(url)
    return io.BufferedReader(RangeReader(partial(read, url, e_tag=file.stamp), file.size), _READ_AHEAD)


def write(url: str, stream: IO[bytes]) -> None:
    if isinstance(getattr(stream, "raw", None), RangeReader):
        # obstore cannot make one request from inside another.
        with tempfile.TemporaryFile() as local:
            shutil.copyfileobj(stream, local)
            local.seek(0)
            write(url, local)
        return
    with _request(url) as (bucket, key):
        bucket.put(key, stream, chunk_size=_UPLOAD_PART, max_concurrency=4)


def swap(url: str, old: bytes | None, new: bytes) -> bool:
    deadline = time.monotonic() + _patience()
    with _request(url) as (bucket, key):
        while True:
            try:
                return _swap_once(bucket, key, old, new)
            except _errors.GenericError as error:
                # obstore gives a conditional write up when its connection drops, as MinIO's do in a race.
                if _status(error) is not None or time.monotonic() > deadline:
                    raise
            time.sleep(_RESEND_SECONDS)


def _swap_once(bucket: Any, key: str, old: bytes | None, new: bytes) -> bool:
    try:
        if old is None:
            bucket.put(key, new, mode="create")
            return True
        found = bucket.get(key)
        e_tag = found.meta["e_tag"]
        if bytes(found.bytes()) != old:
            return False
        bucket.put(key, new, mode={"e_tag": e_tag})
    except (_errors.AlreadyExistsError, _errors.PreconditionError):
        return False
    except FileNotFoundError:
        if old is None:
            raise
        return False
    return True


def remove(url: str) -> None:
    with _request(url) as (bucket, key):
        keys = [f"{key}/{file.name}".lstrip("/") for file in walk(url)]
        bucket.delete([*keys, key] if info(url) else keys)


@contextmanager
def _request(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the bucket and the key, and turn obstore's errors into messages for the user."""
    name, _, key = url.removeprefix("s3://").partition("/")
    environment = tuple((each, os.environ[each]) for each in sorted(os.environ) if each.startswith("AWS_"))
    try:
        # A wrong setting shows at the command's first request, and should not be retried for a minute.
        # Tasks run on other threads: there, a first request that fails has met an outage.
        if (name, environment) not in _answered and threading.current_thread() is threading.main_thread():
            _probe(_store(name, _FIRST_ANSWER_SECONDS, environment), key)
            _answered.add((name, environment))
        yield _store(name, _patience(), environment), key
    except (FileNotFoundError, _errors.BaseError) as error:
        # The cause is not chained, because a server's answer can quote the keys.
        raise _explain(error, name, url) from None


def _probe(bucket: Any, key: str) -> None:
    """Ask for a listing, since the answer to a HEAD cannot tell a missing bucket from a missing file."""
    try:
        next(iter(bucket.list(f"{key}/.probe".lstrip("/"))), None)
    except _errors.BaseError as error:
        if _status(error) is None and "redirect" not in str(error):
            raise InputError(
                f"S3 does not answer at {_endpoint()}. Check the network, and that AWS_ENDPOINT_URL "
                "(or for Amazon, AWS_REGION) is right."
            ) from None
        if _code(error) != "AccessDenied":  # Some keys may read files but not list them.
            raise


def _patience() -> float:
    return parse_timedelta(dask.config.get("pvdask.s3-deadline", "60s"))


@cache
def _store(bucket: str, patience: float, environment: tuple[tuple[str, str], ...]) -> Any:
    """obstore reads the environment itself, so no key is ever part of a pickle."""
    _check_credentials(dict(environment))
    seconds = timedelta(seconds=patience)
    return import_extra("obstore.store", "s3").S3Store(
        bucket,
        client_options={
            "allow_http": _endpoint().startswith("http://"),
            "connect_timeout": min(seconds, timedelta(seconds=5)),
            "read_timeout": seconds,
            "timeout": timedelta(hours=1),
        },
        retry_config={
            "retry_timeout": seconds,
            "max_retries": 10_000,
            "backoff": {"max_backoff": min(seconds / 4, timedelta(seconds=2))},
        },
    )


def _check_credentials(environment: dict[str, str]) -> None:
    given = any(all(environment.get(name) for name in source) for source in _CREDENTIAL_SOURCES)
    anonymous = environment.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
    from_metadata = environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    if not (given or anonymous or from_metadata):
        raise InputError(
            "The environment holds no credentials for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
            "or AWS_SKIP_SIGNATURE=true for a public bucket; or AWS_EC2_METADATA_DISABLED=false to use "
            "this machine's role."
        )


def _endpoint() -> str:
    """The server's address for messages, without any password that its URL carries."""
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if name in os.environ:
            if not re.fullmatch(r"https?://[^\s/]+\S*", os.environ[name]):
                raise InputError(f"{name} is not a URL. Expected one such as https://s3.example.org:9000.")
            parts = urlsplit(os.environ[name])
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
    return f"https://s3.{region}.amazonaws.com"


def _status(error: Exception) -> int | None:
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _code(error: Exception) -> str | None:
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def _not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(2, "No such file", url)


def _explain(error: Exception, bucket: str, url: str) -> Exception:
    endpoint, status, code = _endpoint(), _status(error), _code(error)
    if code in ("NoSuchBucket", "InvalidBucketName"):
        return InputError(f"There is no bucket {bucket!r} at {endpoint}. Create it, or correct {url}.")
    if isinstance(error, FileNotFoundError):
        return _not_found(url)
    if code in _BAD_KEYS:
        return InputError(
            f"S3 at {endpoint} refused the keys ({code}). Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_SESSION_TOKEN."
        )
    if status in (401, 403):
        return InputError(
            f"S3 at {endpoint} denied access to {url}. Use keys that may list and read there, "
            "and write and delete wherever the run writes."
        )
    if code == "AuthorizationHeaderMalformed" or (status is None and "redirect" in str(error)):
        return InputError(f"The bucket {bucket!r} is in another region. Set AWS_REGION to its own.")
    if status is None:
        return RunError(
            f"S3 at {endpoint} stopped answering for {url}. Repeat the command when it is back. To wait "
            f"longer than {_patience():g} seconds, set DASK_PVDASK__S3_DEADLINE (for example to 5m)."
        )
    return RunError(
        f"S3 at {endpoint} answered {code or 'an error'} (status {status}) for {url}. "
        "Check the server and its free space, then repeat the command."
    )
