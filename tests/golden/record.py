"""Record the cases that have no stored.json yet: PYTHONPATH=.:tests python3 -m golden.record

Name a kubexm.py to record from that release. What is recorded is frozen: a cluster that holds it
must show no work under any later `create --check`.
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

from .history import CASES, HERE, History


def load(path):
    spec = importlib.util.spec_from_file_location("recorded_kubexm", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def record(module, case):
    with tempfile.TemporaryDirectory() as folder:
        history = History(module, case, Path(folder))
    for name, text in history.files.items():
        path = HERE / case / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    (HERE / case / "stored.json").write_text(json.dumps(history.stored, indent=1) + "\n")


def main():
    module = load(sys.argv[1] if sys.argv[1:] else HERE.parents[1] / "kubexm.py")
    for case in CASES:
        if not (HERE / case / "stored.json").exists():
            record(module, case)
            print("recorded", case)


if __name__ == "__main__":
    main()
