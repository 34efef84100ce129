"""Writes the gRPC stubs for proto/ into the common package, or with --check compares them."""

import argparse
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
STUB_FOLDER = ROOT / "common" / "splitwire_common" / "wire"


def generate() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")]
        protos = [str(path) for path in sorted((ROOT / "proto").rglob("*.proto"))]
        if protoc.main(["protoc", f"--proto_path={ROOT / 'proto'}", *outputs, *protos]):
            sys.exit("protoc failed")
        # protoc derives Python's module names from the proto package, which is the SDK's name.
        return {
            path.name: path.read_text()
            .replace("from splitwire.v1 import", "from splitwire_common.wire import")
            .replace("'splitwire.v1.inference_pb2'", "'splitwire_common.wire.inference_pb2'")
            for path in Path(folder).rglob("*.py*")
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for name, text in generate().items():
        path = STUB_FOLDER / name
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is out of date: run `make stubs`")


if __name__ == "__main__":
    main()
