"""How many made-up secrets are hidden, and how much of real training code and its commands stays readable.

    python -m benchmarks.masking FOLDER...

The folders hold harmless Python files, shell scripts and Markdown. The secrets' forms and places are model-written.
"""

import ast
import base64
import contextlib
import random
import re
import shlex
import string
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from mltop.model.secrets.commands import mask_command
from mltop.model.secrets.source import mask_source_lines

_RANDOM = random.Random(5)
_ALPHANUMERIC = string.ascii_letters + string.digits


def _of(alphabet: str, length: int) -> str:
    return "".join(_RANDOM.choices(alphabet, k=length))


_WORDS = ["falcon", "maple", "orange", "dragon", "winter", "tiger", "coffee", "rocket"]
SECRETS: dict[str, list[Callable[[], str]]] = {
    "Generated keys": [
        lambda: _RANDOM.randbytes(20).hex(),
        lambda: _RANDOM.randbytes(16).hex().upper(),
        lambda: str(uuid.UUID(bytes=_RANDOM.randbytes(16))),
        lambda: base64.b64encode(_RANDOM.randbytes(30)).decode(),
        lambda: base64.b64encode(_RANDOM.randbytes(64)).decode(),
        lambda: base64.urlsafe_b64encode(_RANDOM.randbytes(32)).decode(),
        lambda: base64.b32encode(_RANDOM.randbytes(20)).decode(),
        lambda: _of(_ALPHANUMERIC, 25),
        lambda: f"dapi{_RANDOM.randbytes(16).hex()}-2",
        lambda: f"r8_{_of(_ALPHANUMERIC, 37)}",
        lambda: f"SG.{_of(_ALPHANUMERIC + '-_', 22)}.{_of(_ALPHANUMERIC + '-_', 43)}",
        lambda: f"{_of(string.digits, 10)}:AA{_of(_ALPHANUMERIC + '-_', 33)}",
        lambda: f"1//0{_of(_ALPHANUMERIC + '-_', 60)}",
    ],
    "Generated passwords, 12 to 20 characters": [
        lambda: _of(_ALPHANUMERIC, 12),
        lambda: _of(_ALPHANUMERIC + "!%^*", 14),
        lambda: _of(_ALPHANUMERIC + "-_.!", 20),
        lambda: _of(string.ascii_lowercase, 16),
    ],
    "Passwords that people choose": [
        lambda: _RANDOM.choice(_WORDS) + _of(string.digits, 2),
        lambda: f"{_RANDOM.choice(_WORDS).title()}20{_of(string.digits, 2)}!",
        lambda: "-".join(_RANDOM.sample(_WORDS, 4)),
        lambda: _RANDOM.choice(_WORDS).replace("e", "3").replace("o", "0").title() + "1",
    ],
}
# X stands for the secret. In the last five of each list, nothing says that it is one.
SOURCE = [
    'wandb.login(key="X")',
    'store = Minio(host, access_key=name, secret_key="X")',
    'db = pymysql.connect(host, "trainer", "X")',
    'reply = session.get(url, headers={"X-Api-Key": "X"})',
    'engine = create_engine("mysql+pymysql://ml:X@db/runs")',
    'token = cfg.get("hub") or "X"',
    'os.system(f"curl -s -u ml:X {url}")',
    'session.auth = (\n    name,\n    "X")',
    'client = Tracker("X")',
    'notify(f"https://chat.example.org/api/hooks/41/X?text={loss}")',
    'upload(path, ["--code", "X"])',
    "step()  # was X",
    'query(f"""\n    X {now()}\n""")',
]
COMMANDS = [
    "train.py --comet-api-key X",
    "train.py logger.neptune.api_token=X",
    "train.py --store redis://:X@cache:6379/0",
    "train.py --s3pass=X",
    "bash -c 'export MLFLOW_TRACKING_PASSWORD=X; python train.py'",
    """train.py --config '{"hub": {"token": "X"}}'""",
    "train.py --license X",
    "train.py -k X",
    "train.py +tracker.id=X",
    "train.py X",
    "train.py --data 'https://files.example.org/a.tar?code=X'",
]


def _shows(secret: str, text: str) -> bool:
    """Any 6 characters in a row count."""
    return any(secret[at : at + 6] in text for at in range(len(secret) - 5))


def _in_source(place: str, secret: str) -> str:
    source = re.sub(r"X(?!-)", secret, place)
    return "\n".join(mask_source_lines(source, range(1, source.count("\n") + 2)).values())


def _in_command(place: str, secret: str) -> str:
    return " ".join(mask_command(each.replace("X", secret) for each in shlex.split(place)))


def _loop_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line on which a call inside a loop starts, as written and as shown. Samples land on those."""
    source = path.read_text(errors="replace")
    with contextlib.suppress(SyntaxError):
        loops = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.For | ast.While))
        numbers = {each.lineno for loop in loops for each in ast.walk(loop) if isinstance(each, ast.Call)}
        lines = source.split("\n")
        yield from ((lines[number - 1], masked) for number, masked in mask_source_lines(source, numbers).items())


def _commands(path: Path) -> Iterator[tuple[str, ...]]:
    text = path.read_text(errors="replace").replace("\\\n", " ")
    for line in re.findall(r"(?m)^[ \t$]*((?:\w+=\S+ +)*(?:python3?|torchrun|accelerate|deepspeed|trl|vllm) .*)", text):
        with contextlib.suppress(ValueError):
            yield tuple(shlex.split(line, comments=True))


def main() -> None:
    for kind, makers in SECRETS.items():
        for name, places, shown in (("source", SOURCE, _in_source), ("arguments", COMMANDS, _in_command)):
            cases = [(place, make()) for place in places for make in makers for _ in range(20)]
            hidden = sum(not _shows(secret, shown(place, secret)) for place, secret in cases)
            print(f"{kind}, in {name}: {hidden} of {len(cases)} hidden ({hidden / len(cases):.1%})")
    files = [path for folder in sys.argv[1:] for path in Path(folder).rglob("*") if path.is_file()]
    lines = {pair for path in files if path.suffix == ".py" for pair in _loop_lines(path)}
    commands = {each for path in files if path.suffix in (".sh", ".md") for each in _commands(path)}
    for name, pairs in (("Lines in loops", lines), ("Commands", [(each, mask_command(each)) for each in commands])):
        same = sum(written == masked for written, masked in pairs)
        print(f"{name}: {same} of {len(pairs)} unchanged ({same / max(len(pairs), 1):.1%})")


if __name__ == "__main__":
    main()
