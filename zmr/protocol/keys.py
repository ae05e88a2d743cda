"""A cluster's CURVE keys: one pair for each role."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import zmq
from msgspec import Meta, Struct, ValidationError, convert

from zmr.errors import UsageError

Role = Literal["master", "worker", "client"]
ROLES: tuple[Role, ...] = ("master", "worker", "client")
_Z85 = Annotated[str, Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class PublicKeys(Struct, frozen=True):
    """The public key of each role."""

    master: _Z85
    worker: _Z85
    client: _Z85


class RoleKey(Struct, frozen=True):
    """The contents of a key file: one role's secret key, and the public key of each role."""

    version: Literal[1]
    role: Role
    secret: _Z85
    public: PublicKeys

    def get_public_key(self, role: Role) -> bytes:
        """Return the public key of `role`, in Z85."""
        return str(getattr(self.public, role)).encode()

    def __repr__(self) -> str:
        return f"Key({self.role})"


def generate_keys() -> dict[Role, RoleKey]:
    """Return new keys for each role of one cluster."""
    key_pairs = {role: zmq.curve_keypair() for role in ROLES}
    public_keys = PublicKeys(**{role: public_key.decode() for role, (public_key, _) in key_pairs.items()})
    return {role: RoleKey(1, role, secret_key.decode(), public_keys) for role, (_, secret_key) in key_pairs.items()}


def write_keys(directory: Path) -> list[Path]:
    """Write a new key file for each role in `directory`, and return their paths. Never overwrite a file."""
    paths = [directory / f"{role}.key" for role in ROLES]
    for path in paths:
        if os.path.lexists(path):
            raise UsageError(f"{path} exists already, and a cluster may depend on it. Choose another directory")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, key in zip(paths, generate_keys().values(), strict=True):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(f'version = 1\nrole = "{key.role}"\nsecret = "{key.secret}"\n\n[public]\n')
                file.writelines(f'{role} = "{key.get_public_key(role).decode()}"\n' for role in ROLES)
    except OSError as error:
        raise UsageError(f"cannot write keys in {directory}: {error.strerror}") from error
    return paths


def read_key(path: str | os.PathLike[str], role: Role) -> RoleKey:
    """Read the key file at `path`. Raise `UsageError` unless it is a valid key for `role`."""
    if not os.fspath(path):
        raise UsageError(f"--key is required: set it to the cluster's {role}.key, which `zmr keygen` creates")
    try:
        key = convert(tomllib.loads(Path(path).expanduser().read_text("utf-8-sig")), RoleKey)
        if zmq.curve_public(key.secret.encode()) != key.get_public_key(key.role):
            raise ValueError("the secret key does not match the public key")
    except OSError as error:
        raise UsageError(f"cannot read the key file {path}: {error.strerror}") from error
    except ValueError, zmq.ZMQError, ValidationError:
        raise UsageError(f"{path} is not a zmr key file, or is corrupt. `zmr keygen` creates key files") from None
    if key.role != role:
        raise UsageError(f"{path} is the {key.role} key, but this command needs {role}.key")
    return key
