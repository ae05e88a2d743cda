"""The variables and files that are never dependencies, because they differ between hosts or runs of one job."""

import re
import site
import sysconfig
from functools import cache

_CREDENTIAL_VARIABLE = re.compile(
    r"""(
        (API|ACCESS|AUTH|SESSION|BEARER|REFRESH|WEBHDFS|GITHUB|GH|HF|VAULT|SAS|STORAGE)_TOKEN(_FILE)?
        | (API|ACCESS|SECRET|PRIVATE|ACCOUNT|SAS)_KEY(_ID)?
        | PASSWORD | PASSWD | SECRET | CREDENTIALS | FILER_SIGNING(_READ)?_KEY
    )$""",
    re.VERBOSE,
)
_PER_RUN_VARIABLE = re.compile(
    r"""AWS_MAX_ATTEMPTS | ZMR_(HOST|ADDRESS|RACK|MASTER|KEY|SCRATCH|SLOTS|RESUME|OVERWRITE|RETRY_TIMEOUT|S3_\w+)
    | SLURM_(?!ARRAY_TASK_ID).* | (SLURMD|SRUN|PBS|LSB|SGE|PMI|PMIX|OMPI|KUBERNETES|SSH|XDG|DBUS|TMUX)_.*
    | (CUDA|ROCR|NVIDIA)_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | (OMP|OPENBLAS|MKL)_NUM_THREADS | PYTHONHASHSEED
    | TMPDIR | TMP | TEMP | HOSTNAME | HOST | PWD | OLDPWD | SHLVL | _ | TERM | TMUX | COLUMNS | LINES | DISPLAY
    | (TERM|ITERM|GNOME_TERMINAL|KONSOLE|KITTY|WEZTERM|ALACRITTY|ZELLIJ|WT|VSCODE|JPY)_.*
    | WINDOWID | WINDOW | STY | TERMCAP | COLORTERM | GPG_TTY | XAUTHORITY | WSL_INTEROP
    | INVOCATION_ID | SYSTEMD_EXEC_PID | JOURNAL_STREAM | KRB5CCNAME""",
    re.VERBOSE,
)
_SYSTEM_PATH = re.compile(
    r"""/(proc|sys|dev(?!/shm/)|(var/)?run(?!/media/)|usr/share/(zoneinfo|ca-certificates)|usr/lib/os-release)(/|$)
    | /etc/(hosts|hostname|resolv\.conf|nsswitch\.conf|passwd|group|machine-id|\w+-release|localtime|timezone
        |mime\.types|krb5\.conf|ssl|pki|slurm)(/|$)""",
    re.VERBOSE,
)
_CREDENTIAL_PATH = re.compile(
    r"""/\.(aws|azure|ssh|gnupg|kube|docker|config/gcloud)/
    | /(\.netrc|\.pgpass|\.git-credentials|\.vault-token|\.?token|\.?credentials(\.json)?|krb5cc_\w+)$
    | \.(pem|keytab)$""",
    re.VERBOSE,
)


def is_credential_variable(name: str) -> bool:
    """Return whether the variable may be renewed between the runs of one job. `MAX_TOKENS`, say, may not."""
    return bool(_CREDENTIAL_VARIABLE.search(name))


def is_excluded_variable(name: str) -> bool:
    """Return whether the variable is a credential, or is set for each host or run by zmr, a scheduler or a shell."""
    return is_credential_variable(name) or bool(_PER_RUN_VARIABLE.fullmatch(name))


def is_excluded_path(path: str) -> bool:
    """Return whether the absolute `path` is a system file, a credential, or part of Python or an installed package."""
    return is_installed_path(path) or bool(_SYSTEM_PATH.match(path) or _CREDENTIAL_PATH.search(path))


def is_installed_path(path: str) -> bool:
    """Return whether `path` is in the standard library or in a site-packages directory."""
    return path.startswith(_list_installation_prefixes())


def find_site_directory(path: str) -> str | None:
    """Return the site-packages directory that contains `path`, with a trailing slash."""
    return next((prefix for prefix in _list_site_prefixes() if path.startswith(prefix)), None)


@cache
def _list_site_prefixes() -> tuple[str, ...]:
    return tuple(f"{directory}/" for directory in (*site.getsitepackages(), site.getusersitepackages()))


@cache
def _list_installation_prefixes() -> tuple[str, ...]:
    return (f"{sysconfig.get_path('stdlib')}/", *_list_site_prefixes())
